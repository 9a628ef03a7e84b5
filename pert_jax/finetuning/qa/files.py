"""Reads questions: SQuAD's layout, CMRC 2018's own, or one question a row."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pert_jax.errors import InputError
from pert_jax.finetuning.task_files import NOT_USED, Fault, TaskFile
from pert_jax.reading import tables
from pert_jax.reading.list_cells import printed_list
from pert_jax.reading.tables import Row

_QUESTIONS = ("question", "query_text", "query", "问题")
_CONTEXTS = ("context", "context_text", "passage", "paragraph")
_ANSWERS = ("answers", "answer", "answer_text", "答案")
_IDS = ("id", "query_id", "qid")
_NESTED = ("data", "paragraphs", "qas")
_UNLABELLED = Fault("questions have no answers field", NOT_USED, "Give each a list of its answers")
_EMPTY = Fault("questions are empty, or have an empty context", fix="Correct them")
_ABSENT = Fault(
    "questions have no answer that is in the context",
    "scored, but not trained on",
    "Copy each answer from its context, as plain text",
)
_REPEATED = Fault("questions repeat an id", "in predictions.json only once")
_NUMBER = Fault("questions have an answer that is a JSON number", "read as text")
_NO_START = Fault("questions have no answer_start", "placed at the first occurrence")
_WRONG_START = Fault("questions have a wrong answer_start", "placed at the nearest occurrence")


@dataclasses.dataclass(frozen=True)
class Question:
    id: str
    question: str
    context: str
    answers: tuple[str, ...] | None = None  # It is () if there is none, and None if unlabelled.
    span: tuple[int, int] | None = None  # This places the first answer that the context holds.

    def __str__(self) -> str:
        answer = f", answered {self.answers[0][:80]!r}" if self.answers else ""
        return f"{self.question[:80]!r} about {self.context[:60]!r}{answer}"


def read(file: TaskFile) -> Sequence[Question]:
    questions = file.names(file.options.text_column, _QUESTIONS)
    contexts = file.names(file.options.pair_column, _CONTEXTS)
    answers = file.names(file.options.label_column, _ANSWERS)
    if (rows := file.rows((*questions, *contexts, *answers))) is None:
        if file.is_predicting and not any(map(str.strip, file.lines)):
            return []
        raise tables.no_header(file, "question,context,answer")
    tops = (row for row in rows if list(row.fields) != ["header"])  # MRQA starts with one.
    leaves = (leaf for top in tops for leaf in _flatten(top, contexts))
    ids, is_labelled = set[str](), False

    def question_in(number: int, row: Row) -> Question:
        nonlocal is_labelled
        name = str(number) if row.get(_IDS) in (None, "") else row.text(row.require(_IDS))
        question = row.text(row.require(questions, "text_column"))
        context = row.text(row.require(contexts, "pair_column"))
        if not (question.strip() and context.strip()):
            file.count(_EMPTY, row.where)
        if name in ids:
            file.count(_REPEATED, row.where)
        if not file.is_predicting:
            ids.add(name)
        is_impossible = str(row.get(["is_impossible"])).lower() in ("true", "1")
        given = [] if is_impossible else _answers(row, answers)
        is_labelled |= is_impossible or bool(given)
        if given is None:
            file.count(_UNLABELLED, row.where)
            return Question(name, question, context)
        return Question(name, question, context, *_locate(given, context, file, row.where))

    examples = file.collect(question_in(number, row) for number, row in enumerate(leaves))
    if not is_labelled:
        if file.is_training and examples:
            raise InputError(f"{file.name} has no answers. Train on a file that does.")
        # A test set with its answers taken out is not a set of unanswerable questions.
        return file.collect(Question(e.id, e.question, e.context) for e in examples)
    for fault in file.faults:
        file.report(fault, len(examples))
    return examples


def _flatten(row: Row, contexts: tuple[str, ...]) -> Iterator[Row]:
    """Yields the questions under `row`, each with the context of its paragraph."""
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
    """Returns each answer's text and stated start."""
    value = row.get(names)
    if value is None:
        return None
    if isinstance(value, str) and value.startswith(("['", '["', "[{", "[]", "{'", '{"')):
        [value] = printed_list(f"[{value}]", row.where) or [value]
    found: list[tuple[Any, Any]] = []
    detected = row.get(["detected_answers"])  # MRQA keeps the starts here.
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


def _locate(given: list[tuple[Any, Any]], context: str, file: TaskFile, where: str) -> tuple:
    """Returns the answers' texts, and the span of the first one that the context holds."""
    texts, spans, faults = [], [], []
    for value, stated in given:
        text = tables.as_text(value, f"{where}: an answer")
        if not isinstance(value, str):
            faults.append(_NUMBER)
            if text not in context and text.removesuffix(".0") in context:
                text = text.removesuffix(".0")
        texts.append(text)
        stated = str(stated).strip().removesuffix(".0")
        start = int(stated) + len(text) - len(text.lstrip()) if stated.isdecimal() else None
        if span := _nearest(context, text.strip(), start or 0):
            spans.append(span)
            if span[0] != start:
                faults.append(_NO_START if start is None else _WRONG_START)
    if given and not spans:
        faults.append(_ABSENT)
    for fault in dict.fromkeys(faults):
        file.count(fault, where)
    return tuple(texts), spans[0] if spans else None


def _nearest(context: str, text: str, start: int) -> tuple[int, int] | None:
    if context.startswith(text, start):
        return start, start + len(text)
    any_spaces = r"\s+".join(map(re.escape, text.split()))
    for flags in (re.NOFLAG, re.IGNORECASE):
        if found := [match.span(1) for match in re.finditer(f"(?=({any_spaces}))", context, flags)]:
            return min(found, key=lambda span: abs(span[0] - start))
    return None
