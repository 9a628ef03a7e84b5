"""A folder of documents, queries and judgements, in BEIR's layout or in MS MARCO's."""

import dataclasses
from collections.abc import Iterator

from pert_jax.errors import InputError
from pert_jax.finetuning.text_files import NUMBER
from pert_jax.reading import lines, splits, tables
from pert_jax.runtime import storage
from pert_jax.runtime.console import say

Grades = dict[str, float]  # One query's judgements, by the documents' ids
_MS_MARCO_CORPUS = "collection.tsv"


def is_collection(name: str) -> bool:
    if ":" in name.replace("://", "") or not (folder := storage.path(name)).is_dir():
        return False
    return (folder / "qrels").is_dir() or (folder / _MS_MARCO_CORPUS).exists()


def titled(title: str, text: str) -> str:
    """BEIR reads a document as its title, a space and its text."""
    return f"{title} {text}" if title else text


@dataclasses.dataclass(frozen=True)
class Collection:
    """It holds no text, because a corpus may be larger than memory."""

    name: str
    encoding: str = ""

    def judgements_file(self, part: splits.Wanted) -> storage.Path:
        if self._is_beir:
            return _split_file(self._folder / "qrels", "", part)
        return _split_file(self._folder, "qrels.", part)

    def has_split(self, part: splits.Wanted) -> bool:
        try:
            return bool(self.judgements_file(part))
        except splits.NoSplit:
            return False

    def documents(self) -> Iterator[tuple[str, str]]:
        """Yields each id and text."""
        return self._items(self._folder / ("corpus.jsonl" if self._is_beir else _MS_MARCO_CORPUS))

    def queries(self, part: splits.Wanted) -> dict[str, tuple[str, Grades]]:
        """Returns the text and the judgements of each judged query, by its id."""
        file = self.judgements_file(part)
        judged, places = self._judgements(file)
        own = self._folder / "queries.jsonl"
        own = own if self._is_beir else _split_file(self._folder, "queries.", part)
        found = {key: (text, judged[key]) for key, text in self._items(own) if key in judged}
        for key in sorted(judged.keys() - found.keys()):
            raise InputError(
                f"{places[key]}: {self.name} has no query {key!r}. Add it, or remove the line."
            )
        wanted = {key for grades in judged.values() for key in grades}
        missing, count = set(wanted), 0
        for key, _ in self.documents():
            missing.discard(key)
            count += 1
        if len(missing) > len(wanted) / 2:
            raise InputError(
                f"{len(missing):,} of the {len(wanted):,} documents that {file} judges are not in "
                f"the corpus, such as {min(missing)!r}. Use the corpus that goes with it."
            )
        say(f"{file} judges {len(judged):,} queries; {count:,} documents are read.")
        if missing:
            say(
                f"{len(missing):,} judged documents are missing from the corpus, such as "
                f"{min(missing)!r}. As in BEIR, they count as never found."
            )
        return {key: found[key] for key in (judged if part == "train" else found)}

    @property
    def _folder(self) -> storage.Path:
        return storage.path(self.name)

    @property
    def _is_beir(self) -> bool:
        return (self._folder / "qrels").is_dir()

    def _judgements(self, file: storage.Path) -> tuple[dict[str, Grades], dict[str, str]]:
        """Also returns the first line of each query."""
        judged, places = dict[str, Grades](), dict[str, str]()
        for row in self._judgement_rows(file):
            query, key = (row.text(row.require([x])).strip() for x in ("query-id", "corpus-id"))
            grade = NUMBER.parse(row, row.require(["score"]))
            if grade is None or grade != int(grade):
                raise InputError(f"{row.where}: trec_eval takes only whole grades. Write one.")
            if judged.setdefault(query, {}).setdefault(key, grade) != grade:
                raise InputError(f"{row.where}: this pair has another grade above. Remove one.")
            places.setdefault(query, row.where)
        if not judged:
            raise InputError(
                f"{file} has no judgements under a header of query-id, corpus-id, score."
            )
        return judged, places

    def _judgement_rows(self, file: storage.Path) -> Iterator[tables.Row]:
        if self._is_beir:
            source = tables.Source(str(file), self.encoding)
            yield from tables.stream_rows(source, ("query-id", "corpus-id", "score")) or ()
            return
        names = "query-id", "round", "corpus-id", "score"
        for where, line in self._lines(file):
            if len(cells := line.split()) != len(names):
                raise InputError(f"{where}: write a query's id, 0, a document's id and a grade.")
            yield tables.Row(where, dict(zip(names, cells, strict=True)))

    def _items(self, file: storage.Path) -> Iterator[tuple[str, str]]:
        seen = dict[str, int]()
        for where, key, text in self._located_items(file):
            if key not in seen:
                seen[key] = hash(text)
                yield key, text
            elif seen[key] != hash(text):
                raise InputError(f"{where}: the id {key!r} has another text above. Rename one.")

    def _located_items(self, file: storage.Path) -> Iterator[tuple[str, str, str]]:
        if self._is_beir:
            for row in tables.stream_rows(tables.Source(str(file), self.encoding), ()) or ():
                key, text = (row.text(row.require(x)) for x in (["_id", "id"], ["text"]))
                yield row.where, key.strip(), titled(str(row.get(["title"]) or ""), text)
            return
        for where, line in self._lines(file):
            key, tab, text = line.partition("\t")
            if not tab:
                raise InputError(f"{where}: write an id, a tab and a text.")
            yield where, key.strip(), text

    def _lines(self, file: storage.Path) -> Iterator[tuple[str, str]]:
        for number, line in lines.read_lines(str(file), self.encoding):
            if line.strip():
                yield f"{file}, line {number}", line.removesuffix("\n")


def _split_file(folder: storage.Path, prefix: str, part: splits.Wanted) -> storage.Path:
    held = {x.name: x for x in storage.visible_entries(folder) if x.name.startswith(prefix)}
    # MS MARCO's usual dev set is called dev.small.
    names = (f"{prefix}{x}{y}.tsv" for x in splits.spellings(part) for y in (".small", ""))
    if found := [held[name] for name in names if name in held]:
        return found[0]
    advice = f"Add {prefix}train.tsv, {prefix}dev.tsv or {prefix}test.tsv for the wanted split."
    raise splits.missing(folder, part, ", ".join(sorted(held)) or "nothing", advice)
