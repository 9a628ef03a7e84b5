"""Where a source keeps each split, found without reading its examples."""

import contextlib
import dataclasses
import itertools
import os

from pert_jax.errors import InputError
from pert_jax.finetuning.classify.files import PAIRS, QUERY_PAIRS, TEXTS
from pert_jax.finetuning.embed.files import is_beir, judgements_file
from pert_jax.finetuning.label_cells import NUMBER
from pert_jax.finetuning.tagging.files import TAGS, WORDS
from pert_jax.reading import formats, lines, splits, tables, tfds
from pert_jax.runtime import storage
from pert_jax.settings.finetuning import TaskOptions

# Enough of every task's columns to find a table's header
_USUAL = (
    *(*TEXTS, *itertools.chain(*PAIRS, *QUERY_PAIRS), *NUMBER.usual_columns, *WORDS, *TAGS),
    *("anchor", "positive", "answers", "问题", "答案", "wrong", "corrected", "source"),
)


@dataclasses.dataclass(frozen=True)
class Origin:
    """Two are equal if they give the same rows."""

    files: tuple[str, ...]  # With links resolved. A BEIR folder's is its file of judgements.
    rows: str = ""  # The split that a split column selects from them
    # Whether the source set this split apart. If not, it gives the same rows for every split.
    is_own: bool = dataclasses.field(default=False, compare=False)


def origin_of(name: str, options: TaskOptions, split: splits.Name) -> Origin | None:
    """None if the source is divided into splits, and lacks this one."""
    try:
        if name.startswith(tfds.PREFIX):
            return Origin((tfds.with_split(name, split),), is_own="@" not in name)
        if is_beir(name):
            return Origin((_real(judgements_file(storage.path(name), split)),), is_own=True)
        if name == lines.STDIN or not storage.path(name).exists():
            return Origin((str(name),))  # stdin can be read only once, and a glob is not divided.
        files, skipped = formats.data_files(name, options.format, split)
    except splits.NoSplit:
        return None
    real, held = tuple(map(_real, files)), _row_splits(name, options, split)
    if held:
        return Origin(real, split, is_own=True) if split in held else None
    every = formats.readable(files + skipped, options.format) if storage.path(name).is_dir() else []
    return Origin(real, is_own=formats.is_divided(every))


def _row_splits(name: str, options: TaskOptions, split: splits.Name) -> set[splits.Name]:
    # What is not a table has no split column, and the task's reader reports what is wrong with one.
    with contextlib.suppress(InputError):
        source = tables.Source(name, options.encoding, options.format, split, options.header)
        named = filter(None, (options.text_column, options.pair_column, options.label_column))
        return tables.row_splits(source, (*named, *_USUAL))
    return set()


def _real(file: storage.Path) -> str:
    return str(file) if storage.is_remote(file) else os.path.realpath(file)
