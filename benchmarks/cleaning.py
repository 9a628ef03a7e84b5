"""Planted copies in English Wikipedia: how many `prepare` drops, and what that costs."""

import functools
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import Folders, Row
from pert_jax.data import store, tokenizing
from pert_jax.data.store import Store
from pert_jax.reading.documents import Corpus
from pert_jax.runtime import storage

_PLANTED, _EDITED_SHARE = 1000, 0.03  # Copies of each kind, and the words that a near one changes
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def rows(folders: Folders) -> Iterator[Row]:
    runs = {mode: _prepared(folders, mode, 1) for mode in ("none", "exact", "near")}
    for mode in ("exact", "near"):
        ours, peer = runs[mode]["seconds"], runs["none"]["seconds"]
        yield Row(f"prepare with {mode}, beside none", "CPU s", ours, peer, details=runs[mode])
    # The earliest copy is the one that stays, so the planted ones come last and are marked.
    originals, planted = runs["near"]["originals"], runs["near"]["planted"]
    yield Row("Near copies dropped", "share", 1 - planted / _PLANTED)
    yield Row("Distinct documents kept", "share", originals / runs["exact"]["originals"])


def larger_rows(folders: Folders) -> Iterator[Row]:
    small, large = (_prepared(folders, "near", times) for times in (1, 10))
    for unit, name in (("CPU s", "seconds"), ("MB", "megabytes")):
        yield Row(
            "prepare with near, on ten times the text and on it", unit, large[name], small[name]
        )


def _prepared(folders: Folders, mode: str, times: int) -> dict[str, Any]:
    def work() -> dict[str, Any]:
        out, source = folders.work / "cleaning-out", _planted(folders, times)
        shutil.rmtree(out, ignore_errors=True)
        keys = {"source": source, "tokenizer": folders.vocabulary("en"), "deduplicate": mode}
        command = [sys.executable, "-m", "pert_jax", "prepare", "--config=base", f"--out={out}"]
        command += [f"--config.data.{name}={value}" for name, value in keys.items()]
        started, process = time.monotonic(), subprocess.Popen(command, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        assert not status
        found = {"seconds": usage.ru_utime + usage.ru_stime, "megabytes": usage.ru_maxrss / 1024}
        found |= {
            "wall_seconds": time.monotonic() - started,
            **_kept(Store.open(storage.path(out))),
        }
        shutil.rmtree(out)
        return found

    return storage.remembered(storage.path(folders.work / f"cleaning-{mode}-{times}.json"), work)


def _kept(corpus: Store) -> dict[str, int]:
    """Counts the documents that begin with the mark of a planted near copy, and the others."""
    (mark,), blocks = corpus.tokenizer().tokenize(["§"])[0].ids, corpus.tokens
    firsts = (x[x & store.FIRST > 0] & store.ID_MASK for x in map(blocks.read, range(len(blocks))))
    planted = sum(int((each == mark).sum()) for each in firsts)
    return {"planted": planted, "originals": corpus.manifest["counts"]["documents"] - planted}


@functools.cache
def _planted(folders: Folders, times: int) -> Path:
    """Writes the corpus with its copies. Each further time has its words in another order."""
    folder, rng = folders.work / f"cleaning-text-{times}", random.Random(0)
    if (folder / "planted.txt").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    documents = list(Corpus(str(folders.corpus("en-large"))))
    for number in range(times):
        texts = (_reordered(each, number) for each in documents)
        for part, chunk in enumerate(tokenizing.chunks(texts)):
            (folder / f"{number}-{part:03}.txt").write_text("\n\n".join(chunk), encoding="utf-8")
    short = [each for each in documents if len(each) < 90_000]  # A longer one would be split.
    chosen = rng.sample(short, 2 * _PLANTED)
    copies = [*chosen[:_PLANTED], *(f"§ {_edited(each, rng)}" for each in chosen[_PLANTED:])]
    (folder / "planted.txt").write_text("\n\n".join(copies), encoding="utf-8")
    return folder


def _reordered(document: str, number: int) -> str:
    """Takes every second, third, ... word in turn, so that no 5-gram of words stays."""
    words = document.split(" ")
    return " ".join(word for start in range(number + 1) for word in words[start :: number + 1])


def _edited(document: str, rng: random.Random) -> str:
    words = document.split(" ")
    for place in rng.sample(range(len(words)), round(_EDITED_SHARE * len(words))):
        words[place] = "".join(rng.choices(_LETTERS, k=5))
    return " ".join(words)
