"""Hard negatives for an embedding model: wrong documents that the starting model finds."""

import dataclasses
from collections.abc import Sequence

from pert_jax.errors import InputError
from pert_jax.finetuning.predicting import Predictor
from pert_jax.finetuning.search import files
from pert_jax.finetuning.search.embed import Embed
from pert_jax.finetuning.search.files import Texts
from pert_jax.finetuning.search.task import with_negatives
from pert_jax.formats.model import SavedModel
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.runtime.spool import Spool
from pert_jax.settings.finetuning import TaskFiles
from pert_jax.training import hosts

NEGATIVES_FILE = "negatives.json"


def with_mined_negatives(
    rows: Sequence[Texts],
    count: int,
    data: TaskFiles,
    start: SavedModel | None,
    folder: storage.Path | None,
    is_resumed: bool,
) -> Sequence[Texts]:
    """The run's `folder` keeps them, since other hardware would order near ties otherwise."""
    if rows[0].score is not None or not (start or is_resumed):
        raise InputError(
            "data.negatives needs an init_from, and pairs with no scores. Leave it out."
        )
    if all(each.texts[2:] for each in rows):
        return rows
    if folder is None:
        return with_negatives(rows, count, _mined(rows, count, data, start).__getitem__)
    file = folder / NEGATIVES_FILE
    if not is_resumed:
        hosts.on_leader(lambda: storage.write_json(file, _mined(rows, count, data, start)))
    ids = storage.read_json(file)
    return with_negatives(rows, count, lambda query: ids.get(query, ()))


def _mined(
    rows: Sequence[Texts], count: int, data: TaskFiles, start: SavedModel | None
) -> dict[str, list[str]]:
    """Returns the ids of each query's negatives, the hardest first."""
    assert start
    say(f"Finding hard negatives with {start.name}, {count} for each row.")
    start = start.as_embedder()
    options = Embed().inherited_options(data.options, start.spec.options)
    spec = dataclasses.replace(start.spec, seq_len=data.seq_len, options=vars(options))
    predictor = Predictor(dataclasses.replace(start, spec=spec))
    assert isinstance(predictor.task, Embed)
    texts = files.with_documents(files.as_queries(rows), rows)
    found = zip(*predictor.task.ranked(texts, Spool(predictor.stream(texts))), strict=True)
    return {query.texts[0]: guarded(query, ids, count) for query, ids in found}


def guarded(query: Texts, ranked: Sequence[str], count: int) -> list[str]:
    """A document that outranks every right one may be right too, and only lack its label.

    So negatives come from below the first right one. If too few lie there, they are the last.
    """
    is_right = [query.relevant.get(key, 0) > 0 for key in ranked]
    wrong = [key for key, right in zip(ranked, is_right, strict=True) if not right]
    above = is_right.index(True) if any(is_right) else len(wrong)
    return wrong[max(min(above, len(wrong) - count), 0) :][: count * max(len(query.relevant), 1)]
