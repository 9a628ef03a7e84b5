"""Reads pairs, triplets, scored pairs and BEIR folders, and texts to embed."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from pert_jax.errors import InputError
from pert_jax.finetuning import task_files
from pert_jax.finetuning.task_files import EMPTY_TEXT, Split, TaskFile, id_of, wanted_split
from pert_jax.finetuning.text_files import NUMBER, PAIRS, QUERY_PAIRS, TEXTS
from pert_jax.reading import splits, tables
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.spool import Spool
from pert_jax.settings.finetuning import TaskOptions

_PAIRS = (("anchor", "positive"), ("query", "positive"), *QUERY_PAIRS, *PAIRS)
_NEGATIVES = ("negative", "hard_negative", "hard_neg", "negative_1")
_SCORES = ("score", "similarity", "label", "relatedness_score")


@dataclasses.dataclass(frozen=True)
class Texts:
    """A text to embed; a pair with a `score`; or a query, its document, and maybe a wrong one."""

    texts: tuple[str, ...]
    score: float | None = None
    id: str | None = None
    role: str = ""  # In a BEIR folder, each query and each document is an example.
    relevant: dict[str, float] = dataclasses.field(default_factory=dict)  # A query's grades, by id

    def __str__(self) -> str:
        texts = " and ".join(repr(text[:80]) for text in self.texts)
        return texts if self.score is None else f"{texts}, scored {self.score:g}"


def is_beir(name: str) -> bool:
    return ":" not in name.replace("://", "") and (storage.path(name) / "qrels").is_dir()


def judgements_file(folder: storage.Path, part: splits.Wanted) -> storage.Path:
    held = {file.name: file for file in storage.visible_entries(folder / "qrels")}
    if found := [held[f"{x}.tsv"] for x in splits.spellings(part) if f"{x}.tsv" in held]:
        return found[0]
    advice = "Add train.tsv, dev.tsv or test.tsv for the split that is wanted."
    raise splits.missing(folder / "qrels", part, ", ".join(sorted(held)) or "nothing", advice)


def read(name: str, options: TaskOptions, split: Split) -> Sequence[Texts]:
    if not is_beir(name):
        return task_files.read_file(_texts if split == "predict" else _groups, name, options, split)
    if split == "predict":
        raise InputError(f"{name} is a BEIR folder. Name its corpus.jsonl or its queries.jsonl.")
    return _beir(storage.path(name), options, wanted_split(name, split))


def _texts(file: TaskFile) -> Sequence[Texts]:
    names = file.names(file.options.text_column, (*TEXTS, "query", "document", "passage"))
    if (rows := tables.stream_rows(file, names)) is None:
        return file.collect(Texts((line,)) for line in file.plain_lines("text"))
    return file.collect(Texts((_titled(row, names),), id=id_of(row)) for row in rows)


def _titled(row: tables.Row, names: Sequence[str]) -> str:
    """BEIR's documents are read as their title, a space and their text."""
    text, title = row.text(row.require(names, "text_column")), row.find(["title"])
    is_titled = title and "_id" in row.fields and row.value(title)
    return f"{row.text(title)} {text}" if title and is_titled else text


def _groups(file: TaskFile) -> Sequence[Texts]:
    if (rows := file.rows((*itertools.chain(*_PAIRS), *_NEGATIVES, *_SCORES))) is None:
        raise tables.no_header(file, "query,document")
    examples, options = list[Texts](), file.options
    for row in rows:
        usual = next((pair for pair in _PAIRS if all(row.find([x]) for x in pair)), _PAIRS[0])
        first = row.require([options.text_column or usual[0]], "text_column", ", and pair_column")
        second = row.require([options.pair_column or usual[1]], "pair_column")
        named_key = options.label_column and row.require([options.label_column], "label_column")
        key = named_key or row.find(_SCORES)
        score = NUMBER.parse(row, key) if key and row.value(key) is not None else None
        keys = filter(None, (first, second, None if key else row.find(_NEGATIVES)))
        examples.append(Texts(tuple(map(row.text, keys)), score, id_of(row)))
        if not all(map(str.strip, examples[-1].texts)):
            file.count(EMPTY_TEXT, row.where)
        if len({(len(x.texts), x.score is None) for x in (examples[0], examples[-1])}) > 1:
            raise InputError(
                f"{row.where}: of this row and the first, only one has a score or a negative. Give "
                "one in every row, or in none."
            )
    file.report(EMPTY_TEXT, len(examples))
    return examples


def _beir(folder: storage.Path, options: TaskOptions, part: splits.Wanted) -> Sequence[Texts]:
    """Returns the relevant pairs to train on, or else the judged queries and every document."""
    file = judgements_file(folder, part)
    judged, places = collections.defaultdict[str, dict[str, float]](dict), {}
    source = tables.Source(str(file), options.encoding)
    for row in tables.stream_rows(source, ("query-id", "corpus-id", "score")) or ():
        query, document = (row.text(row.require([x])).strip() for x in ("query-id", "corpus-id"))
        judged[query][document] = NUMBER.parse(row, row.require(["score"])) or 0.0
        places["query", query] = places["document", document] = row.where
    if not judged:
        raise InputError(f"{file} has no judgements under a header of query-id, corpus-id, score.")

    def items(name: str, role: str) -> Iterator[Texts]:
        source = tables.Source(str(folder / name), options.encoding)
        for row in tables.stream_rows(source, ()) or ():
            key = row.text(row.require(["_id", "id"]))
            if places.pop((role, key), None) or (role == "document" and part != "train"):
                relevant = judged[key] if role == "query" else {}
                yield Texts((_titled(row, ["text"]),), None, key, role, relevant)

    every = Spool(
        itertools.chain(items("queries.jsonl", "query"), items("corpus.jsonl", "document"))
    )
    for (role, key), where in places.items():
        raise InputError(f"{where}: {folder} has no {role} {key!r}. Add it, or remove the line.")
    say(f"{file} judges {len(judged):,} queries; {len(every) - len(judged):,} documents are read.")
    if part != "train":
        return every
    text_of = {(each.role, each.id): each.texts[0] for each in every}
    return [
        Texts((text_of["query", query], text_of["document", document]))
        for query, scores in judged.items()
        for document, score in scores.items()
        if score > 0
    ]
