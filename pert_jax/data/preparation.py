"""Prepares a corpus into a store: streaming, on every core or on a cluster, and resumable."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from pert_jax.data import sampling, store, tokenizing
from pert_jax.data.store import Store
from pert_jax.data.workers import Workers
from pert_jax.errors import InputError
from pert_jax.reading.documents import Corpus
from pert_jax.runtime import storage
from pert_jax.runtime.console import say, with_progress
from pert_jax.settings.pretraining import CorpusSettings
from pert_jax.tokenization.tokenizer import FOLDER, Tokenizer
from pert_jax.tokenization.tokenizer_files import load_tokenizer

WORK_FOLDER = "unmerged"  # It is deleted at the end.
TASK_TEXTS = "corpus-task-texts.jsonl"  # A run folder keeps the texts of `probe:train` here.


def prepare(
    settings: CorpusSettings,
    tokenizer: Tokenizer | None,
    folder: storage.Path,
    workers: Workers = Workers(),  # noqa: B008
) -> Store:
    """Makes, finishes or reopens the store in `folder`. With no `tokenizer`, one is trained."""
    corpus = _corpus(settings, settings.source)
    stamp = digest(corpus.stamp())
    recipe = {
        "data.tokenizer": tokenizer.vocabulary_fingerprint if tokenizer else "trained",
        "data.vocab_size": None if tokenizer else settings.vocab_size,
        "data.lowercase": None if tokenizer else bool(settings.lowercase),
        "data.word_separator": settings.word_separator,
        "data.eval_fraction": settings.eval_fraction,
    }
    if storage.visible_entries(folder) and not store.is_store(folder):
        raise InputError(f"{folder} holds other files. Prepare into a new or empty folder.")
    if (folder / store.MANIFEST).exists():
        prepared = Store.open(folder)
        if tokenizer and tokenizer.fingerprint != prepared.tokenizer().fingerprint:
            recipe["data.tokenizer"] = tokenizer.fingerprint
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
    tokenize = tokenizing.Tokenize(
        work, work, reader, tokenizer, settings.word_separator, settings.max_unk_rate, hold_out
    )
    items = tokenizing.work_items(corpus, workers)
    parts, counts = tokenize.run("prepare", items, workers)
    if not isinstance(items, list):  # This process has read the text itself.
        counts["dropped_lines"] += corpus.dropped_lines
    if counts["documents"] == counts["eval_documents"]:
        raise InputError(f"{settings.source} gives no tokens to train on. Name a larger corpus.")
    tokenize.check_unknowns(counts)

    merge = tokenizing.Merge(folder / store.TOKENS_FOLDER, work / "merged")
    tokens, _ = merge.run("merge", tokenizing.merged_files(parts), workers)
    checksum = tokens.write_index()
    manifest = attempt | {
        "fingerprint": digest([tokenizer.vocabulary_fingerprint, checksum, counts["tokens"]]),
        "text": digest(counts.pop("text_sum")),
        "counts": dict(sorted(counts.items())),
        "blocks": checksum,
    }
    storage.write_json(folder / store.MANIFEST, manifest)
    storage.remove_folder(work)
    (folder / store.UNFINISHED).unlink()
    return Store.open(folder)


def train_tokenizer(settings: CorpusSettings, sources: Sequence[tuple[str, float]]) -> Tokenizer:
    """Each source gives its share of the sample."""
    budget, texts = sampling.sample_budget(settings) / sum(share for _, share in sources), []
    for source, share in sources:
        corpus = _corpus(settings, source)
        texts += sampling.sample_corpus(corpus, settings.word_separator, share * budget)
    return sampling.train_tokenizer(texts, settings)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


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
    for name, before in prepared.manifest["recipe"].items():
        if recipe[name] != before:
            change = "" if name == "data.tokenizer" else f" ({before!r}, now {recipe[name]!r})"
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
