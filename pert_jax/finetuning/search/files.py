"""Reads queries with their documents, scored pairs, and texts to embed."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pert_jax.errors import InputError
from pert_jax.finetuning import task_files
from pert_jax.finetuning.search.collection import Collection, Grades, is_collection, titled
from pert_jax.finetuning.task_files import (
    EMPTY_TEXT,
    NOT_USED,
    Fault,
    Split,
    TaskFile,
    id_of,
    wanted_split,
)
from pert_jax.finetuning.text_files import NUMBER, PAIRS, QUERY_PAIRS, TEXTS
from pert_jax.reading import tables
from pert_jax.reading.list_cells import printed_list
from pert_jax.runtime.spool import Spool
from pert_jax.settings.finetuning import TaskOptions

_POSITIVES = ("positive", "pos", "positives", "positive_passages", "positive_ctxs")
_PAIRS = (*itertools.product(("anchor", "query", "question"), _POSITIVES), *QUERY_PAIRS, *PAIRS)
_NEGATIVE = re.compile(r"(?i)(hard_)?neg(ative)?s?(_?\d+|_(?P<of>\w+))?")
_DOCUMENT_WORDS = re.compile(r"(?i)(passage|ctx|text|document|doc|answer|sentence)s?(_?\d+)?")
_SCORES = ("score", "similarity", "label", "relatedness_score")
_ENTAILMENT_COLUMNS = (("premise", "hypothesis"), ("question", "sentence"))
_NO_POSITIVE = Fault("rows have no right document", NOT_USED, "Remove them")
_ID_AND_TEXT = re.compile(r"([\w.:-]*\d[\w.:-]*)\t([^\t]*)")


@dataclasses.dataclass(frozen=True)
class Texts:
    """A text to embed; a pair with a `score`; or a query, a right document, and any wrong ones."""

    texts: tuple[str, ...]
    score: float | None = None
    id: str | None = None
    role: str = ""  # "query" or "document", for a single text of a collection
    relevant: Grades = dataclasses.field(default_factory=dict)  # A query's judgements
    collection: Collection | None = None  # What its query searches, if not its own file
    candidates: tuple[str, ...] = ()  # For a reranker to order: the ids of `texts[1:]`

    def __str__(self) -> str:
        texts = " and ".join(repr(text[:80]) for text in self.texts[:3])
        return texts if self.score is None else f"{texts}, scored {self.score:g}"


def read(name: str, options: TaskOptions, split: Split) -> Sequence[Texts]:
    """From a collection, it reads the right pairs to train on, or else the judged queries."""
    if not is_collection(name):
        return task_files.read_file(_texts if split == "predict" else rows, name, options, split)
    if split == "predict":
        raise InputError(f"{name} is a whole collection. Name its corpus or its queries.")
    collection = Collection(str(name), options.encoding)
    queries = collection.queries(wanted_split(name, split))
    if split != "train":
        return [Texts((x,), None, key, "query", y, collection) for key, (x, y) in queries.items()]
    text_of = texts_by_id(collection.documents(), (grades for _, grades in queries.values()))
    return [
        Texts((query, text_of[document]), None, key, "", grades, collection)
        for key, (query, grades) in queries.items()
        for document, grade in grades.items()
        if grade > 0 and document in text_of
    ]


def documents_of(examples: Sequence[Texts]) -> Iterator[tuple[str, str]]:
    """Yields the id and the text of all that these queries search.

    Rows of a file search the documents of them all, each named after the first row that has it.
    """
    if examples[0].collection:
        yield from examples[0].collection.documents()
        return
    names = dict[str, str]()
    for number, example in enumerate(examples, 1):
        for place, text in enumerate(example.texts[1:]):
            names.setdefault(text, f"{number} negative {place}" if place else str(number))
    yield from ((name, text) for text, name in names.items())


def texts_by_id(
    documents: Iterable[tuple[str, str]], id_lists: Iterable[Iterable[str]]
) -> dict[str, str]:
    """Keeps only the documents that are listed, because a corpus may be larger than memory."""
    wanted = set(itertools.chain.from_iterable(id_lists))
    return {key: text for key, text in documents if key in wanted}


def with_documents(queries: Sequence[Texts], examples: Sequence[Texts]) -> Sequence[Texts]:
    """Returns the queries, and then each document that `examples` search, as texts to embed."""
    documents = (Texts((text,), None, key, "document") for key, text in documents_of(examples))
    return Spool(itertools.chain(queries, documents))


def as_queries(examples: Sequence[Texts]) -> list[Texts]:
    """Returns each query once and alone, with the judgements of all the rows that have it."""
    if examples[0].collection:
        by_id = {each.id: each for each in examples}.values()
        return [dataclasses.replace(x, texts=x.texts[:1], role="query") for x in by_id]
    names, judged = {text: name for name, text in documents_of(examples)}, dict[str, Grades]()
    for example in examples:
        judged.setdefault(example.texts[0], {})[names[example.texts[1]]] = 1
    return [Texts((text,), role="query", relevant=grades) for text, grades in judged.items()]


def _texts(file: TaskFile) -> Sequence[Texts]:
    names = file.names(file.options.text_column, (*TEXTS, "query", "document", "passage"))
    if (found := tables.stream_rows(file, names)) is not None:
        return file.collect(Texts((_document(row, names),), id=id_of(row)) for row in found)
    if not (file.head and all(map(_ID_AND_TEXT.fullmatch, filter(str.strip, file.head)))):
        return file.collect(Texts((line,)) for line in file.plain_lines("text"))
    cells = (line.partition("\t") for line in file.lines)
    return file.collect(Texts((y,), id=x) if tab else Texts((x,)) for x, tab, y in cells)


def _document(row: tables.Row, names: Sequence[str]) -> str:
    """A title belongs to the text only in BEIR's own files, where an id stands beside the two."""
    text = row.text(row.require(names, "text_column"))
    is_beirs = "_id" in row.fields or row.fields.keys() - {"metadata"} == {"id", "title", "text"}
    return titled(str(row.get(["title"]) or ""), text) if is_beirs else text


def rows(file: TaskFile) -> Sequence[Texts]:
    """A query with several right documents becomes several rows, which share its wrong ones out."""
    if (found := file.rows((*itertools.chain(*_PAIRS), "negative", *_SCORES))) is None:
        if file.is_predicting and not any(map(str.strip, file.head)):
            return []
        raise tables.no_header(file, "query,document")
    examples, options, count = list[Texts](), file.options, 0
    for row in found:
        first, second, score_key, negative_keys = _columns(row, options)
        score = (
            NUMBER.parse(row, score_key) if score_key and row.value(score_key) is not None else None
        )
        if examples and (score is None) != (examples[0].score is None):
            raise InputError(
                f"{row.where}: of this row and the first, only one has a score. Give one in every "
                "row, or in none."
            )
        query, positives, count = row.text(first), _cell(file, row, second), count + 1
        negatives = [x for key in negative_keys for x in _cell(file, row, key) if x.strip()]
        if not positives:
            file.count(_NO_POSITIVE, row.where)
        elif not all(map(str.strip, (query, *positives))):
            file.count(EMPTY_TEXT, row.where)
        for number, positive in enumerate(positives):
            texts = query, positive, *negatives[number :: len(positives)]
            examples.append(Texts(texts, score, id_of(row)))
    file.report(EMPTY_TEXT, count)
    file.report(_NO_POSITIVE, count)
    if examples and score_key and not options.label_column and not file.is_predicting:
        _refuse_classes(file, (first, second), score_key, examples)
    return examples


def _columns(row: tables.Row, options: TaskOptions) -> tuple[str, str, str | None, list[str]]:
    """Returns the keys of the query, the right document, the score and the wrong documents."""
    if row.fields.get("id") in ("queries", "corpus", "relevant_docs") and not row.find(["query"]):
        raise InputError(
            f"{row.where}: queries and documents are listed apart. Write a line for each pair, as "
            '{"query": "...", "document": "..."}, or a BEIR folder with corpus.jsonl, '
            "queries.jsonl and qrels/."
        )
    negatives = _negative_keys(tuple(row.fields))
    # A column such as neg_title says that the right document is in title.
    mirrored = [("query", x["of"]) for x in map(_NEGATIVE.fullmatch, negatives) if x and x["of"]]
    usual = next(
        (x for x in (*_PAIRS, *mirrored) if all(row.find([y]) for y in x)), ("query", "document")
    )
    first = row.require(
        [options.text_column or row.find([usual[0], "anchor"]) or usual[0]],
        "text_column",
        ", and pair_column",
    )
    second = row.require([options.pair_column or usual[1]], "pair_column")
    if named := list(filter(None, map(str.strip, options.negative_column.split(",")))):
        return first, second, None, [row.require([name], "negative_column") for name in named]
    column = options.label_column
    score = row.require([column], "label_column") if column else row.find(_SCORES)
    negatives = [] if column else [key for key in negatives if key not in (first, second)]
    if score and negatives:
        raise InputError(
            f"{row.where}: it has both a score and a negative. Set data.negative_column="
            f"{','.join(negatives)} to train on the negatives, or data.label_column={score}."
        )
    return first, second, score, negatives


@functools.lru_cache(16)
def _negative_keys(keys: tuple[str, ...]) -> list[str]:
    """neg_title is a negative beside a title, and neg_rank is none."""

    def is_document(name: str | None) -> bool:
        is_mirrored = name in keys and not re.search("(?i)(id|score|rank|source)s?$", name or "")
        return not name or is_mirrored or bool(_DOCUMENT_WORDS.fullmatch(name))

    return [key for key in keys if (found := _NEGATIVE.fullmatch(key)) and is_document(found["of"])]


def _cell(file: TaskFile, row: tables.Row, key: str) -> list[str]:
    """Returns one text or a list of them. DPR and Tevatron store each with its title."""
    value: Any = row.value(key)
    is_printed = isinstance(value, str) and not file.has_records
    if is_printed and re.fullmatch(r"""(?s)\[(["'].*["'])?\]""", value.strip()):
        value = printed_list(value, row.where)
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [
        titled(x.get("title", ""), x["text"])
        if isinstance(x, dict) and isinstance(x.get("text"), str)
        else tables.as_text(x, f"{row.where}: {key!r}")
        for x in items
    ]


def _refuse_classes(
    file: TaskFile, pair: tuple[str, str], key: str, examples: Sequence[Texts]
) -> None:
    """In entailment data the highest number is a contradiction, which would become the closest."""
    values = {each.score for each in examples} - {-1}
    is_entailment = tuple(map(str.lower, pair)) in _ENTAILMENT_COLUMNS or values == {0, 1, 2}
    if key.lower() == "label" and values <= {0, 1, 2} and is_entailment:
        raise InputError(
            f"{file.name}: {key!r} looks like classes of entailment, and not like similarities. "
            "Keep only the entailed pairs and remove that column, or use --config=classify. If a "
            f"higher number does mean closer, add --config.data.label_column={key}."
        )
