"""Reads word order data: plain text, tagged words, or pairs of wrong and corrected sentences."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from pert_jax.errors import InputError
from pert_jax.finetuning.columns import (
    Split,
    announce,
    collect,
    column_names,
    open_source,
    part_of,
)
from pert_jax.finetuning.tagging import files
from pert_jax.finetuning.tagging.sentence import Sentence
from pert_jax.finetuning.unusable import Limit, Tally
from pert_jax.finetuning.word_order import generate, swaps
from pert_jax.finetuning.word_order.generate import Example
from pert_jax.finetuning.word_order.swaps import Shuffled
from pert_jax.reading import documents, formats, lines, tables, tfds
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.settings.finetuning import TaskOptions

_MOST_SENTENCES = {"train": 200_000, "eval": 10_000}
# Beside "text", "source" says where a corpus record came from.
_WRONG = ("wrong", "incorrect", *files.TEXTS, "source", "src", "original")
_CORRECTED = ("corrected", "correct", "correction", "target", "tgt", "right")


def read(name: str, options: TaskOptions, split: Split) -> Sequence[Example]:
    corpus = documents.Corpus(name, options.encoding, options.text_column or "text", options.format)
    if name.startswith(tfds.PREFIX):
        corpus.source = tfds.with_split(name, part_of(name, split))
    elif corpus.has_files and storage.path(name).is_dir():
        corpus.split = part_of(name, split)
    if not corpus.has_files:
        return _from_corpus(corpus, name, options, split)
    if (
        name != lines.STDIN
        and corpus.names != [str(storage.path(name))]
        and not _is_data_set(corpus, options)
    ):
        for path in corpus.names:
            if _is_labelled(open_source(path, options, "predict")):
                raise InputError(
                    f"{path} is a table or holds tags, and a folder or glob is read as plain text. "
                    "Name one such file, joining several if need be."
                )
        return _from_corpus(corpus, name, options, split)
    source = open_source(name, options, split)
    examples = _read_file(source, corpus, options, split)
    if source.columns:
        announce(source, examples)
    return examples


def _read_file(
    source: tables.Source, corpus: documents.Corpus, options: TaskOptions, split: Split
) -> Sequence[Example]:
    name = corpus.source
    if source.format == "wikiextractor":
        return _from_corpus(corpus, name, options, split)
    if not source.has_records and files.is_conll(source):
        return collect(map(_from_tags, files.read_conll(source, options, split)), split)
    wrong = column_names(options.text_column, _WRONG, split)
    corrected = column_names(options.pair_column or options.label_column, _CORRECTED, split)
    rows = tables.read_rows(source, (*wrong, *corrected))
    if rows is None and (column := _first_of_pair(source)):
        rows, wrong, corrected = tables.read_rows(source, ["1"]), (f"{column}",), (f"{column + 1}",)
    if rows is not None:
        has_labels = options.pair_column or any(r.get(corrected) or _is_tagged(r) for r in rows)
        if split != "predict" and not has_labels:
            _refuse_wrong_text(rows[:1], wrong, options)
            return _from_corpus(
                (r.text(r.require(wrong, "text_column")) for r in rows), name, options, split
            )
        examples = collect((_from_row(x, wrong, corrected, options, split) for x in rows), split)
        _report(examples, rows, options, split)
        return examples
    if source.is_named_as_table and source.head:
        raise tables.no_header(source, "wrong,corrected")
    if split == "predict":
        return _unlabelled(source.lines)
    is_stdin = name == lines.STDIN
    return _from_corpus(
        "\n".join(source.lines).split("\n\n") if is_stdin else corpus, name, options, split
    )


def _from_corpus(
    texts: Iterable[str], name: str, options: TaskOptions, split: Split
) -> Sequence[Example]:
    if isinstance(texts, documents.Corpus):
        say(texts.understood(next(iter(texts))))
    if split == "predict":
        return _unlabelled(line for text in texts for line in text.split("\n"))
    is_natural = options.errors == "natural"
    sentences = generate.sample_sentences(texts, _MOST_SENTENCES[split], name, is_natural)
    return sentences if split == "train" else generate.with_fixed_swaps(sentences)


def _unlabelled(texts: Iterable[str]) -> Sequence[Shuffled]:
    return collect((Shuffled(Sentence.from_text(text)) for text in texts), "predict")


def _refuse_wrong_text(
    rows: Sequence[tables.Row], wrong: Sequence[str], options: TaskOptions
) -> None:
    """With no corrections, the text is taken to be correct. Its column's name may say otherwise."""
    for row in rows:
        key = row.require(wrong, "text_column")
        if row.find(["error_flag"]):
            raise InputError(
                f"{row.where}: the file flags wrong sentences, and holds no corrections. Give it "
                "to `predict`, or add a field named corrected."
            )
        if not options.text_column and key != row.find(files.TEXTS):
            raise InputError(
                f"{row.where}: {key!r} seems to hold wrong sentences, and no column is known to "
                f"hold the corrections. Set {tables.flag('pair_column')} to one of "
                f"{formats.listed(map(repr, row.fields))}. If the text is correct, set "
                f"data.text_column={key}."
            )


def _is_data_set(corpus: documents.Corpus, options: TaskOptions) -> bool:
    """A folder whose split holds corrections, which is read as every task reads a folder."""
    first = open_source(corpus.names[0], options, "predict")
    is_whole = all(formats.named_format(name) in formats.RECORDS for name in corpus.names)
    is_whole |= len(corpus.names) == 1
    return is_whole and storage.path(corpus.source).is_dir() and _is_labelled(first)


def _is_labelled(source: tables.Source) -> bool:
    """From its first lines alone, since a corpus's file may be huge."""
    if not source.has_records:
        return source.is_named_as_table or files.is_conll(source) or bool(_first_of_pair(source))
    row = next(tables.stream_rows(source, ()) or iter(()), tables.Row("", {}))
    return bool(row.get(_CORRECTED)) or _is_tagged(row)


def _first_of_pair(source: tables.Source) -> int:
    """The column, from 1, of a pair with no header. It is 0 for text that happens to hold tabs."""
    rows = [line.casefold().split("\t") for line in source.head if line.strip()]
    letters = [[set(cell) - {" "} for cell in row] for row in rows]
    alike = collections.Counter(
        column
        for row in letters
        for column, (a, b) in enumerate(itertools.pairwise(row), 1)
        if len(a & b) > len(a | b) / 2 and any(map(str.isalpha, a))
    )
    return next((column for column, count in sorted(alike.items()) if count > len(rows) / 2), 0)


def _is_tagged(row: tables.Row) -> bool:
    tags = row.get(["tags"])  # In a corpus, they could be topics.
    has_tags = isinstance(tags, list) and any(tag in swaps.LABELS for tag in tags)
    return has_tags or isinstance(row.get(["words", "tokens"]), list)


def _from_tags(words: files.Words) -> Shuffled:
    if words.tags is None:
        return Shuffled(words.sentence)
    for index, (before, tag) in enumerate(itertools.pairwise([None, *words.tags, None])):
        if not swaps.may_follow(before, tag):
            raise InputError(
                f"{words.where}: {tag or 'the end'} cannot follow {before or 'the start'} at word "
                f"{index + 1} of this sentence. Tag a swap as B, any I, then one or more E, and "
                "the other words as O."
            )
    found = tuple(swaps.from_tags(words.tags))
    return Shuffled(words.sentence, found, swaps.apply(words.sentence, found))


def _from_row(
    row: tables.Row,
    wrong: Sequence[str],
    corrected: Sequence[str],
    options: TaskOptions,
    split: Split,
) -> Shuffled:
    if _is_tagged(row):
        return _from_tags(files.read_record(row, options, split))
    sentence = Sentence.from_text(row.text(row.require(wrong, "text_column")))
    if options.pair_column and split != "predict":
        row.require(corrected, "pair_column")
    if row.get(corrected) in (None, ""):
        return Shuffled(sentence)
    text = row.text(row.require(corrected))
    found = swaps.explain(sentence, Sentence.from_text(text), options.errors == "natural")
    return Shuffled(sentence, found, text)


def _report(
    examples: Sequence[Shuffled], rows: Sequence[tables.Row], options: TaskOptions, split: Split
) -> None:
    other, reworded, bare = Tally(), Tally(), Tally()
    for example, row in zip(examples, rows, strict=True):
        if example.swaps is None:
            (bare if example.corrected is None else other).add(row.where)
            if example.corrected and _letters(example.corrected) != _letters(example.sentence.text):
                reworded.add(row.where)
    if split == "train" and 0 < other.count + bare.count == len(rows):
        raise InputError(
            f"{rows[0].where}: neither this pair nor any other differs by swaps of adjacent "
            "chunks alone. Train on pairs that do, or on plain text."
        )
    limit = Limit(len(rows), options.max_unusable_rate, split)
    if bare.count < len(rows):  # A test set may have no corrections at all.
        fix = "Correct each, or repeat it if it is right"
        limit.check(bare, "rows have no correction", "neither trained on nor scored", fix)
    fate = "left out of training"
    if split != "train":  # Every pair is scored then.
        fate, limit = 'counted only towards "repaired"', dataclasses.replace(limit, share=1)
    limit.check(reworded, "pairs differ by more than their order", fate, "Remove them")
    # Nearly half of real errors of order are not swaps, so that share is no sign of a fault.
    limit = dataclasses.replace(limit, share=max(limit.share, 0.5))
    limit.check(other, "pairs differ by more than swaps of adjacent chunks", fate, "Remove them")


def _letters(text: str) -> list[str]:
    return sorted(filter(str.isalnum, text.casefold()))
