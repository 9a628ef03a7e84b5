"""Gets from the config's sources to packed sequences, doing only the work that is not yet done."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import scipy

from pert_jax.data import packing, preparation, sequences, store
from pert_jax.data.sequences import MixedSequences, PackedSequences, Sequences, mixed
from pert_jax.data.stages import Stage
from pert_jax.data.store import Store
from pert_jax.data.workers import Workers
from pert_jax.errors import InputError
from pert_jax.runtime import storage
from pert_jax.settings.pretraining import CorpusSettings
from pert_jax.tokenization.tokenizer import Tokenizer

CORPUS_FOLDER = "corpus"  # A run's further sources are in corpus-2, corpus-3 and so on.
_ENTROPY_TOKENS = 1 << 19


@dataclasses.dataclass(frozen=True)
class PackedSource:
    name: str
    share: float
    store: Store
    train: dict[int, PackedSequences]  # The key is a stage's sequence length.
    eval: PackedSequences  # It has the full length, and is empty if the source is one document.


def token_entropy(corpus: Sequences) -> float:
    """Returns the loss of guessing each token by its frequency, estimated from a sample."""
    count = min(len(corpus), _ENTROPY_TOKENS // corpus.seq_len)
    packed = next(corpus.batches(0, count))
    _, counts = np.unique(packed[packed & store.TEXT > 0] & store.ID_MASK, return_counts=True)
    return round(float(scipy.stats.entropy(counts)), 3)


class PackedCorpus:
    def __init__(self, sources: Sequence[PackedSource], own_eval: PackedSequences | None) -> None:
        self.sources, shares = sources, [each.share for each in sources]
        self.train = {
            n: mixed([each.train[n] for each in sources], shares) for n in sources[0].train
        }
        self.eval: Sequences = own_eval or mixed([each.eval for each in sources], shares)
        self.full_length = self.train[self.eval.seq_len]
        self.held_out = self.eval or self.full_length
        self.tokenizer = functools.cache(sources[0].store.tokenizer)

    @property
    def fingerprint(self) -> str:
        """Identifies what training reads."""
        if len(self.sources) == 1:
            return self.sources[0].store.fingerprint
        whole = sum(each.share for each in self.sources)
        parts = [[each.store.fingerprint, f"{each.share / whole:.9f}"] for each in self.sources]
        return preparation.digest(parts)

    def lane_count(self, batch_size: int) -> int:
        """If a source had fewer blocks than lanes, they would all keep reading the same few."""
        fewest = min(len(each.train[self.eval.seq_len].blocks) for each in self.sources)
        return min(batch_size, sequences.MOST_LANES) if fewest >= sequences.MOST_LANES else 1

    def epochs(self, stage: Stage) -> np.ndarray:
        """Returns how often the stage reads each source."""
        train = self.train[stage.seq_len]
        weights = train.weights if isinstance(train, MixedSequences) else np.ones(1)
        sizes = [len(each.train[stage.seq_len]) for each in self.sources]
        return stage.steps * stage.batch_size * weights / sizes

    def summary(self) -> str:
        lines = []
        for number, source in enumerate(self.sources, 1):
            label = f"source-{number} is {source.name}: " if len(self.sources) > 1 else ""
            lines.append(f"{label}{source.store.summary()}.")
        for length, each in self.train.items():
            lines.append(
                f"{len(each):,} training sequences of {length} tokens, {each.padding:.1%} padding."
            )
        return "\n".join(lines)


def open_corpus(
    data: CorpusSettings,
    lengths: Sequence[int],
    tokenizer: Tokenizer | None,
    folder: storage.Path,
    is_ready: bool = False,
    workers: Workers = Workers(),  # noqa: B008
) -> PackedCorpus:
    """Opens the sources, packed at `data.seq_len` and at `lengths`.

    A prepared folder is only read, and raw text is prepared in or beside `folder`. `is_ready` says
    that another host has made the same call, so raw text is not read again.
    """
    homes = _homes(data, folder)
    if len(data.sources) > 1:
        tokenizer = tokenizer or _shared_tokenizer(data, homes)
    sources = []
    for (name, share), home in zip(data.sources, homes, strict=False):
        opened, home = _open_store(data, name, tokenizer, home, is_ready, workers)
        packed = functools.partial(packing.open_sequences, opened, spare=home, workers=workers)
        train = {n: packed(n, split="train") for n in sorted({*lengths, data.seq_len})}
        sources.append(PackedSource(name, share, opened, train, packed(data.seq_len, split="eval")))
    if not data.eval:
        return PackedCorpus(sources, None)
    tokenizer = sources[0].store.tokenizer()
    return PackedCorpus(sources, open_held_out(data, data.eval, tokenizer, homes[-1], is_ready))


def open_held_out(
    data: CorpusSettings,
    name: str,
    tokenizer: Tokenizer,
    home: storage.Path,
    is_ready: bool = False,
) -> PackedSequences:
    """Opens all of the corpus `name` as held-out text."""
    opened, home = _open_store(data, name, tokenizer, home, is_ready, Workers())
    return packing.open_sequences(opened, data.seq_len, home)


def _open_store(
    data: CorpusSettings,
    name: str,
    tokenizer: Tokenizer | None,
    home: storage.Path,
    is_ready: bool,
    workers: Workers,
) -> tuple[Store, storage.Path]:
    """Returns the store, and a writable folder in which further lengths of it may be packed."""
    if store.is_store(name):
        opened = Store.open(storage.path(name))
        if tokenizer and tokenizer.fingerprint != (own := opened.tokenizer().fingerprint):
            raise InputError(
                f"{name} was prepared with another tokenizer (fingerprint {own}, not "
                f"{tokenizer.fingerprint}). Prepare it again with this run's, or leave "
                "data.tokenizer and init_from out."
            )
        return opened, home.with_name(f"{home.name}-packed")
    if is_ready:
        return Store.open(home), home
    settings = dataclasses.replace(data, source=name)
    return preparation.prepare(settings, tokenizer, home, workers), home


def as_prepared(data: CorpusSettings, folder: storage.Path) -> CorpusSettings:
    """Returns the same settings, naming the stores that `open_corpus` has made for `folder`."""
    names = [*(name for name, _ in data.sources), data.eval]
    *sources, own_eval = (
        str(home) if name and not store.is_store(name) and store.is_store(home) else name
        for name, home in zip(names, _homes(data, folder), strict=True)
    )
    if not data.mixture:
        return dataclasses.replace(data, source=sources[0], eval=own_eval)
    mixture = tuple((name, share) for name, (_, share) in zip(sources, data.sources, strict=True))
    return dataclasses.replace(data, mixture=mixture, eval=own_eval)


def _homes(data: CorpusSettings, folder: storage.Path) -> list[storage.Path]:
    """Returns the folder of each source, and then that of `data.eval`."""
    endings = ["", *(f"-{number}" for number in range(2, len(data.sources) + 1)), "-eval"]
    return [folder.with_name(folder.name + ending) for ending in endings]


def _shared_tokenizer(data: CorpusSettings, homes: list[storage.Path]) -> Tokenizer:
    """Takes the tokenizer of a source that is prepared already, or else trains one on them all."""
    for each in [*(storage.path(name) for name, _ in data.sources), *homes]:
        if store.is_store(each) and (each / store.MANIFEST).exists():
            return Store.open(each).tokenizer()
    return preparation.train_tokenizer(data, data.sources)
