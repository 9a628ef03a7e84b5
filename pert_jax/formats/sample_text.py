"""Real text to check an exported graph on. Random ids would not bring out a model's outliers."""

import numpy as np

from pert_jax.formats.model import SavedModel
from pert_jax.model.families import family_of

_SHORTEST_PASSAGE = 192  # Tokens
_MOST_UNKNOWN = 0.1  # The share of [UNK] beyond which a language is not the model's
_ENGLISH = (
    "The ferry left Oslo at 7:45, twenty minutes late, and Maria found a seat by the window.",
    "What a dull, overlong film!",
    "She had read the report twice, but she still could not see why sales had fallen by 12% in a "
    "year when every other shop on the street was doing well.",
    "Where did the money go?",
    "Her brother, who teaches chemistry at the university, thought that the answer was simple.",
    '"People don\'t want to wait," he said, "and your parcels take three weeks to arrive."',
    "Patients who took the drug (5 mg a day) slept longer than those who did not, although the "
    "difference was small and two of them complained of headaches.",
    "I love this phone: the battery lasts for days, and the screen is bright even in the sun.",
    "In 1963 the council voted to rebuild the old stone bridge, which a flood had swept away.",
    "If the file is missing, the program prints an error and stops.",
    "By evening the wind had dropped, the lights of Copenhagen were in sight, and she had filled "
    "eleven pages of her notebook with plans for the spring.",
)
_CHINESE = (
    "早上七点半，李明坐火车从北京出发，去上海参加一个为期三天的会议。",
    "这部电影太长了，一点也不好看！",
    "他把报告看了两遍，还是不明白为什么今年的收入比去年少了百分之十二。",
    "钱都花到哪里去了？",
    "他的姐姐在大学教化学，她认为原因很简单：顾客不愿意等那么久。",
    "这家酒店的房间很干净，服务也好，只是早餐的品种有点少。",
    "一九六三年，当地政府决定重新修建那座被洪水冲走的石桥。",
    "到了晚上，风停了，他已经在本子上写满了明年春天的计划。",
)


def sample_inputs(model: SavedModel) -> list[tuple[np.ndarray, np.ndarray]]:
    """[tokens] ids and token types: passages that outrun any local window, sentences and pairs."""
    tokenizer, config = model.tokenizer, model.spec.architecture
    reach = max((each for each in family_of(config).windows if each), default=0)
    room = config.max_positions - tokenizer.frame.added(is_pair=True)
    length = min(max(_SHORTEST_PASSAGE, 3 * reach), room)
    every = [[each.ids for each in tokenizer.tokenize(texts)] for texts in (_ENGLISH, _CHINESE)]

    def is_spelt(sentences: list[np.ndarray]) -> bool:
        return bool(np.mean(np.concatenate(sentences) == tokenizer.unk_id) < _MOST_UNKNOWN)

    inputs = []
    for sentences in list(filter(is_spelt, every)) or every:
        short = [each[: room // 2] for each in sentences]
        inputs.append(tokenizer.frame(np.resize(np.concatenate(sentences), length)))
        inputs += [*map(tokenizer.frame, short[:3]), tokenizer.frame(short[3], short[4])]
    return inputs
