"""Trains a tokenizer on a bounded sample, drawn evenly from a whole corpus."""

import dataclasses
import functools
import heapq
from collections.abc import Iterable

from pert_jax.data import tokenizing
from pert_jax.data.workers import Workers
from pert_jax.reading.documents import Corpus
from pert_jax.runtime.console import say, waiting, with_progress
from pert_jax.settings.common import TokenizerSettings
from pert_jax.tokenization import boundaries, sentencepiece_model
from pert_jax.tokenization.tokenizer import Tokenizer

_BYTES_PER_PIECE, _LARGEST_BYTES = 1000, 64 << 20
Ranked = tuple[float, str]  # A text, after its hash


@dataclasses.dataclass
class Sample:
    """Keeps the texts of highest hash that fit `budget` bytes, whatever order they come in."""

    budget: float
    floor: Ranked = (-1.0, "")  # This is the highest text that did not fit.
    heap: list[Ranked] = dataclasses.field(default_factory=list)
    size: int = 0

    def add(self, texts: Iterable[str], floor: Ranked = (-1.0, "")) -> "Sample":
        self.floor, kept = max(self.floor, floor), set(self.heap)
        for ranked in ((tokenizing.document_rank(text), text) for text in texts):
            if ranked > self.floor and ranked not in kept:
                kept.add(ranked)
                heapq.heappush(self.heap, ranked)
                self.size += len(ranked[1].encode())
            while len(self.heap) > 1 and (self.size > self.budget or self.heap[0] <= self.floor):
                lowest = heapq.heappop(self.heap)
                kept.remove(lowest)
                self.floor, self.size = max(self.floor, lowest), self.size - len(lowest[1].encode())
        return self

    @property
    def texts(self) -> list[str]:
        return [text for _, text in sorted(self.heap)]


def sample_budget(settings: TokenizerSettings) -> int:
    return min(settings.vocab_size * _BYTES_PER_PIECE, _LARGEST_BYTES)


def sample_corpus(corpus: Corpus, separator: str, budget: float) -> list[str]:
    sample, items = Sample(budget), tokenizing.work_items(corpus, Workers())
    # The workers get a copy of the corpus without its list of files, which may be long.
    job = functools.partial(_sample_item, dataclasses.replace(corpus), separator, budget)
    # Each item gets the latest floor, so that later ones send back little.
    parts = Workers().map(job, ((item, sample.floor) for item in items))
    for part in with_progress(parts, "sample", "work items"):
        sample.add(part.texts, part.floor)
    return sample.texts


def train_tokenizer(texts: Iterable[str], settings: TokenizerSettings) -> Tokenizer:
    chosen = Sample(sample_budget(settings)).add(texts).texts
    megabytes = sum(len(text.encode()) for text in chosen) / 1e6
    say(f"Training a SentencePiece model on {megabytes:.1f} MB of text.")
    with waiting("Training the tokenizer"):
        return sentencepiece_model.train(chosen, settings.vocab_size, bool(settings.lowercase))


def _sample_item(
    corpus: Corpus, separator: str, budget: float, given: tuple[tokenizing.Item, Ranked]
) -> Sample:
    item, floor = given
    documents = tokenizing.documents_of(corpus, item)
    if separator:
        documents = (boundaries.remove_separators(each, separator)[0] for each in documents)
    return Sample(budget, floor).add(documents)
