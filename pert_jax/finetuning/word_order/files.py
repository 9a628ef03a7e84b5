"""Reads word order data: plain text, tagged words, or pairs of wrong and corrected sentences."""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence

from pert_jax.errors import InputError
from pert_jax.finetuning import tag_files
from pert_jax.finetuning.tagging import Sentence
from pert_jax.finetuning.task_files import NOT_USED, Fault, Split, TaskFile, wanted_split
from pert_jax.finetuning.word_order import generate, swaps
from pert_jax.finetuning.word_order.generate import Example
from pert_jax.finetuning.word_order.swaps import Shuffled
from pert_jax.reading import documents, formats, lines, tables, tfds
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.spool import Spool
from pert_jax.settings.finetuning import TaskOptions

_MOST_SENTENCES = {"train": 200_000, "eval": 10_000}
# Beside "text", "source" says where a corpus record came from.
_WRONG = ("wrong", "incorrect", *tag_files.TEXTS, "source", "src", "original")
_CORRECTED = ("corrected", "correct", "correction", "target", "tgt", "right")
_UNCORRECTED = Fault("rows have no correction", NOT_USED, "Correct each, or repeat a right one")
_LEFT_OUT = 'left out of training, and counted only towards "repaired"'
_REWORDED = Fault("pairs differ by more than their order", _LEFT_OUT, "Remove them")
_NO_SWAP = Fault("pairs differ by more than swaps of adjacent chunks", _LEFT_OUT, "Remove them")


def read(name: str, options: TaskOptions, split: Split) -> Sequence[Example]:
    corpus = documents.Corpus(name, options.encoding, options.text_column or "text", options.format)
    if name.startswith(tfds.PREFIX):
        corpus.source = tfds.with_split(name, wanted_split(name, split))
    elif corpus.has_files and storage.path(name).is_dir():
        corpus.split = wanted_split(name, split)
    from_text = functools.partial(_from_correct_text, name=name, options=options, split=split)
    if name != lines.STDIN and not (corpus.has_files and _is_task_file(corpus, options)):
        return from_text(corpus)
    file = TaskFile(name, options, split)
    if file.format == "wikiextractor":
        return from_text(corpus)
    if not file.has_records and tag_files.is_conll(file):
        sentences = tag_files.read_conll(file, needs_tags=file.is_training)
        return file.announce(file.collect(map(_from_tags, sentences)))

    wrong = file.names(options.text_column, _WRONG)
    corrected = file.names(options.pair_column or options.label_column, _CORRECTED)
    rows = tables.read_rows(file, (*wrong, *corrected))
    if rows is None and (column := _first_of_pair(file)):
        rows, wrong, corrected = tables.read_rows(file, ["1"]), (f"{column}",), (f"{column + 1}",)
    if rows is None:
        if file.is_named_as_table and file.head:
            raise tables.no_header(file, "wrong,corrected")
        if file.is_predicting:
            return _unlabelled(file.lines)
        return from_text("\n".join(file.lines).split("\n\n") if name == lines.STDIN else corpus)
    has_labels = options.pair_column or any(row.get(corrected) or _is_tagged(row) for row in rows)
    if has_labels or file.is_predicting:
        return file.announce(_from_pairs(rows, wrong, corrected, file))
    return file.announce(from_text(_correct_text(row, wrong, options) for row in rows))


def _from_correct_text(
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
    return Spool(Shuffled(Sentence.from_text(text)) for text in texts)


def _correct_text(row: tables.Row, names: Sequence[str], options: TaskOptions) -> str:
    """With no corrections, the text is taken to be correct, unless the columns say otherwise."""
    key = row.require(names, "text_column")
    if row.find(["error_flag"]) or not (options.text_column or key == row.find(tag_files.TEXTS)):
        raise InputError(
            f"{row.where}: {key!r} seems to hold wrong sentences, and no column is known to hold "
            f"the corrections. Give it to `predict`, or set {tables.flag('pair_column')} to one of "
            f"{formats.listed(map(repr, row.fields))}. Name correct text with data.text_column."
        )
    return row.text(key)


def _is_task_file(corpus: documents.Corpus, options: TaskOptions) -> bool:
    """Returns whether it is one file, or a data set with corrections. Otherwise it is a corpus."""
    path, names = storage.path(corpus.source), corpus.names
    if names == [str(path)]:
        return True
    labelled = next((x for x in names if _is_labelled(TaskFile(x, options, "predict"))), None)
    is_one_table = len(names) == 1 or all(formats.named_format(x) in formats.RECORDS for x in names)
    if labelled and not (labelled == names[0] and is_one_table and path.is_dir()):
        raise InputError(
            f"{labelled} is a table or holds tags, and a folder or glob is read as plain text. "
            "Name one such file, joining several if need be."
        )
    return bool(labelled)


def _is_labelled(file: TaskFile) -> bool:
    """It reads only the first lines, since a corpus's file may be huge."""
    if not file.has_records:
        return file.is_named_as_table or tag_files.is_conll(file) or bool(_first_of_pair(file))
    row = next(tables.stream_rows(file, ()) or iter(()), tables.Row("", {}))
    return bool(row.get(_CORRECTED)) or _is_tagged(row)


def _first_of_pair(file: TaskFile) -> int:
    """Returns the column, from 1, of a pair with no header, or 0 for text that holds tabs."""
    rows = [line.casefold().split("\t") for line in file.head if line.strip()]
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


def _from_tags(words: tag_files.Words) -> Shuffled:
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


def _from_pairs(
    rows: Sequence[tables.Row], wrong: Sequence[str], corrected: Sequence[str], file: TaskFile
) -> Sequence[Shuffled]:
    def from_row(row: tables.Row) -> Shuffled:
        if _is_tagged(row):
            return _from_tags(tag_files.read_record(row, file))
        sentence = Sentence.from_text(row.text(row.require(wrong, "text_column")))
        if file.options.pair_column and not file.is_predicting:
            row.require(corrected, "pair_column")
        if row.get(corrected) in (None, ""):
            return Shuffled(sentence)
        text, with_gaps = row.text(row.require(corrected)), file.options.errors == "natural"
        return Shuffled(
            sentence, swaps.explain(sentence, Sentence.from_text(text), with_gaps), text
        )

    examples = file.collect(map(from_row, rows))
    for example, row in zip(examples, rows, strict=True):
        if example.swaps is None:
            file.count(_UNCORRECTED if example.corrected is None else _NO_SWAP, row.where)
            if example.corrected and _letters(example.corrected) != _letters(example.sentence.text):
                file.count(_REWORDED, row.where)
    if file.faults[_UNCORRECTED] < len(rows):  # A test set may have no corrections at all.
        file.report(_UNCORRECTED, len(rows))
    # Outside training, every pair is scored. Nearly half of real errors of order are not swaps.
    file.report(_REWORDED, len(rows), max_rate=0 if file.is_training else 1)
    file.report(_NO_SWAP, len(rows), max_rate=0.5 if file.is_training else 1)
    return examples


def _letters(text: str) -> list[str]:
    return sorted(filter(str.isalnum, text.casefold()))
