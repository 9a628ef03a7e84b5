"""Reads words with their tags: CoNLL columns, or JSON lists."""

import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator

from pert_jax.errors import InputError
from pert_jax.finetuning.columns import Split, column_names
from pert_jax.finetuning.tagging.sentence import Sentence
from pert_jax.reading import splits, tables
from pert_jax.reading.list_cells import printed_list
from pert_jax.runtime.console import say
from pert_jax.settings.finetuning import TaskOptions

TAG = re.compile(r"O|([BIMESLU])(?:[-_](.+))?")
TEXTS = ("text", "sentence", "text_a")
WORDS = ("words", "tokens", "word", "token", *TEXTS)
TAGS = ("tags", "ner_tags", "labels", "ner", "tag", "label")
_SENTENCE_IDS = ("sentence_id", "sent_id", "sentence #", "sentence_idx", "sentence_no")
_LONGEST_CELL = 100_000  # Within the csv module's own limit
_ERNIE_SPACE = "\x02"
_DOCUMENT_START = "-DOCSTART-"


@dataclasses.dataclass(frozen=True)
class Words:
    sentence: Sentence
    tags: list[str] | None
    where: str


def is_conll(source: tables.Source) -> bool:
    """Tells a word and a tag a line from running text."""
    _refuse_treebank(source)
    if source.format == "conll":
        return True
    if _is_numbered([(0, line.split()) for line in source.head]):
        return True
    rows = [re.split(r"[\t ,;]+", line.rstrip("\t ,;")) for line in source.head]
    ends = [row[-1].strip('"') if len(row) > 1 else "" for row in rows if row != [""]]
    tags = [end for end in ends if TAG.fullmatch(end)]
    # Lines such as "Plan B" and "My blood type is O" end in a tag too.
    if set(tags) == {"O"} and all(len(line.split(" ")) > 4 for line in source.head if line):
        return False
    is_sure = "O" in tags or {"B", "E"} <= set(tags) or any(len(tag) > 1 for tag in tags)
    return is_sure and len(tags) > max(1, len(ends) / 2)


def read_conll(source: tables.Source, options: TaskOptions, split: Split) -> Iterator[Words]:
    """The word is in the first column and the tag in the last, unless numbers name others."""
    word_at = int(options.text_column) - 1 if options.text_column.isdecimal() else 0
    tag_at = int(options.label_column) - 1 if options.label_column.isdecimal() else -1
    rows, sentence_at = _columns(source), None
    head = list(itertools.islice(rows, len(source.head)))
    has_tags = split == "train" or any(len(cells) > 1 for _, cells in head)
    if found := _header(head, options):
        index, word_at, tag_at, sentence_at = found
        number, names = head[index]
        say(f"{source.where(number)} is read as a header.")
        source.columns = {x: n in (word_at, tag_at, sentence_at) for n, x in enumerate(names)}
        rows, head = _of_split(source, names, number), []
    elif not options.text_column.isdecimal() and _is_numbered(head):
        word_at, tag_at = 1, tag_at if options.label_column.isdecimal() else 2
    elif not options.text_column.isdecimal():
        word_at = _word_column(source, head, tag_at)
    if not source.columns:
        width = len(next((x for _, x in head if _is_token(x)), [""]))
        source.columns = {str(n + 1): n in (word_at, tag_at % width) for n in range(width)}
    source.format, sentence_id, width = "conll", None, 0
    last_needed = max(word_at, tag_at, has_tags)
    words: list[str] = []
    tags: list[str] = []
    where = ""
    for number, cells in itertools.chain(head, rows, [(0, [])]):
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
        where = where if words else source.where(number)
        if len(cells) <= last_needed or (
            has_tags and not TAG.fullmatch(_named(cells[tag_at], options))
        ):
            if cells[0].startswith("#") and not words:
                continue  # A comment above a sentence.
            raise InputError(
                f"{source.where(number)}: expected a word and a tag such as O or B-PER, not "
                f"{source.lines[number - 1][:80]!r}. Correct the line, or set "
                f"{tables.flag('label_column')} to the number of the tags' column. Tags that are "
                "numbers need data.tag_names."
            )
        if len(cells) != (width := width or len(cells)) and "\t" not in source.lines[number - 1]:
            raise InputError(
                f"{source.where(number)}: it has {len(cells)} columns, and earlier lines have "
                f"{width}. If a word holds a space, separate the columns with tabs."
            )
        words.append(cells[word_at])
        tags.append(_named(cells[tag_at], options))


def _of_split(source: tables.Source, names: list[str], header: int) -> Iterator[tables.Cells]:
    """The rows below the line of the `header`. A split column leaves gaps for those not wanted."""

    def below() -> Iterator[tables.Cells]:
        return ((number, cells) for number, cells in _columns(source) if number > header)

    column = tables.Row("", dict.fromkeys(names)).find(splits.COLUMNS)
    if not column or source.split is None or source.split == "predict":
        return below()
    at = names.index(column)
    marks = ((source.where(number), "".join(x[at : at + 1])) for number, x in below() if x[1:])
    if not (held := splits.in_column(column, marks)):
        return below()
    is_wanted, source.columns[column] = splits.row_filter(source.name, held, source.split), True
    return ((number, x if x[1:] and is_wanted(x[at]) else []) for number, x in below())


def read_record(row: tables.Row, options: TaskOptions, split: Split) -> Words:
    """A record's list of words, or its text, with a list of tags if it has one."""
    key = row.require(column_names(options.text_column, WORDS, split), "text_column")
    names = column_names(options.label_column, TAGS, split)
    value, tags = row.value(key), row.get(names)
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
    if tags is not None:
        if len(tags) != len(words):
            raise InputError(
                f"{row.where}: {len(words)} words and {len(tags)} tags. Give each word one tag."
            )
        tags = [_named(tag, options) for tag in tags]
        for tag in tags:
            if not TAG.fullmatch(tag):
                raise InputError(
                    f"{row.where}: {tag[:40]!r} is not a tag. Write names such as B-PER, or name "
                    f"each number, from 0, with {tables.flag('tag_names')}, as in O,B-PER,I-PER."
                )
    return Words(Sentence.from_words(words), tags, row.where)


def has_sentence_rows(source: tables.Source) -> bool:
    """A table with a whole sentence and all its tags in each row, as UER and ERNIE have."""
    delimiter = _delimiter(source) or "\t"
    lines = (line[-_LONGEST_CELL:] for line in source.head[1:] if delimiter in line)
    rows = (next(csv.reader([line.replace("\r", " ")], delimiter=delimiter)) for line in lines)
    return any(_holds_tags(cell) for row in rows for cell in row if row[1:])


def _holds_tags(cell: str) -> bool:
    """Several tags, or a printed list of tags or of entities."""
    tags = cell.replace(_ERNIE_SPACE, " ").split()
    is_list = re.match(r"""\[([\[({]|['"](O['"]|[BIMESLU][-_])|\d+,? +\d)""", cell)
    return bool(is_list) or (len(tags) > 1 and all(map(TAG.fullmatch, tags)))


def _header(
    head: list[tables.Cells], options: TaskOptions
) -> tuple[int, int, int, int | None] | None:
    """Its index, below any titles, and the columns of the word, the tag and the sentence's id."""
    for index, (_, cells) in enumerate(head):
        if any(map(TAG.fullmatch, cells[1:])):
            break
        row = tables.Row("", dict.fromkeys(cells))
        word = row.find(column_names(options.text_column, WORDS, "predict"))
        tag = row.find(column_names(options.label_column, TAGS, "predict"))
        is_by_number = options.text_column.isdecimal() and options.label_column.isdecimal()
        if word and tag and word != tag and not (is_by_number and any(x for _, x in head[:index])):
            sentence = row.find(_SENTENCE_IDS)
            sentence_at = cells.index(sentence) if sentence else None
            return index, cells.index(word), cells.index(tag), sentence_at
    return None


def _refuse_treebank(source: tables.Source) -> None:
    """CoNLL-U has ten columns. Some sets put tags in one, and then it is read as CoNLL."""
    rows = [line.split("\t") for line in source.head if line.strip() and line[0] != "#"]
    is_ten = all(len(row) == 10 and re.fullmatch(r"[\d.-]+", row[0]) for row in rows)
    if rows and is_ten and not any(all(TAG.fullmatch(x[n]) for x in rows) for n in range(2, 10)):
        raise InputError(
            f"{source.name} is CoNLL-U, with no column of tags. Give its sentences one a line, "
            "as `sed -n 's/^# text = //p' FILE` prints them."
        )


def _named(tag: str | int, options: TaskOptions) -> str:
    return _names_by_number(options.tag_names).get(str(tag), str(tag).strip())


@functools.cache
def _names_by_number(listed: str) -> dict[str, str]:
    return {str(n): name.strip() for n, name in enumerate(listed.split(",")) if name.strip()}


def _is_numbered(head: list[tables.Cells]) -> bool:
    """Whether the first column counts each sentence's words, as in GermEval."""
    firsts = (cells[0] for _, cells in head if cells and not cells[0].startswith("#"))
    expected = start = 0 if next(firsts, "") == "0" else 1
    longest = 0
    for _, cells in head:
        if cells and not cells[0].startswith("#"):
            if not any(map(TAG.fullmatch, cells[2:])) or cells[0] != str(expected):
                return False
            longest, expected = max(longest, expected + 1 - start), expected + 1
        elif not cells:
            expected = start
    return longest > 1


def _is_token(cells: list[str]) -> bool:
    return bool(cells) and cells[0][:1] != "#" and cells[0] != _DOCUMENT_START


def _word_column(source: tables.Source, head: list[tables.Cells], tag_at: int) -> int:
    """The first, unless it holds ids or is far less varied than another, as parts of speech are."""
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
        f"{source.where(number)}: the first column does not seem to hold the words, in "
        f"{' '.join(rows[0])[:80]!r}. Set {tables.flag('text_column')} to the number of the "
        "words' column, from 1, and label_column to that of the tags if they are not last."
    )


def _delimiter(source: tables.Source) -> str:
    """The one that the most lines have, if over half do."""
    filled = [line for line in source.head if line.strip()]
    delimiters = "\t,;" if source.format == "csv" else "\t"
    counts = {each: sum(each in line for line in filled) for each in delimiters}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] > len(filled) / 2 else ""


def _columns(source: tables.Source) -> Iterator[tables.Cells]:
    """Each line's cells; none for a line between sentences."""
    delimiter = _delimiter(source)
    rows: Iterable[tables.Cells]
    # A spreadsheet never leaves a quote bare, so one that is shows that none are to be undone.
    if not delimiter or (delimiter == "\t" and any(s.startswith('"\t') for s in source.lines)):
        rows = ((number, line.split("\t")) for number, line in enumerate(source.lines, 1))
    else:
        rows = tables.split_cells(source, delimiter)
    return ((number, _trimmed(cells)) for number, cells in rows)


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    if len(cells) != 1:
        return [cell.strip(" ") or cell for cell in cells]
    # Only ASCII spaces separate columns: U+3000 is a word in a file with one character per line.
    parts = list(filter(None, cells[0].split(" ")))
    is_space = len(parts) == 1 and cells[0][0] == " " and TAG.fullmatch(parts[0])
    return [" ", *parts] if is_space else parts
