"""An export's README, drawn from what its run recorded."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from flax import traverse_util

from pert_jax.formats.model import SavedModel
from pert_jax.formats.transformers_names import OWN_HEADS_FILE, POINTER_FILE
from pert_jax.model.families import family_of
from pert_jax.model.family import MASKED_LM, SEQUENCES, TOKENS
from pert_jax.settings.pretraining import PROBE_SOURCE

_SETTINGS = (
    *("init_from", "teacher", "data.source", "data.train", "data.eval", "data.test"),
    *("data.seq_len", "stages", "model.dropout"),
    *("train.optimizer", "train.batch_size", "train.learning_rate", "rate_times_hidden", "seed"),
)
_CUTTING_THE_MIDDLE = """\
It was trained and scored on long texts with their middle cut out, and {loader} cuts the end. \
For the same answers, give it a text or a pair as `model(**inputs_of(text))`:

```python
def inputs_of(*texts):
    inputs = tokenizer(*texts, truncation=True, return_tensors="pt")
    for number, text in enumerate(texts):
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        kept = [n for n, owner in enumerate(inputs.sequence_ids()) if owner == number]
        for back in range(1, len(kept) // 2 + 1):
            inputs.input_ids[0, kept[-back]] = ids[-back]
    return inputs
```
"""
_SPLIT_WORDS = """\
A word's ids depend on the space before it, so words that are already split need their spaces \
back. A word's tag is at its first token.

```python
def inputs_of_words(words):
    spaced = [words[0], *(" " + word for word in words[1:])]
    return tokenizer(spaced, is_split_into_words=True, return_tensors="pt")
```
"""
_PREFIX_SPACE = """\
`AutoTokenizer.from_pretrained(FOLDER, add_prefix_space=True)` adds the spaces itself, as it does \
for roberta-base. It gives the first word one too, which training did not.
"""


def model_card(model: SavedModel, files: Collection[str], checks: Sequence[str]) -> str:
    """`checks` are what was measured of its ONNX files."""
    spec, history, config = model.spec, model.history, model.spec.architecture
    family = family_of(config)
    is_pretrained = model.is_pretraining
    training = "pretrained with the objective" if is_pretrained else "fine-tuned for the task"
    purpose = f" {training} {_code(spec.task)}" if spec.task else ""
    lines = [f"---\nlibrary_name: transformers\ntags: [{family.name}, pert-jax]\n---\n"]
    if problem := history.get("problem"):
        lines.append(f"**This model's run failed.** {problem}\n")
    lines.append(
        f"This {family.title} encoder was{purpose and purpose + ', and'} exported by pert_jax. It "
        f"has {config.layers} layers of {config.hidden}, with {config.heads} heads. It was "
        f"trained on up to {model.trained_positions:,} tokens, and has room for "
        f"{config.max_positions:,}. Tokenizer: {model.tokenizer.description}.\n"
    )
    if history.get("step") == 0:
        lines.append(
            "**Training did not help.** No step scored better than the model that it started "
            "from, so these are the starting model's weights and scores.\n"
        )
    lines += _usage(model)
    if POINTER_FILE in files:
        lines.append(
            "It is a PERT: it learnt to restore shuffled word order. The pointer head is in "
            f"{POINTER_FILE}, so that pert_jax can continue pretraining.\n"
        )
    if OWN_HEADS_FILE in files:
        lines.append(f"The heads that transformers has no class for are in {OWN_HEADS_FILE}.\n")
    if is_pretrained and "pooler" in model.params["encoder"] and "order_head" not in model.params:
        lines.append("Pretraining did not train its pooler.\n")
    if is_pretrained and spec.transformers_class != MASKED_LM:
        lines.append("It cannot fill in [MASK].\n")
    lines += [f"{check}\n" for check in checks]
    if "source" in history:
        commit = f" at commit {_code(history['commit'])}" if "commit" in history else ""
        lines.append(f"Converted from {_code(history['source'])}{commit}, whose licence applies.")
    else:
        values = _main_settings(history["settings"], spec.task)
        lines += ["| Setting | Value |\n|---|---|", f"| steps trained | {history['step']:,} |"]
        lines += [f"| {k} | {_code(v)} |" for k, v in values.items() if v not in (None, "", [])]
    return "\n".join([*lines, *_scores(history)]) + "\n"


def _usage(model: SavedModel) -> Iterator[str]:
    kind = model.spec.transformers_class
    auto_class = "AutoModel" + "".join(kind.partition("For")[1:])
    yield f"```python\nfrom transformers import {auto_class}, AutoTokenizer\n"
    yield "tokenizer = AutoTokenizer.from_pretrained(FOLDER)"
    yield f"model = {auto_class}.from_pretrained(FOLDER)\n```\n"
    if model.is_embedder:
        yield "It embeds texts: `sentence_transformers.SentenceTransformer(FOLDER)`.\n"
    # The other tasks read a long text in windows, and cut nothing.
    cuts = kind == SEQUENCES or model.is_embedder
    if cuts and model.spec.options.get("truncation") == "middle":
        loader = "sentence-transformers" if model.is_embedder else "the tokenizer"
        yield _CUTTING_THE_MIDDLE.format(loader=loader)
    if kind == TOKENS and model.tokenizer.is_byte_level:
        yield _SPLIT_WORDS
        if (
            model.tokenizer.is_robertas
            and not model.tokenizer.pipeline.pre_tokenizer.add_prefix_space
        ):
            yield _PREFIX_SPACE


def _scores(history: dict[str, Any]) -> Iterator[str]:
    if left_out := history.get("left_out_of_training"):
        yield f"\nRows left out of training, because dev or test has them too: {left_out:,}."
    if shared := history.get("shared_with_training"):
        yield f"\n**Its scores are too high:** it trained on {shared:,} rows that dev or test has."
    is_training = history.get("score_kind") == "training"
    if is_training:
        yield "\n**It was scored on its own training data.** Expect lower scores on new data."
    for key, title in (
        ("scores", "Training" if is_training else "Held-out"),
        ("test_scores", "Test"),
    ):
        if scores := history.get(key):
            yield f"\n| {title} score | Value |\n|---|---|"
            yield from (f"| {_code(name)} | {value:.4f} |" for name, value in scores.items())


def _main_settings(settings: dict[str, Any], task: str) -> dict[str, Any]:
    """The usual ones, and the objective's or task's own sections."""
    values = traverse_util.flatten_dict(settings, sep=".")
    sections = tuple(f"{name}." for name in (*task.split("+"), "objective", "task"))
    # One of the two gives the learning rate.
    values.pop("rate_times_hidden" if values["train.learning_rate"] else "train.learning_rate", 0)
    values["data.source"] = _corpora(values)
    own = (key for key in values if key.startswith(sections) and not key.endswith(".name"))
    return {key: values.get(key) for key in (*_SETTINGS, *own)}


def _corpora(values: dict[str, Any]) -> str:
    """What pretraining read. A mixture takes the place of `data.source`."""

    def named(source: str) -> str:
        return values["probe.data.train"] if source == PROBE_SOURCE else source

    mixture = values.get("data.mixture", ())
    whole = sum(share for _, share in mixture)
    parts = [f"{named(source)} ({share / whole:.1%})" for source, share in mixture]
    return ", ".join(parts) or named(values.get("data.source", ""))


def _code(value: object) -> str:
    """Keeps a name or a label as text in a Markdown table."""
    return "`" + " ".join(str(value).replace("`", "'").replace("|", "\\|").split()) + "`"
