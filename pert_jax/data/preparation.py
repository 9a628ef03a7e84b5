"""Prepares a corpus into a store: streaming, on every core or on a cluster, and resumable."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from pert_jax import legacy
from pert_jax.data import cleaning, sampling, store, tokenizing
from pert_jax.data.cleaning import Fate
from pert_jax.data.exclusion import Passages
from pert_jax.data.store import Blocks, Store
from pert_jax.data.workers import Workers
from pert_jax.errors import InputError
from pert_jax.reading.documents import Corpus
from pert_jax.runtime import storage
from pert_jax.runtime.console import say, with_progress
from pert_jax.settings.pretraining import CorpusSettings
from pert_jax.tokenization.tokenizer import FOLDER, Tokenizer
from pert_jax.tokenization.tokenizer_files import load_tokenizer

WORK_FOLDER = "unmerged"  # It is deleted at the end.
_TOKENIZER_KEYS = ("data.tokenizer", "data.vocab_size", "data.lowercase")
_SAMPLES, _SAMPLE_LENGTH = 3, 90
TASK_TEXTS = "corpus-task-texts.jsonl"  # A run folder keeps the texts of `probe:train` here.


def prepare(
    settings: CorpusSettings,
    tokenizer: Tokenizer | None,
    folder: storage.Path,
    workers: Workers = Workers(),  # noqa: B008
) -> Store:
    """Makes, finishes or reopens the store in `folder`. With no `tokenizer`, one is trained."""
    corpus = _corpus(settings, settings.source)
    stamp, excluded = digest(corpus.stamp()), Passages.read(settings.exclude, settings.encoding)
    recipe = {
        "data.tokenizer": tokenizer.vocabulary_fingerprint if tokenizer else "trained",
        "data.vocab_size": None if tokenizer else settings.vocab_size,
        "data.lowercase": None if tokenizer else bool(settings.lowercase),
        "data.word_separator": settings.word_separator,
        "data.eval_fraction": settings.eval_fraction,
        "data.deduplicate": settings.deduplicate,
        "data.exclude": excluded.fingerprint,
    }
    if storage.visible_entries(folder) and not store.is_store(folder):
        raise InputError(f"{folder} holds other files. Prepare into a new or empty folder.")
    if (folder / store.MANIFEST).exists():
        prepared = Store.open(folder)
        if tokenizer and tokenizer.fingerprint != prepared.tokenizer().fingerprint:
            recipe["data.tokenizer"] = tokenizer.fingerprint
        elif tokenizer:  # It may be the very one that was trained here.
            recipe |= {name: prepared.manifest["recipe"][name] for name in _TOKENIZER_KEYS}
        return _reuse(prepared, corpus, stamp, recipe)

    first_documents = next(tokenizing.chunks(corpus))
    say(corpus.understood(first_documents[0]))
    attempt = {"format_version": store.FORMAT_VERSION, "recipe": recipe, "stamp": stamp}
    tokenizer = _start_or_continue(attempt, settings, tokenizer, folder)
    say(f"Tokenizer: {tokenizer.description}.")

    ranks = list(map(tokenizing.document_rank, first_documents))
    hold_out = tokenizing.HoldOut(settings.eval_fraction, min(ranks), max(ranks))
    # The workers get a copy of the corpus without its list of files, which may be long.
    work, reader = folder / WORK_FOLDER, dataclasses.replace(corpus)
    options = settings.word_separator, settings.max_unk_rate, hold_out, excluded
    tokenize = tokenizing.Tokenize(work, work, reader, tokenizer, *options, settings.deduplicate)
    items = tokenizing.work_items(corpus, workers)
    written, read = tokenize.run("prepare", items, workers)
    if not isinstance(items, list):  # This process has read the text itself.
        read["dropped_lines"] += corpus.dropped_lines
    if not read["tokens"]:
        raise InputError(f"{settings.source} gives no tokens to train on. Name a larger corpus.")
    tokenize.check_unknowns(read)

    parts = written.of_split(tokenizing.TOKENS)
    fates, sizes = cleaning.decide(written.of_split(tokenizing.DESCRIPTIONS), settings.deduplicate)
    cleaned = _say_cleaned(parts, fates, tokenizer)
    if not any(np.isin(each, (Fate.TRAINED, Fate.MOVED_TO_TRAINING)).any() for each in fates):
        raise InputError(f"{settings.source} leaves no tokens to train on. Name a larger corpus.")

    merge = tokenizing.Merge(folder / store.TOKENS_FOLDER, work / "merged", tokenizer.unk_id)
    tokens, counts = merge.run("merge", tokenizing.merged_files(parts, fates, sizes), workers)
    checksum, kept = tokens.write_index(), {x: read[x] for x in ("bytes", "dropped_lines")}
    manifest = attempt | {
        "fingerprint": digest([tokenizer.vocabulary_fingerprint, checksum, counts["tokens"]]),
        "text": digest(read["text_sum"]),
        "counts": dict(sorted({**counts, **kept, **cleaned}.items())),
        "blocks": checksum,
    }
    storage.write_json(folder / store.MANIFEST, manifest)
    storage.remove_folder(work)
    (folder / store.UNFINISHED).unlink()
    return Store.open(folder)


def check_cleaning(prepared: Store, settings: CorpusSettings) -> None:
    """Refuses a prepared corpus that may still hold what the settings ask to be dropped."""
    recipe = prepared.manifest["recipe"]
    excluded = Passages.read(settings.exclude, settings.encoding).fingerprint
    for name, asked in (
        ("data.deduplicate", "near" * (settings.deduplicate == "near")),
        ("data.exclude", excluded),
    ):
        if asked and recipe.get(name) != asked:
            raise InputError(
                f"{prepared.folder} was not prepared with this {name}, and a prepared corpus is "
                "only read. Give that key to `prepare`, with a new --out, or leave it out."
            )


def train_tokenizer(settings: CorpusSettings, sources: Sequence[tuple[str, float]]) -> Tokenizer:
    """Each source gives its share of the sample."""
    budget, texts = sampling.sample_budget(settings) / sum(share for _, share in sources), []
    for source, share in sources:
        corpus = _corpus(settings, source)
        texts += sampling.sample_corpus(corpus, settings.word_separator, share * budget)
    return sampling.train_tokenizer(texts, settings)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _say_cleaned(parts: Blocks, fates: list[np.ndarray], tokenizer: Tokenizer) -> dict[str, int]:
    """Shows what was dropped and why, and returns the counts."""
    every, counts = np.concatenate(fates), {}
    for fate, reason in cleaning.REASONS.items():
        if not (count := int(np.count_nonzero(every == fate))):
            continue
        counts[fate.name.lower()] = count
        say(f"{count:,} of {len(every):,} documents are {reason}. For example:")
        places = ((n, at) for n, each in enumerate(fates) for at in np.flatnonzero(each == fate))
        for number, at in itertools.islice(places, _SAMPLES):
            tokens = parts.read(number)
            starts = np.append(np.flatnonzero(tokens & store.FIRST), len(tokens))
            ids = tokens[starts[at] : starts[at + 1]][:_SAMPLE_LENGTH] & store.ID_MASK
            say(f"  {tokenizer.pipeline.decode(ids.tolist())[:_SAMPLE_LENGTH]!r}")
    return counts


def _corpus(settings: CorpusSettings, source: str) -> Corpus:
    if source.endswith(f"/{TASK_TEXTS}"):  # The user's keys describe the user's own files.
        return Corpus(source)
    return Corpus(source, settings.encoding, settings.text_field, settings.format)


def _start_or_continue(
    attempt: dict[str, Any],
    settings: CorpusSettings,
    tokenizer: Tokenizer | None,
    folder: storage.Path,
) -> Tokenizer:
    """Keeps the folder's unfinished work only if it was begun with the same text and settings."""
    marker = folder / store.UNFINISHED
    if marker.exists() and storage.read_json(marker) == attempt:
        say(f"Continuing the preparation in {folder}.")
    else:
        tokenizer = tokenizer or train_tokenizer(settings, [(settings.source, 1)])
        storage.write_json(marker, {})  # This claims the folder, but not yet its tokenizer.
        for stale in (FOLDER, WORK_FOLDER, store.TOKENS_FOLDER):
            storage.remove_folder(folder / stale)
        tokenizer.save(folder / FOLDER)
        storage.write_json(marker, attempt)
    return load_tokenizer(folder / FOLDER)


def _reuse(prepared: Store, corpus: Corpus, stamp: str, recipe: dict[str, Any]) -> Store:
    for name, before in legacy.corpus_recipe(prepared.manifest["recipe"], recipe).items():
        if recipe[name] != before:
            is_hash = name in ("data.tokenizer", "data.exclude")
            change = "" if is_hash else f" ({before!r}, now {recipe[name]!r})"
            raise InputError(
                f"{prepared.folder} was prepared with another {name}{change}. "
                "Set it back, or use a new folder."
            )
    # Copying a file changes its date, so only the text itself can tell.
    if stamp != prepared.manifest["stamp"]:
        say(f"Comparing {corpus.source} with the text that was prepared.")
        if _text_digest(corpus, prepared.manifest["format_version"]) != prepared.manifest["text"]:
            raise InputError(
                f"{prepared.folder} was prepared from another corpus than {corpus.source} now "
                f"holds. Use a new folder, or keep the old text by naming {prepared.folder} in "
                "its place."
            )
        with contextlib.suppress(OSError):  # A folder that is read-only is compared again.
            storage.write_json(
                prepared.folder / store.MANIFEST, prepared.manifest | {"stamp": stamp}
            )
    return prepared


def _text_digest(corpus: Corpus, format_version: int) -> str:
    chunks = with_progress(tokenizing.chunks(corpus), "compare", "work items")
    if format_version == 1:
        return digest([hashlib.sha256("\n\n".join(x).encode()).hexdigest()[:16] for x in chunks])
    return digest(sum(map(tokenizing.text_sum, chunks)))
