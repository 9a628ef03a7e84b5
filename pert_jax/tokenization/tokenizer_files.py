"""Loads a tokenizer from any of the forms that users have one in."""

import math
import re
import string
from typing import Any

import tokenizers

from pert_jax.errors import InputError
from pert_jax.reading import lines
from pert_jax.runtime import storage
from pert_jax.tokenization import sentencepiece_model
from pert_jax.tokenization.hub import ModelFiles
from pert_jax.tokenization.tokenizer import (
    FOLDER,
    PIPELINE_FILE,
    SENTENCEPIECE_FILE,
    UNK,
    Tokenizer,
)

_CONFIG_FILE, _ADDED_FILE = "tokenizer_config.json", "added_tokens.json"
_BYTE_LEVEL_CLASS = re.compile(r"RobertaTokenizer(Fast)?")
_WORDPIECE_CLASS = re.compile(
    r"(Bert|DistilBert|Electra|MobileBert|ConvBert|MPNet)Tokenizer(Fast)?"
)


def load_tokenizer(name: storage.PathLike, lowercase: bool | None = None) -> Tokenizer:
    """Loads a SentencePiece model, a vocab.txt, a folder that holds a tokenizer, or a hub name.

    `lowercase` overrides a WordPiece vocabulary's published setting.
    """
    file = storage.path(name)
    if file.is_dir() and (file / FOLDER / PIPELINE_FILE).exists():
        tokenizer = _from_model_files(ModelFiles(file / FOLDER))
    elif not file.exists() or file.is_dir():
        tokenizer = _from_model_files(ModelFiles(name))
    elif file.suffix == ".txt":
        beside = file.parent / _CONFIG_FILE
        tokenizer = _wordpiece(file, storage.read_json(beside) if beside.exists() else None)
    elif file.suffix == ".json":
        tokenizer = Tokenizer(_read_pipeline(file))
    else:
        tokenizer = sentencepiece_model.convert(file.read_bytes(), str(name))
    return with_lowercase(tokenizer, lowercase)


def with_lowercase(tokenizer: Tokenizer, lowercase: bool | None) -> Tokenizer:
    if lowercase in (None, tokenizer.lowercases):
        return tokenizer
    if not tokenizer.is_wordpiece:
        raise InputError(
            f"A {tokenizer.kind} model's casing is fixed when it is trained. Leave data.lowercase "
            "out."
        )
    pipeline = tokenizers.Tokenizer.from_str(tokenizer.pipeline.to_str())
    pipeline.normalizer.lowercase = lowercase
    return Tokenizer(pipeline, entries=tokenizer.entries, names=tokenizer.names)


def for_training(tokenizer: Tokenizer, lowercase: bool | None) -> Tokenizer:
    """Unless the user chose, a vocabulary that has small letters and no capitals is lower-cased.

    bert-base-chinese is published as cased, so that every word with a capital is [UNK].
    """
    is_bert = isinstance(tokenizer.pipeline.normalizer, tokenizers.normalizers.BertNormalizer)
    if lowercase is None and tokenizer.is_wordpiece and is_bert:
        small, capitals = (
            sum(tokenizer.pipeline.token_to_id(letter) is not None for letter in letters)
            for letters in (string.ascii_lowercase, string.ascii_uppercase)
        )
        lowercase = True if capitals < small / 2 else None
    return with_lowercase(tokenizer, lowercase)


def casings(tokenizer: Tokenizer) -> set[str]:
    """Returns the fingerprints that it may have in a run: as it was published, and for training."""
    return {tokenizer.fingerprint, for_training(tokenizer, None).fingerprint}


def is_published(name: str) -> bool:
    """It is false for the tokenizer of a run or of a prepared corpus."""
    folder = storage.path(name)
    return folder.name != FOLDER and not (folder / FOLDER).is_dir()


def published_length(files: ModelFiles) -> int | None:
    """Returns the length at which transformers cuts this model's inputs, if its tokenizer says."""
    file = files.find(_CONFIG_FILE)
    config = storage.read_json(file) if file else {}
    length = config.get("model_max_length", config.get("max_len"))
    return int(length) if isinstance(length, int | float) and 0 < length < math.inf else None


def _from_model_files(files: ModelFiles) -> Tokenizer:
    files.find("config.json")  # This tells an unknown hub name from a model that lacks a file.
    config_file = files.find(_CONFIG_FILE)
    config = storage.read_json(config_file) if config_file else {}
    kind, vocabulary = config.get("tokenizer_class"), files.find("vocab.txt")
    if str(kind).startswith("BertJapanese"):
        raise _unknown_class(files, kind)
    if pipeline_file := files.find(PIPELINE_FILE):
        pipeline = _read_pipeline(pipeline_file)
    elif vocabulary and _WORDPIECE_CLASS.fullmatch(kind or "BertTokenizer"):
        is_bare = not config_file and not files.find("config.json")
        return _wordpiece(vocabulary, None if is_bare else config, files.find(_ADDED_FILE))
    elif (merges := files.find("merges.txt")) and (pieces := files.find("vocab.json")):
        if not _BYTE_LEVEL_CLASS.fullmatch(kind or "RobertaTokenizer"):
            raise _unknown_class(files, kind)
        pipeline = _byte_level(pieces, merges)
        _add_tokens(pipeline, config, files.find(_ADDED_FILE))
    elif vocabulary:
        raise _unknown_class(files, kind)
    else:
        raise InputError(
            f"{files.name} has no {PIPELINE_FILE}, vocab.txt or merges.txt. Name a model that has "
            f"one, a vocab.txt or a SentencePiece model. transformers writes a {PIPELINE_FILE} "
            "with AutoTokenizer.from_pretrained(MODEL).save_pretrained(MODEL)."
        )
    # In transformers too, the config wins over the pipeline.
    is_bert = isinstance(pipeline.normalizer, tokenizers.normalizers.BertNormalizer)
    if is_bert and "do_lower_case" in config:
        pipeline.normalizer = _bert_normalizer(config)
    is_bytes = isinstance(pipeline.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel)
    if is_bytes and "add_prefix_space" in config:
        pipeline.pre_tokenizer.add_prefix_space = bool(config["add_prefix_space"])
    original = b""
    if files.folder and (file := files.find(SENTENCEPIECE_FILE)):
        original = sentencepiece_model.parse(file.read_bytes(), str(file)).SerializeToString()
    entries = _entries(vocabulary) if vocabulary else ()
    return Tokenizer(pipeline, original, entries, _names(config))


def _unknown_class(files: ModelFiles, kind: str | None) -> InputError:
    return InputError(
        f"{files.name} has a {kind}, which splits words in a way of its own. Name a model with "
        "a BertTokenizer, a RobertaTokenizer or an XLMRobertaTokenizer."
    )


def _names(config: dict[str, Any]) -> dict[str, str]:
    """Returns the special tokens by role. Older configs give each as a dict."""
    named = {k.removesuffix("_token"): v for k, v in config.items() if k.endswith("_token")}
    names = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    return {role: token for role, token in names.items() if isinstance(token, str)}


def _byte_level(pieces: storage.Path, merges: storage.Path) -> tokenizers.Tokenizer:
    rules = [x.split(" ") for x in _entries(merges) if x and not x.startswith("#version")]
    try:
        model = tokenizers.models.BPE(storage.read_json(pieces), [(a, b) for a, b in rules])
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{merges} does not fit {pieces} ({error}). Copy both again.") from None
    pipeline = tokenizers.Tokenizer(model)
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = tokenizers.decoders.ByteLevel()
    if pipeline.token_to_id("<mask>") is not None:
        pipeline.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True)])
    return pipeline


def _read_pipeline(file: storage.Path) -> tokenizers.Tokenizer:
    text = lines.read_text(file)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{file} is not a tokenizer ({error}). Copy it again.") from None


def _entries(file: storage.Path) -> list[str]:
    # splitlines() would also split at U+2028, which is a token of the Chinese vocabulary.
    return lines.read_text(file).removesuffix("\n").split("\n")


def _wordpiece(
    file: storage.Path, config: dict[str, Any] | None, added_file: storage.Path | None = None
) -> Tokenizer:
    entries = _entries(file)
    if config is None:
        # With no published setting, the vocabulary tells: an uncased one has no capitals.
        config = {"do_lower_case": not any(len(e) == 1 and "A" <= e <= "Z" for e in entries)}
    vocabulary = {entry: line for line, entry in enumerate(entries)}
    pipeline = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token=UNK))
    pipeline.normalizer = _bert_normalizer(config)
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    pipeline.decoder = tokenizers.decoders.WordPiece()
    _add_tokens(pipeline, config, added_file)
    return Tokenizer(pipeline, entries=entries, names=_names(config))


def _add_tokens(
    pipeline: tokenizers.Tokenizer, config: dict[str, Any], file: storage.Path | None
) -> None:
    """Older models list their added tokens in a `file`, and newer ones in the config."""
    special = config.get("additional_special_tokens") or ()
    added = {
        number: {"content": text, "special": text in special, "normalized": text not in special}
        for text, number in (storage.read_json(file) if file else {}).items()
    }
    added |= {int(n): fields for n, fields in config.get("added_tokens_decoder", {}).items()}
    for number, fields in sorted(added.items()):
        if pipeline.token_to_id(fields["content"]) is None:
            pipeline.add_tokens([tokenizers.AddedToken(**fields)])
            if pipeline.token_to_id(fields["content"]) != number:
                raise InputError(
                    f"The added token {fields['content']!r} has the id {number}, which does not "
                    "follow the vocabulary's entries. Use tokenizer files that were saved together."
                )


def _bert_normalizer(config: dict[str, Any]) -> tokenizers.normalizers.BertNormalizer:
    return tokenizers.normalizers.BertNormalizer(
        lowercase=config.get("do_lower_case", True),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
    )
