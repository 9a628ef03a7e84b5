"""An export's README, drawn from what its run recorded."""

import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from flax import traverse_util

from pert_jax.formats.model import SavedModel
from pert_jax.formats.transformers_names import OWN_HEADS_FILE, POINTER_FILE
from pert_jax.model.families import family_of
from pert_jax.model.family import ENCODER, MASKED_LM, SEQUENCES, SPANS, TOKENS
from pert_jax.settings.pretraining import PROBE_SOURCE

_SETTINGS = (
    *("init_from", "teacher", "data.source", "data.train", "data.eval", "data.test"),
    *("data.seq_len", "stages", "phases", "branch_from", "model.dropout"),
    *("train.optimizer", "train.batch_size", "train.learning_rate", "rate_times_hidden", "seed"),
)
_PIPELINES = {
    ENCODER: "feature-extraction",
    MASKED_LM: "fill-mask",
    SEQUENCES: "text-classification",
    TOKENS: "token-classification",
    SPANS: "question-answering",
}
_LOADING = """\
```python
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = {auto_class}.from_pretrained(FOLDER)
```
"""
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


def model_card(model: SavedModel, files: Collection[str], checks: Sequence[str]) -> str:
    """`checks` are what was measured of its ONNX files."""
    paragraphs = [*_summary(model), *_usage(model), *_heads(model, files), *checks]
    paragraphs += [_origin(model), *_scores(model.history)]
    return "\n\n".join(each.strip() for each in paragraphs) + "\n"


def _metadata(model: SavedModel) -> str:
    """Returns the YAML by which the hub lists a model. Its values are written as JSON."""
    history, kind = model.history, model.spec.transformers_class
    pipeline = "text-ranking" if model.spec.task == "rerank" else _PIPELINES[kind]
    fields = {
        "library_name": "sentence-transformers" if model.is_embedder else "transformers",
        "pipeline_tag": "sentence-similarity" if model.is_embedder else pipeline,
        "language": history.get("languages"),
        "base_model": history.get("base_model"),
        "tags": [family_of(model.spec.architecture).name, "pert-jax"],
    }
    return "\n".join(["---", *(f"{k}: {json.dumps(x)}" for k, x in fields.items() if x), "---"])


def _summary(model: SavedModel) -> Iterator[str]:
    config, family = model.spec.architecture, family_of(model.spec.architecture)
    yield _metadata(model)
    if problem := model.history.get("problem"):
        yield f"**This model's run failed.** {problem}"
    how = "pretrained with the objective" if model.is_pretraining else "fine-tuned for the task"
    purpose = f"{how} {_code(model.spec.task)}, and " if model.spec.task else ""
    yield (
        f"This {family.title} encoder was {purpose}exported by pert_jax. It has {config.layers} "
        f"layers of {config.hidden}, with {config.heads} heads. It was trained on up to "
        f"{model.trained_positions:,} tokens, and has room for {config.max_positions:,}. "
        f"Tokenizer: {model.tokenizer.description}."
    )
    if model.history.get("step") == 0:
        yield (
            "**Training did not help.** No step scored better than the model that it started "
            "from, so these are the starting model's weights and scores."
        )


def _usage(model: SavedModel) -> Iterator[str]:
    kind = model.spec.transformers_class
    yield _LOADING.format(auto_class="AutoModel" + "".join(kind.partition("For")[1:]))
    if model.is_embedder:
        yield (
            f"It embeds a text as {model.spec.embedding_width} numbers, which are compared by "
            f"{model.spec.options['similarity']}: "
            "`sentence_transformers.SentenceTransformer(FOLDER)`."
        )
    if model.spec.task == "rerank":
        yield "It orders a query's documents: `sentence_transformers.CrossEncoder(FOLDER)`."
    # The other tasks read a long text in windows, and cut nothing.
    cuts = kind == SEQUENCES or model.is_embedder
    if cuts and model.spec.options.get("truncation") == "middle":
        loader = "sentence-transformers" if model.is_embedder else "the tokenizer"
        yield _CUTTING_THE_MIDDLE.format(loader=loader)
    if kind == TOKENS and model.tokenizer.is_byte_level:
        yield _SPLIT_WORDS


def _heads(model: SavedModel, files: Collection[str]) -> Iterator[str]:
    if POINTER_FILE in files:
        yield (
            "It is a PERT: it learnt to restore shuffled word order. The pointer head is in "
            f"{POINTER_FILE}, so that pert_jax can continue pretraining."
        )
    if OWN_HEADS_FILE in files:
        yield f"The heads that transformers has no class for are in {OWN_HEADS_FILE}."
    if model.is_pretraining:
        if "pooler" in model.params["encoder"] and "order_head" not in model.params:
            yield "Pretraining did not train its pooler."
        if model.spec.transformers_class != MASKED_LM:
            yield "It cannot fill in [MASK]."


def _origin(model: SavedModel) -> str:
    history = model.history
    if "source" in history:
        commit = f" at commit {_code(history['commit'])}" if "commit" in history else ""
        return f"Converted from {_code(history['source'])}{commit}, whose licence applies."
    values = _main_settings(history["settings"], model.spec.task)
    rows = {key: _code(value) for key, value in values.items() if value not in (None, "", [])}
    counts = {"steps trained": history["step"]}
    if history.get("tokens"):
        counts["tokens seen, with padding"] = history["tokens"]
    return _table("Setting", {name: f"{count:,}" for name, count in counts.items()} | rows)


def _scores(history: dict[str, Any]) -> Iterator[str]:
    if left_out := history.get("left_out_of_training"):
        yield f"Rows left out of training, because dev or test has them too: {left_out:,}."
    if shared := history.get("shared_with_training"):
        yield f"**Its scores are too high:** it trained on {shared:,} rows that dev or test has."
    if is_training := history.get("score_kind") == "training":
        yield "**It was scored on its own training data.** Expect lower scores on new data."
    titles = {"scores": "Training" if is_training else "Held-out", "test_scores": "Test"}
    for key, title in titles.items():
        if scores := history.get(key):
            yield _table(f"{title} score", {_code(k): f"{x:.4f}" for k, x in scores.items()})
    if comparison := history.get("comparison"):
        yield "## After fine-tuning"
        yield comparison


def _table(title: str, rows: dict[str, str]) -> str:
    return f"| {title} | Value |\n|---|---|" + "".join(f"\n| {k} | {x} |" for k, x in rows.items())


def _main_settings(settings: dict[str, Any], task: str) -> dict[str, Any]:
    """Returns the usual keys, and those of the objective's or the task's own section."""
    values = traverse_util.flatten_dict(settings, sep=".")
    sections = tuple(f"{name}." for name in (*task.split("+"), "objective", "task"))
    # One of the two gives the learning rate.
    values.pop("rate_times_hidden" if values["train.learning_rate"] else "train.learning_rate", 0)
    values["data.source"] = _corpora(values)
    own = (key for key in values if key.startswith(sections) and not key.endswith(".name"))
    return {key: values.get(key) for key in (*_SETTINGS, *own)}


def _corpora(values: dict[str, Any]) -> str:
    """Names what pretraining read. A mixture takes the place of `data.source`."""

    def named(source: str) -> str:
        return values["probe.data.train"] if source == PROBE_SOURCE else source

    mixture = values.get("data.mixture", ())
    whole = sum(share for _, share in mixture)
    parts = [f"{named(source)} ({share / whole:.1%})" for source, share in mixture]
    return ", ".join(parts) or named(values.get("data.source", ""))


def _code(value: object) -> str:
    """Keeps a name or a label as text in a Markdown table."""
    return "`" + " ".join(str(value).replace("`", "'").replace("|", "\\|").split()) + "`"
