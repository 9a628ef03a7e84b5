"""Reads questions: SQuAD's layout, CMRC 2018's own, or one question a row."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pert_jax.errors import InputError
from pert_jax.finetuning.columns import Split, collect, column_names
from pert_jax.finetuning.unusable import Limit, Tally
from pert_jax.reading import tables
from pert_jax.reading.list_cells import printed_list
from pert_jax.reading.tables import Row
from pert_jax.runtime.console import say
from pert_jax.settings.finetuning import TaskOptions

_QUESTIONS = ("question", "query_text", "query", "问题")
_CONTEXTS = ("context", "context_text", "passage", "paragraph")
_ANSWERS = ("answers", "answer", "answer_text", "答案")
_IDS = ("id", "query_id", "qid")
_NESTED = ("data", "paragraphs", "qas")
_UNLABELLED, _ABSENT = "have no answers field", "have no answer that is in the context"
_EMPTY = "are empty, or have an empty context"
_UNUSABLE = {  # What becomes of a few such questions, and the fix for many
    _UNLABELLED: ("neither trained on nor scored", "Give each its answers, or an empty list"),
    _ABSENT: ("scored, but not trained on", "Copy each answer from its context"),
    _EMPTY: ("read as they are", "Correct them"),
}


@dataclasses.dataclass(frozen=True)
class Question:
    id: str
    question: str
    context: str
    answers: tuple[str, ...] | None = None  # Empty if there is no answer; None if unlabelled
    span: tuple[int, int] | None = None  # Of the first answer that the context holds

    def __str__(self) -> str:
        answer = f", answered {self.answers[0][:80]!r}" if self.answers else ""
        return f"{self.question[:80]!r} about {self.context[:60]!r}{answer}"


def read(source: tables.Source, options: TaskOptions, split: Split) -> Sequence[Question]:
    questions = column_names(options.text_column, _QUESTIONS, split)
    contexts = column_names(options.pair_column, _CONTEXTS, split)
    answers = column_names(options.label_column, _ANSWERS, split)
    rows = tables.read_rows(source, (*questions, *contexts, *answers))
    if rows is None:
        if split == "predict" and not any(map(str.strip, source.lines)):
            return []
        raise tables.no_header(source, "question,context,answer")
    notes: dict[str, Tally] = collections.defaultdict(Tally)
    tops = (row for row in rows if list(row.fields) != ["header"])  # MRQA starts with one.
    leaves = (leaf for top in tops for leaf in _flatten(top, contexts))
    ids, is_labelled = set[str](), False

    def question_in(number: int, row: Row) -> Question:
        nonlocal is_labelled
        name = str(number) if row.get(_IDS) in (None, "") else row.text(row.require(_IDS))
        question = row.text(row.require(questions, "text_column"))
        context = row.text(row.require(contexts, "pair_column"))
        if not (question.strip() and context.strip()):
            notes[_EMPTY].add(row.where)
        if name in ids:
            notes["repeat an id, so the official predictions keep only the last"].add(row.where)
        if split != "predict":
            ids.add(name)
        is_impossible = str(row.get(["is_impossible"])).lower() in ("true", "1")
        given = [] if is_impossible else _answers(row, answers)
        is_labelled |= is_impossible or bool(given)
        if given is None:
            notes[_UNLABELLED].add(row.where)
            return Question(name, question, context)
        return _locate(Question(name, question, context), given, row.where, notes)

    examples = collect(itertools.starmap(question_in, enumerate(leaves)), split)
    if not is_labelled:
        if split == "train" and examples:
            raise InputError(f"{source.name} has no answers. Train on a file that does.")
        # A test set with its answers taken out is not a set of unanswerable questions.
        return collect((Question(e.id, e.question, e.context) for e in examples), split)
    if split == "train" and any(e.answers for e in examples) and not any(e.span for e in examples):
        first = next(example for example in examples if example.answers)
        raise InputError(
            f"{source.name}: no answer is in its context, so nothing can be trained on. The first "
            f"is {(first.answers or '')[0][:80]!r}. Write each as its plain text, or save the file "
            "as JSON Lines or Parquet."
        )
    limit = Limit(len(examples), options.max_unusable_rate, split)
    for note, tally in notes.items():
        if note in _UNUSABLE:
            limit.check(tally, f"questions {note}", *_UNUSABLE[note])
        else:
            say(f"{tally.count:,} of {len(examples):,} questions {note} (first: {tally.first}).")
    return examples


def _flatten(row: Row, contexts: tuple[str, ...]) -> Iterator[Row]:
    """The questions under `row`, each with the context of its paragraph."""
    key = row.find(_NESTED)
    if key is None or isinstance(row.fields[key], str):
        yield row
        return
    children = row.value(key)
    if not isinstance(children, list) or not all(isinstance(child, dict) for child in children):
        raise InputError(f"{row.where}: {key!r} is not a list of objects. Use SQuAD's layout.")
    context = row.find(contexts)
    inherited = {} if context is None else {context: row.value(context)}
    for index, child in enumerate(children):
        yield from _flatten(Row(f"{row.where}, {key}[{index}]", inherited | child), contexts)


def _answers(row: Row, names: tuple[str, ...]) -> list[tuple[Any, Any]] | None:
    """Each answer's text and stated start."""
    value = row.get(names)
    if value is None:
        return None
    if isinstance(value, str) and value.startswith(("['", '["', "[{", "[]", "{'", '{"')):
        [value] = printed_list(f"[{value}]", row.where) or [value]
    found: list[tuple[Any, Any]] = []
    detected = row.get(["detected_answers"])  # MRQA's places
    for item in detected if isinstance(detected, list) else ():
        found += [(item["text"], start) for start, _ in item.get("char_spans", ())[:1]]
    value = [x for x in value if x not in dict(found)] if found else value
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            answer = Row(f"{row.where}, an answer", item)
            texts, starts = item[answer.require(["text"])], answer.get(["answer_start", "start"])
        else:
            texts, starts = item, row.get(["answer_start"])
        texts = texts if isinstance(texts, list) else [texts]
        starts = starts if isinstance(starts, list) else [starts]
        found += zip(texts, starts + [None] * len(texts), strict=False)
    return [(text, start) for text, start in found if str(text).strip()]


def _locate(
    example: Question, given: list[tuple[Any, Any]], where: str, notes: dict[str, Tally]
) -> Question:
    texts, spans, problems = [], [], set()
    for value, stated in given:
        text = tables.as_text(value, f"{where}: an answer")
        if not isinstance(value, str):
            problems.add("have an answer that is a JSON number, read as text")
            if text not in example.context and text.removesuffix(".0") in example.context:
                text = text.removesuffix(".0")
        texts.append(text)
        stated = str(stated).strip().removesuffix(".0")
        start = int(stated) + len(text) - len(text.lstrip()) if stated.isdecimal() else None
        if span := _nearest(example.context, text.strip(), start or 0):
            spans.append(span)
            if start is None:
                problems.add("have an answer with no answer_start: its first occurrence is used")
            elif span[0] != start:
                problems.add("have a wrong answer_start: the nearest occurrence is used")
    if given and not spans:
        problems.add(_ABSENT)
    for problem in sorted(problems):
        notes[problem].add(where)
    return dataclasses.replace(example, answers=tuple(texts), span=spans[0] if spans else None)


def _nearest(context: str, text: str, start: int) -> tuple[int, int] | None:
    if context.startswith(text, start):
        return start, start + len(text)
    any_spaces = r"\s+".join(map(re.escape, text.split()))
    for flags in (re.NOFLAG, re.IGNORECASE):
        if found := [match.span(1) for match in re.finditer(f"(?=({any_spaces}))", context, flags)]:
            return min(found, key=lambda span: abs(span[0] - start))
    return None
