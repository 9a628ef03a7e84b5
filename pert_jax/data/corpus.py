"""Gets from the config's sources to packed sequences, doing only the work that is not yet done."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from pert_jax.data import packing, preparation, sequences, store
from pert_jax.data.phases import Pairs, Phase
from pert_jax.data.sequences import MixedSequences, PackedSequences, Sequences, mixed
from pert_jax.data.store import Store
from pert_jax.data.workers import Workers
from pert_jax.errors import InputError
from pert_jax.runtime import storage
from pert_jax.settings.pretraining import CorpusSettings
from pert_jax.tokenization.languages import languages_of
from pert_jax.tokenization.tokenizer import Tokenizer

CORPUS_FOLDER = "corpus"  # A run's further sources are in corpus-2, corpus-3 and so on.
_LANGUAGE_ROWS = 200


@dataclasses.dataclass(frozen=True)
class PackedSource:
    name: str
    share: float  # It is 0 if only some phases read the source.
    store: Store
    train: dict[int, PackedSequences]  # The key is a phase's sequence length.
    eval: PackedSequences  # It has the full length, and is empty if no document could be held out.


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
        """Identifies what `data.source` or `data.mixture` holds."""
        parts = [[name, f"{share:.9f}"] for name, share in self._own_mixture]
        return preparation.digest(parts) if parts[1:] else parts[0][0]

    @property
    def fingerprints(self) -> dict[str, str]:
        """Identifies all that training reads."""
        others = (each.store.fingerprint for each in self.sources if not each.share)
        named = {f"corpus {number} of the phases": x for number, x in enumerate(others, 1)}
        return {"data": self.fingerprint, **named}

    @property
    def _own_mixture(self) -> Pairs:
        return _normalised([(x.store.fingerprint, x.share) for x in self.sources if x.share])

    def identified(self, phase: Phase) -> Phase:
        """Returns the phase with the fingerprints of its sources in place of their names."""
        by_name = {each.name: each.store.fingerprint for each in self.sources}
        mixture = _normalised([(by_name.get(name, name), share) for name, share in phase.mixture])
        is_own = mixture in ((), ((self.fingerprint, 1),))
        return dataclasses.replace(phase, mixture=self._own_mixture if is_own else mixture)

    def sequences(self, phase: Phase, tokens_read: Mapping[str, int]) -> Sequences:
        """Returns what an `identified` phase reads, after so many tokens of each source."""
        packed = {each.store.fingerprint: each.train[phase.seq_len] for each in self.sources}
        sources = [
            dataclasses.replace(packed[x], already_read=tokens_read.get(x, 0) // phase.seq_len)
            for x, _ in phase.mixture
        ]
        return mixed(sources, [share for _, share in phase.mixture])

    def lane_count(self, batch_size: int) -> int:
        """If a source had fewer blocks than lanes, they would all keep reading the same few."""
        fewest = min(len(each.train[self.eval.seq_len].blocks) for each in self.sources)
        return min(batch_size, sequences.MOST_LANES) if fewest >= sequences.MOST_LANES else 1

    def epochs(self, phase: Phase) -> np.ndarray:
        """Returns how often an `identified` phase reads each source."""
        packed = [each.train[phase.seq_len] for each in self.sources]
        shares = [dict(phase.mixture).get(each.store.fingerprint, 0) for each in self.sources]
        weights = MixedSequences(packed, shares).weights
        return phase.steps * phase.batch_size * weights / list(map(len, packed))

    def languages(self) -> list[str]:
        found = set[str]()
        for source in self.sources:
            rows = next(source.train[self.eval.seq_len].batches(0, _LANGUAGE_ROWS))
            ids = (row[row & store.TEXT > 0] & store.ID_MASK for row in rows)
            found.update(languages_of(self.tokenizer().pipeline.decode(x.tolist()) for x in ids))
        return sorted(found)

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


def _normalised(mixture: Sequence[tuple[str, float]]) -> Pairs:
    whole = sum(share for _, share in mixture)
    # Shares that already add up to 1 stay as they are, so doing this twice changes nothing.
    return tuple((name, x if math.isclose(whole, 1) else x / whole) for name, x in mixture)


def open_corpus(
    data: CorpusSettings,
    lengths: Sequence[int],
    tokenizer: Tokenizer | None,
    folder: storage.Path,
    is_ready: bool = False,
    workers: Workers = Workers(),  # noqa: B008
    others: Sequence[str] = (),
) -> PackedCorpus:
    """Opens the sources and the `others` of some phases, packed at `data.seq_len` and `lengths`.

    A prepared folder is only read, and raw text is prepared in or beside `folder`. `is_ready` says
    that another host has made the same call, so raw text is not read again.
    """
    *homes, eval_home = _homes(len(data.sources) + len(others), folder)
    if len(data.sources) > 1:
        tokenizer = tokenizer or _shared_tokenizer(data, homes)
    sources = list[PackedSource]()
    for (name, share), home in zip([*data.sources, *((x, 0) for x in others)], homes, strict=True):
        if sources and not tokenizer:
            tokenizer = sources[0].store.tokenizer()
        opened, home = _open_store(data, name, tokenizer, home, is_ready, workers)
        packed = functools.partial(packing.open_sequences, opened, spare=home, workers=workers)
        train = {n: packed(n, split="train") for n in sorted({*lengths, data.seq_len})}
        sources.append(PackedSource(name, share, opened, train, packed(data.seq_len, split="eval")))
    if not data.eval:
        return PackedCorpus(sources, None)
    tokenizer = sources[0].store.tokenizer()
    return PackedCorpus(sources, open_held_out(data, data.eval, tokenizer, eval_home, is_ready))


def open_held_out(
    data: CorpusSettings,
    name: str,
    tokenizer: Tokenizer,
    home: storage.Path,
    is_ready: bool = False,
) -> PackedSequences:
    """Opens all of the corpus `name` as held-out text."""
    data = dataclasses.replace(data, deduplicate="none", exclude=())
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
        preparation.check_cleaning(opened, data)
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
        for name, home in zip(names, _homes(len(data.sources), folder), strict=True)
    )
    if not data.mixture:
        return dataclasses.replace(data, source=sources[0], eval=own_eval)
    mixture = tuple((name, share) for name, (_, share) in zip(sources, data.sources, strict=True))
    return dataclasses.replace(data, mixture=mixture, eval=own_eval)


def _homes(sources: int, folder: storage.Path) -> list[storage.Path]:
    """Returns the folder of each source, and then that of `data.eval`."""
    endings = ["", *(f"-{number}" for number in range(2, sources + 1)), "-eval"]
    return [folder.with_name(folder.name + ending) for ending in endings]


def _shared_tokenizer(data: CorpusSettings, homes: list[storage.Path]) -> Tokenizer:
    """Takes the tokenizer of a source that is prepared already, or else trains one on them all."""
    for each in [*(storage.path(name) for name, _ in data.sources), *homes]:
        if store.is_store(each) and (each / store.MANIFEST).exists():
            return Store.open(each).tokenizer()
    return preparation.train_tokenizer(data, data.sources)
