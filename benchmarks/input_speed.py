"""From text to batches, beside transformers' tokenizer and its whole-word collator."""

import contextlib
import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import transformers

from benchmarks.measuring import VOCABULARIES, Folders, Row, pretraining
from benchmarks.training_runs import opened, prepared
from pert_jax.data import pipeline
from pert_jax.data.corpus import open_corpus
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretraining.batches import corruption
from pert_jax.runtime import storage
from pert_jax.runtime.stopwatch import alternate
from pert_jax.tokenization.tokenizer_files import load_tokenizer

_ROWS, _LENGTH, _BATCHES = 128, 512, 40
_HOST_TOKENS, _FEEDING_BATCHES = 53_248, 100  # A host has a quarter of base's batch.
# This is the peer's whole command. It is timed from its first line of text, without its imports.
_TOKENISE = """
import pathlib, sys, time, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
started = time.perf_counter()
for file in pathlib.Path(sys.argv[2]).iterdir():
    lines = [line for line in file.read_text(encoding="utf-8").split("\\n") if line]
    for first in range(0, len(lines), 1000):
        tokenizer(lines[first : first + 1000], return_attention_mask=False, verbose=False)
print(time.perf_counter() - started)
"""


def pipeline_rows(folders: Folders) -> Iterator[Row]:
    settings = pretraining("base", {"data.source": folders.corpus("en")})
    tokenizer = load_tokenizer(folders.vocabulary("en"))
    with tempfile.TemporaryDirectory() as scratch:
        corpus = open_corpus(settings.data, [_LENGTH], tokenizer, storage.path(scratch))
        corrupt = corruption(objective_of(settings), tokenizer)
        rows = corpus.full_length
        batches = pipeline.training_batches(rows, corrupt, 0, _ROWS, 0, slice(0, _ROWS))
        theirs = transformers.AutoTokenizer.from_pretrained(
            corpus.sources[0].store.folder / "tokenizer"
        )
        collate = transformers.DataCollatorForLanguageModeling(
            theirs, whole_word_mask=True, mask_replace_prob=1.0, random_replace_prob=0.0
        )
        text = min(folders.corpus("en").iterdir()).read_text(encoding="utf-8")
        texts = [text[first : first + 4000] for first in range(0, 4000 * _ROWS, 4000)]
        # The collator gets lists, because it is twice as slow on arrays.
        encoded = theirs(texts, truncation=True, max_length=_LENGTH, return_offsets_mapping=True)
        examples = [{name: each[row] for name, each in encoded.items()} for row in range(_ROWS)]
        # Ours is read for longer, so that what it builds during the peer's turn counts little.
        seconds = alternate(
            3,
            lambda: sum(1 for _ in itertools.islice(batches, 10 * _BATCHES)),
            lambda: [collate([dict(each) for each in examples]) for _ in range(_BATCHES)],
        )
        batches.close()
    millions = _BATCHES * _ROWS * _LENGTH / 1e6
    yield Row(
        "Input pipeline", "M tokens/s", 10 * millions / seconds[0], millions / seconds[1], True
    )


def feeding_rows(folders: Folders) -> Iterator[Row]:
    """It counts the process's CPU time, so that it holds for a core however many there are."""
    for objective, length in itertools.product(("perlm", "perlm+mlm"), (16, 512)):
        keys = {"objective": objective, "data.seq_len": length}
        settings = pretraining("base", keys | {"data.source": prepared(folders, "en")})
        corpus, size = opened(settings), _HOST_TOKENS // length
        corrupt = corruption(objective_of(settings), corpus.tokenizer())
        batches = pipeline.training_batches(corpus.full_length, corrupt, 0, size, 0, slice(0, size))
        with contextlib.closing(batches):
            next(batches)
            started = time.process_time()
            tokens = sum(x["input_ids"].size for x in itertools.islice(batches, _FEEDING_BATCHES))
            speed = tokens / (time.process_time() - started)
        yield Row(f"{objective} at length {length}", "tokens per core-second", speed)


def preparation_rows(folders: Folders) -> Iterator[Row]:
    """Ours is the whole `prepare` command: start-up, boundaries, packing and writing included."""
    for language in VOCABULARIES:
        yield _preparation(folders.corpus(language), folders.vocabulary(language), language)


def _preparation(corpus: Path, vocabulary: Path, language: str) -> Row:
    theirs: list[float] = []
    with tempfile.TemporaryDirectory() as scratch:
        load_tokenizer(vocabulary).save(storage.path(scratch))

        def prepare() -> None:
            keys = f"--config.data.source={corpus}", f"--config.data.tokenizer={vocabulary}"
            _python("-m", "pert_jax.prepare", "--config=base", f"--out={scratch}/out", *keys)
            shutil.rmtree(f"{scratch}/out")

        def tokenise() -> None:
            theirs.append(float(_python("-c", _TOKENISE, scratch, str(corpus))))

        ours, _ = alternate(3, prepare, tokenise)
    megabytes = sum(file.stat().st_size for file in corpus.iterdir()) / 1e6
    peer = statistics.median(theirs[1:])
    return Row(f"prepare, {language}", "MB/s", megabytes / ours, megabytes / peer, True)


def _python(*arguments: str) -> bytes:
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True).stdout
