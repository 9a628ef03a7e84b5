"""Tells an export's own files from those that its user has put beside them."""

import hashlib
import re
from typing import Any

from pert_jax.errors import InputError
from pert_jax.formats.model import MANIFEST_KEY
from pert_jax.runtime import folders, storage
from pert_jax.runtime.run_layout import CONFIG_FILE

CARD_FILE = "README.md"
_TOKENIZER = r"(tokenizer\.json|tokenizer_config\.json|vocab\.txt|sentencepiece\.model)"
# What an export with no list of its files may hold: by its format, and from one that it replaced.
_BY_FORMAT = {
    "hf": rf"{_TOKENIZER}|(model|pointer_head|heads)\.safetensors",
    "orbax": rf"tokenizer/{_TOKENIZER}|params/.*",
}
_IN_ANY_FORMAT = (
    r"onnx/model(_quantized)?\.onnx(\.data)?"
    r"|(modules|sentence_bert_config|config_sentence_transformers|(1_Pooling/)?config)\.json"
)


def record_files(folder: storage.Path) -> None:
    """In a finished export's manifest. People edit the card, so its checksum is kept too."""
    config = storage.read_json(folder / CONFIG_FILE)
    _manifest_in(config).update(files=folders.file_names(folder), card=_card_checksum(folder))
    storage.write_json(folder / CONFIG_FILE, config)


def own_files(folder: storage.Path) -> set[str]:
    """Relative to `folder`. There are none if it is not an export."""
    file = folder / CONFIG_FILE
    manifest = _manifest_in(storage.read_json(file)) if file.exists() else {}
    if not manifest:
        return set()
    present = set(folders.file_names(folder))
    if "files" in manifest:
        edited = set() if _card_checksum(folder) == manifest["card"] else {CARD_FILE}
        return present.intersection(manifest["files"]) - edited
    has_card = CARD_FILE in present and b"exported by pert_jax" in (folder / CARD_FILE).read_bytes()
    usual = re.compile(f"{_BY_FORMAT[manifest['format']]}|{_IN_ANY_FORMAT}")
    return {*filter(usual.fullmatch, present), *[CARD_FILE] * has_card}


def check_room(draft: storage.Path, out: storage.Path) -> None:
    """Refuses to write over a file of the user's."""
    theirs = set(folders.file_names(out)) - own_files(out) if out.exists() else set()
    if taken := sorted(theirs.intersection(folders.file_names(draft))):
        raise InputError(
            f"{out / taken[0]} is your own file, or you have edited it, and the new export has one "
            "of that name. Rename it, or name another folder."
        )


def _manifest_in(config: Any) -> dict[str, Any]:
    # transformers copies our key into the config of a model that it has trained further.
    if not isinstance(config, dict) or "transformers_version" in config:
        return {}
    return config if config.get("format") == "orbax" else config.get(MANIFEST_KEY, {})


def _card_checksum(folder: storage.Path) -> str:
    card = folder / CARD_FILE
    return hashlib.sha256(card.read_bytes()).hexdigest()[:16] if card.exists() else ""
