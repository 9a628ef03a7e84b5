"""The fine-tuning tasks by name: all that the commands need to know of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pert_jax.errors import InputError
from pert_jax.tasks import holdout
from pert_jax.tasks.classify import files as classify_files
from pert_jax.tasks.classify import task as classify
from pert_jax.tasks.ner import files as ner_files
from pert_jax.tasks.ner import task as ner
from pert_jax.tasks.options import TASK_NAMES, Split, TaskOptions
from pert_jax.tasks.qa import files as qa_files
from pert_jax.tasks.qa import task as qa
from pert_jax.tasks.tagging.sentence import Sentence
from pert_jax.tasks.task import Prediction, Task
from pert_jax.tasks.word_order import files as word_order_files
from pert_jax.tasks.word_order import generate, swaps
from pert_jax.tasks.word_order.task import WordOrder
from pert_jax.text import tables
from pert_jax.text.tokenizer import Tokenizer

Example = Any  # Each task has its own kind, which only that task looks into.

_INPUTS = {
    "classify": "a string or a (text, pair) tuple",
    "ner": "a string or a list of words",
    "qa": 'a {"question", "context"} dict or a (question, context) tuple',
    "word_order": "a string or a list of words",
}
_FEW_DOCUMENTS = 10


def read_examples(task_name: str, source: str, options: TaskOptions, split: Split) -> list[Example]:
    """Reads a file, "-" or "tfds:NAME[@SPLIT]"; for word_order also a folder, glob or "builtin"."""
    _check(task_name)
    examples: Sequence[Example]
    if task_name == "word_order":
        examples = word_order_files.read(source, options, split)
    else:
        reader = {"classify": classify_files, "ner": ner_files, "qa": qa_files}[task_name]
        default_split = "train" if split == "train" else "validation"
        opened = tables.Source(source, options.encoding, default_split)
        examples = reader.read(opened, options, split)
    if not examples and split != "predict":
        raise InputError(f"{source} holds no examples. Name a file that does.")
    return list(examples)


def hold_out(task_name: str, examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Splits examples into training and evaluation ones that share no text."""
    groups = [text_of(example) for example in examples]
    if all(isinstance(example, generate.Correct) for example in examples):
        documents = [str(example.document) for example in examples]
        # A few documents cannot give a tenth, so their sentences, all distinct, are split instead.
        groups = documents if len(set(documents)) >= _FEW_DOCUMENTS else groups
    chosen = holdout.held_out(groups)
    if not chosen:
        raise InputError(
            "The training data has too few distinct texts to hold some out. "
            "Add more, or set --config.data.eval."
        )
    train = [e for e, group in zip(examples, groups, strict=True) if group not in chosen]
    held = [e for e, group in zip(examples, groups, strict=True) if group in chosen]
    return train, generate.with_fixed_swaps(held) if task_name == "word_order" else held


def examples_from_inputs(task_name: str, inputs: Iterable[Any]) -> list[Example]:
    """Unlabelled examples from Python values."""
    _check(task_name)
    if isinstance(inputs, str | Mapping):
        raise InputError(f"Give a list of inputs, each {_INPUTS[task_name]}.")
    return [_from_input(task_name, number, value) for number, value in enumerate(inputs)]


def find_labels(task_name: str, examples: Sequence[Example]) -> tuple[str, ...]:
    _check(task_name)
    if task_name == "word_order":
        return swaps.LABELS
    return {"classify": classify, "ner": ner, "qa": qa}[task_name].find_labels(examples)


def make_task(
    task_name: str, tokenizer: Tokenizer, seq_len: int, labels: Sequence[str], options: TaskOptions
) -> Task:
    _check(task_name)
    if task_name == "classify":
        return classify.Classify(tokenizer, seq_len, tuple(labels))
    if task_name == "qa":
        return qa.Answering(tokenizer, seq_len, tuple(labels), options)
    if task_name == "ner":
        return ner.Entities(tokenizer, seq_len, tuple(labels), options.stride)
    return WordOrder(tokenizer, seq_len, tuple(labels), options.stride)


def official_predictions(
    task_name: str, examples: Sequence[Example], predictions: Sequence[Prediction]
) -> dict[str, str] | None:
    """What SQuAD's and CMRC's own scorers read. The other tasks have no such format."""
    if task_name != "qa":
        return None
    return {e.id: ours["answer"] for e, ours in zip(examples, predictions, strict=True)}


def _check(task_name: str) -> None:
    if task_name not in TASK_NAMES:
        raise InputError(f"There is no task {task_name!r}. Use one of {', '.join(TASK_NAMES)}.")


def text_of(example: Example) -> str:
    """What two examples must not have in common across a split."""
    if isinstance(example, qa_files.Question):
        return example.context
    if isinstance(example, swaps.Shuffled | ner_files.Annotated):
        return getattr(example, "corrected", None) or example.sentence.text
    return example.text


def _from_input(task_name: str, number: int, value: Any) -> Example:
    name, parts = str(number), value
    if task_name == "qa" and isinstance(value, Mapping):
        name, parts = str(value.get("id", number)), [value.get("question"), value.get("context")]
    elif isinstance(value, str):
        parts = [value]
    if isinstance(parts, list | tuple) and all(isinstance(part, str) for part in parts):
        if task_name == "classify" and len(parts) in (1, 2):
            return classify_files.Text(*parts)
        if task_name == "qa" and len(parts) == 2:
            return qa_files.Question(name, *parts)
        if task_name in ("ner", "word_order"):
            is_text = isinstance(value, str)
            sentence = Sentence.from_text(value) if is_text else Sentence.from_words(parts)
            return ner_files.Annotated(sentence) if task_name == "ner" else swaps.Shuffled(sentence)
    raise InputError(
        f"Input {number} is {value!r:.80}. For {task_name}, give {_INPUTS[task_name]}."
    )
