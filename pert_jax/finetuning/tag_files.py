"""Reads words with their tags: CoNLL columns, or JSON lists."""

import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from pert_jax.errors import InputError
from pert_jax.finetuning.tagging import Sentence
from pert_jax.finetuning.task_files import TaskFile
from pert_jax.reading import splits, tables
from pert_jax.reading.list_cells import printed_list
from pert_jax.runtime.console import say

TAG = re.compile(r"O|([BIMESLU])(?:[-_](.+))?")
TEXTS = ("text", "sentence", "text_a")
WORDS = ("words", "tokens", "word", "token", *TEXTS)
TAGS = ("tags", "ner_tags", "labels", "ner", "tag", "label")
_SENTENCE_IDS = ("sentence_id", "sent_id", "sentence #", "sentence_idx", "sentence_no")
_LONGEST_CELL = 100_000  # This is within the csv module's own limit.
_ERNIE_SPACE = "\x02"
_DOCUMENT_START = "-DOCSTART-"


@dataclasses.dataclass(frozen=True)
class Words:
    sentence: Sentence
    tags: list[str] | None
    where: str


def is_conll(file: TaskFile) -> bool:
    """Tells a word and a tag a line from running text."""
    _refuse_treebank(file)
    if file.format == "conll" or _is_numbered([line.split() for line in file.head]):
        return True
    rows = [re.split(r"[\t ,;]+", line.rstrip("\t ,;")) for line in file.head]
    ends = [row[-1].strip('"') if len(row) > 1 else "" for row in rows if row != [""]]
    tags = [end for end in ends if TAG.fullmatch(end)]
    # Lines such as "Plan B" and "My blood type is O" end in a tag too.
    if set(tags) == {"O"} and all(len(line.split(" ")) > 4 for line in file.head if line):
        return False
    is_sure = "O" in tags or {"B", "E"} <= set(tags) or any(len(tag) > 1 for tag in tags)
    return is_sure and len(tags) > max(1, len(ends) / 2)


def read_conll(file: TaskFile, needs_tags: bool) -> Iterator[Words]:
    """The word is in the first column and the tag in the last, unless the file shows otherwise."""
    rows = _cells(file)
    head = list(itertools.islice(rows, len(file.head)))
    has_tags = needs_tags or any(len(cells) > 1 for _, cells in head)
    if header := _find_header(file, head):
        number, names, (word_at, tag_at, sentence_at) = header
        say(f"{file.where(number)} is read as a header.")
        file.columns = {x: n in (word_at, tag_at, sentence_at) for n, x in enumerate(names)}
        rows = _rows_of_split(file, names, number)
    else:
        (word_at, tag_at), sentence_at = _columns_without_header(file, head), None
        rows = itertools.chain(head, rows)
    file.format, sentence_id, width = "conll", None, 0
    words, tags, where = list[str](), list[str](), ""
    for number, cells in itertools.chain(rows, [(0, [])]):
        if not cells and number and sentence_at is not None:
            continue  # The ids end the sentences, so this is just an empty row.
        is_gap = not cells or cells[0] == _DOCUMENT_START
        stated = cells[sentence_at] if sentence_at is not None and sentence_at < len(cells) else ""
        if words and (is_gap or stated not in ("", sentence_id)):
            yield Words(Sentence.from_words(words), tags if has_tags else None, where)
            words, tags = [], []
        if is_gap:
            continue
        sentence_id = stated or sentence_id
        where = where if words else file.where(number)
        is_short = len(cells) <= max(word_at, tag_at, has_tags)
        if is_short or (has_tags and not TAG.fullmatch(_tag_name(cells[tag_at], file))):
            if cells[0].startswith("#") and not words:
                continue  # This is a comment above a sentence.
            raise InputError(
                f"{file.where(number)}: expected a word and a tag such as O or B-PER, not "
                f"{file.lines[number - 1][:80]!r}. Correct the line, or set "
                f"{tables.flag('label_column')} to the number of the tags' column. Tags that are "
                "numbers need data.tag_names."
            )
        if len(cells) != (width := width or len(cells)) and "\t" not in file.lines[number - 1]:
            raise InputError(
                f"{file.where(number)}: it has {len(cells)} columns, and earlier lines have "
                f"{width}. If a word holds a space, separate the columns with tabs."
            )
        words.append(cells[word_at])
        tags.append(_tag_name(cells[tag_at], file))


def _find_header(file: TaskFile, head: list[tables.Cells]) -> tuple[int, list[str], Any] | None:
    """Returns its line number, its cells, and the columns of the word, tag and sentence id."""
    given_word, given_tag = file.options.text_column, file.options.label_column
    for number, cells in head:
        if any(map(TAG.fullmatch, cells[1:])):
            break
        row = tables.Row("", dict.fromkeys(cells))
        word, tag = row.find([given_word, *WORDS]), row.find([given_tag, *TAGS])
        if word and tag and word != tag:
            keys = word, tag, row.find(_SENTENCE_IDS)
            return number, cells, [cells.index(key) if key else None for key in keys]
        if cells and given_word.isdecimal() and given_tag.isdecimal():
            break  # Numbers fit any row, so there is no looking below a title.
    return None


def _rows_of_split(file: TaskFile, names: list[str], header: int) -> Iterator[tables.Cells]:
    """Returns the rows below the `header` line. The rows of other splits come back empty."""

    def below() -> Iterator[tables.Cells]:
        return ((number, cells) for number, cells in _cells(file) if number > header)

    column = tables.Row("", dict.fromkeys(names)).find(splits.COLUMNS)
    if not column or file.split is None or file.is_predicting:
        return below()
    at = names.index(column)
    marks = ((file.where(number), "".join(x[at : at + 1])) for number, x in below() if x[1:])
    if not (held := splits.in_column(column, marks)):
        return below()
    is_wanted, file.columns[column] = splits.row_filter(file.name, held, file.split), True
    return ((number, x if x[1:] and is_wanted(x[at]) else []) for number, x in below())


def _columns_without_header(file: TaskFile, head: list[tables.Cells]) -> tuple[int, int]:
    """Returns the columns of the word and of the tag."""
    given_word, given_tag = file.options.text_column, file.options.label_column
    tag_at = int(given_tag) - 1 if given_tag.isdecimal() else -1
    if given_word.isdecimal():
        word_at = int(given_word) - 1
    elif _is_numbered([cells for _, cells in head]):
        word_at, tag_at = 1, tag_at if given_tag.isdecimal() else 2
    else:
        word_at = _word_column(file, head, tag_at)
    width = len(next((cells for _, cells in head if _is_token(cells)), [""]))
    file.columns = {str(n + 1): n in (word_at, tag_at % width) for n in range(width)}
    return word_at, tag_at


def read_record(row: tables.Row, file: TaskFile) -> Words:
    """Reads a list of words or a text, with a list of tags if the record has one."""
    key = row.require(file.names(file.options.text_column, WORDS), "text_column")
    value, tags = row.value(key), row.get(file.names(file.options.label_column, TAGS))
    if isinstance(tags, str) and tags.startswith("["):
        tags = printed_list(tags, row.where)
    holds_words = key == row.find(("words", "tokens"))
    if isinstance(value, str) and holds_words and value.startswith(("['", '["')):
        value = printed_list(value, row.where)
    if isinstance(tags, str):
        tags = tags.replace(_ERNIE_SPACE, " ").split()
    if not (isinstance(tags, list) and all(isinstance(tag, str | int) for tag in tags)):
        tags = None
    if isinstance(value, list):
        words = [tables.as_text(word, f"{row.where}: a word") for word in value]
    elif tags:
        text = row.text(key).replace(_ERNIE_SPACE, " ")
        words = list(text) if len(tags) == len(text) else text.split()
    else:
        return Words(Sentence.from_text(row.text(key)), None, row.where)
    if tags is not None and len(tags) != len(words):
        raise InputError(
            f"{row.where}: {len(words)} words and {len(tags)} tags. Give each word one tag."
        )
    tags = tags and [_tag_name(tag, file) for tag in tags]
    for tag in itertools.filterfalse(TAG.fullmatch, tags or ()):
        raise InputError(
            f"{row.where}: {tag[:40]!r} is not a tag. Write names such as B-PER, or name each "
            f"number, from 0, with {tables.flag('tag_names')}, as in O,B-PER,I-PER."
        )
    return Words(Sentence.from_words(words), tags, row.where)


def has_sentence_rows(file: TaskFile) -> bool:
    """Returns whether each row has a whole sentence and its tags, as in UER and ERNIE."""
    delimiter = _delimiter(file) or "\t"
    lines = (line[-_LONGEST_CELL:] for line in file.head[1:] if delimiter in line)
    rows = (next(csv.reader([line.replace("\r", " ")], delimiter=delimiter)) for line in lines)
    return any(_holds_tags(cell) for row in rows for cell in row if row[1:])


def _holds_tags(cell: str) -> bool:
    """Returns whether a cell has several tags, or a printed list of tags or of entities."""
    tags = cell.replace(_ERNIE_SPACE, " ").split()
    is_list = re.match(r"""\[([\[({]|['"](O['"]|[BIMESLU][-_])|\d+,? +\d)""", cell)
    return bool(is_list) or (len(tags) > 1 and all(map(TAG.fullmatch, tags)))


def _refuse_treebank(file: TaskFile) -> None:
    """CoNLL-U has ten columns. Some sets put tags in one, and then it is read as CoNLL."""
    rows = [line.split("\t") for line in file.head if line.strip() and line[0] != "#"]
    is_ten = all(len(row) == 10 and re.fullmatch(r"[\d.-]+", row[0]) for row in rows)
    if rows and is_ten and not any(all(TAG.fullmatch(x[n]) for x in rows) for n in range(2, 10)):
        raise InputError(
            f"{file.name} is CoNLL-U, with no column of tags. Give its sentences one a line, "
            "as `sed -n 's/^# text = //p' FILE` prints them."
        )


def _tag_name(tag: str | int, file: TaskFile) -> str:
    return _names_by_number(file.options.tag_names).get(str(tag), str(tag).strip())


@functools.cache
def _names_by_number(listed: str) -> dict[str, str]:
    return {str(n): name.strip() for n, name in enumerate(listed.split(",")) if name.strip()}


def _is_numbered(head: list[list[str]]) -> bool:
    """Returns whether the first column counts each sentence's words, as in GermEval."""
    runs = itertools.groupby((x for x in head if not x or not x[0].startswith("#")), key=bool)
    sentences = [list(run) for is_sentence, run in runs if is_sentence]
    start = 0 if sentences and sentences[0][0][0] == "0" else 1
    return any(len(sentence) > 1 for sentence in sentences) and all(
        cells[0] == str(place) and any(map(TAG.fullmatch, cells[2:]))
        for sentence in sentences
        for place, cells in enumerate(sentence, start)
    )


def _is_token(cells: list[str]) -> bool:
    return bool(cells) and cells[0][:1] != "#" and cells[0] != _DOCUMENT_START


def _word_column(file: TaskFile, head: list[tables.Cells], tag_at: int) -> int:
    """Returns the first, unless it holds ids or varies as little as parts of speech do."""
    runs = itertools.groupby((x for _, x in head if not x or _is_token(x)), key=bool)
    sentences = [list(run) for is_sentence, run in runs if is_sentence]
    rows = list(itertools.chain(*sentences))
    if len(rows) < 2 or (width := min(map(len, rows))) < 3:
        return 0

    def holds_ids(at: int) -> bool:
        is_constant = all(len({row[at] for row in each}) == 1 for each in sentences)
        is_numbered = all(re.search(r"\d", row[at]) for row in rows)
        return is_numbered or (is_constant and len(rows) > len(sentences))

    others = [at for at in range(width) if at != tag_at % width and not holds_ids(at)]
    variety = {at: len({row[at] for row in rows}) for at in others}
    if len(others) < 2:
        return others[0] if others else 0
    if 0 in others and 3 * variety[0] > max(variety.values()):
        return 0
    number = next(number for number, cells in head if _is_token(cells))
    raise InputError(
        f"{file.where(number)}: the first column does not seem to hold the words, in "
        f"{' '.join(rows[0])[:80]!r}. Set {tables.flag('text_column')} to the number of the "
        "words' column, from 1, and label_column to that of the tags if they are not last."
    )


def _delimiter(file: TaskFile) -> str:
    """Returns the one that most lines have, if over half do."""
    filled = [line for line in file.head if line.strip()]
    delimiters = "\t,;" if file.format == "csv" else "\t"
    counts = {each: sum(each in line for line in filled) for each in delimiters}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] > len(filled) / 2 else ""


def _cells(file: TaskFile) -> Iterator[tables.Cells]:
    """Returns each line's cells. A line between sentences has none."""
    delimiter = _delimiter(file)
    # A spreadsheet never leaves a quote bare, so a file with a bare one has no quoted cells.
    if not delimiter or (delimiter == "\t" and any(s.startswith('"\t') for s in file.lines)):
        return ((number, _trimmed(line.split("\t"))) for number, line in enumerate(file.lines, 1))
    return ((number, _trimmed(cells)) for number, cells in tables.split_cells(file, delimiter))


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    if len(cells) != 1:
        return [cell.strip(" ") or cell for cell in cells]
    # Only ASCII spaces separate columns: U+3000 is a word in a file with one character per line.
    parts = list(filter(None, cells[0].split(" ")))
    is_space = len(parts) == 1 and cells[0][0] == " " and TAG.fullmatch(parts[0])
    return [" ", *parts] if is_space else parts
