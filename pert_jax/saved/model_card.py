"""An export's README, drawn from what its run recorded."""

from collections.abc import Collection
from typing import Any

from flax import traverse_util

from pert_jax.model.families import family_of
from pert_jax.model.family import MASKED_LM
from pert_jax.saved.model import SavedModel
from pert_jax.saved.transformers_names import OWN_HEADS_FILE, POINTER_FILE

_SETTINGS = (
    *(
        "init_from",
        "teacher",
        "data.source",
        "data.mixture",
        "data.train",
        "data.seq_len",
        "stages",
        "model.dropout",
    ),
    *("train.optimizer", "train.batch_size", "train.learning_rate", "rate_times_hidden", "seed"),
)


def model_card(model: SavedModel, files: Collection[str]) -> str:
    spec, history, config = model.spec, model.history, model.spec.architecture
    family = family_of(config)
    auto_class = "AutoModel" + "".join(spec.transformers_class.partition("For")[1:])
    is_pretrained = "objective" in history.get("settings", ())
    training = "pretrained with the objective" if is_pretrained else "fine-tuned for the task"
    purpose = f" {training} {_code(spec.task)}" if spec.task else ""
    lines = [
        f"---\nlibrary_name: transformers\ntags: [{family.name}, pert-jax]\n---\n",
        f"This {family.title} encoder was{purpose and purpose + ', and'} exported by pert_jax. It "
        f"has {config.layers} layers of {config.hidden}, with {config.heads} heads. It was "
        f"trained on up to {model.trained_positions:,} tokens, and has room for "
        f"{config.max_positions:,}. Tokenizer: {model.tokenizer.description}.\n",
        f"```python\nfrom transformers import {auto_class}, AutoTokenizer\n",
        "tokenizer = AutoTokenizer.from_pretrained(FOLDER)",
        f"model = {auto_class}.from_pretrained(FOLDER)\n```\n",
    ]
    if model.is_embedder:
        lines.append("It embeds texts: `sentence_transformers.SentenceTransformer(FOLDER)`.\n")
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
    if "source" in history:
        lines.append(f"Converted from {_code(history['source'])}, whose licence applies.")
    else:
        values = _main_settings(history["settings"], spec.task)
        lines += ["| Setting | Value |\n|---|---|", f"| steps trained | {history['step']:,} |"]
        lines += [f"| {k} | {_code(v)} |" for k, v in values.items() if v not in (None, "", [])]
    for key, title in (("scores", "Held-out"), ("test_scores", "Test")):
        if scores := history.get(key):
            lines.append(f"\n| {title} score | Value |\n|---|---|")
            lines += [f"| {_code(name)} | {value:.4f} |" for name, value in scores.items()]
    return "\n".join(lines) + "\n"


def _main_settings(settings: dict[str, Any], task: str) -> dict[str, Any]:
    """The usual ones, and the objective's or task's own sections."""
    values = traverse_util.flatten_dict(settings, sep=".")
    sections = tuple(f"{name}." for name in (*task.split("+"), "objective", "task"))
    # One of the two gives the learning rate.
    values.pop("rate_times_hidden" if values["train.learning_rate"] else "train.learning_rate", 0)
    own = (key for key in values if key.startswith(sections) and not key.endswith(".name"))
    return {key: values.get(key) for key in (*_SETTINGS, *own)}


def _code(value: object) -> str:
    """Keeps a path or a label as text in a Markdown table."""
    return "`" + " ".join(str(value).replace("`", "'").replace("|", "\\|").split()) + "`"
