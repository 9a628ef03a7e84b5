"""Reads tensorflow-datasets as plain records."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pert_jax.errors import InputError
from pert_jax.reading import splits
from pert_jax.reading.records import Located, with_label_names
from pert_jax.runtime import storage, tensorflow
from pert_jax.runtime.console import say

PREFIX = "tfds:"


def records(source: str, wanted: splits.Wanted = "train") -> Iterator[Located]:
    """Yields the records of `tfds:NAME` or `tfds:FOLDER`, either with an optional `@SPLIT`.

    Text is `str`, and a class label is its name (None where the record has no label).
    """
    name, _, split = with_split(source, wanted).removeprefix(PREFIX).partition("@")
    tfds, builder = _library(), _builder(name)
    features = builder.info.features.items()
    items = {k: x.feature if isinstance(x, tfds.features.Sequence) else x for k, x in features}
    names = {k: x.names for k, x in items.items() if isinstance(x, tfds.features.ClassLabel)}
    if builder.info.file_format is tfds.core.FileFormat.ARRAY_RECORD:
        found = iter(builder.as_data_source(split))
    else:
        dataset = builder.as_dataset(split=split, shuffle_files=False)
        found = dataset.with_options(tensorflow.untuned_options()).as_numpy_iterator()
    for number, record in enumerate(found, 1):
        yield f"{source}, record {number}", with_label_names(_plain(record), names)


def with_split(source: str, wanted: splits.Wanted) -> str:
    """Returns the source with an `@SPLIT`, which defaults to the data set's name for `wanted`."""
    name, _, given = source.partition("@")
    held = _builder(name.removeprefix(PREFIX)).info.splits
    for split in [given] if given else splits.spellings(wanted):
        if split.partition("[")[0] in held:
            return f"{name}@{split}"
    if given:
        raise InputError(
            f"{source} has no split {given!r}. End the name with @SPLIT, using one of: "
            f"{', '.join(held)}."
        )
    raise splits.missing(source, wanted, ", ".join(held), "End the name with @SPLIT.")


def _library() -> Any:
    tensorflow.load()
    import tensorflow_datasets

    return tensorflow_datasets


def _builder(name: str) -> Any:
    tfds = _library()
    if "/" in name and (storage.path(name) / "dataset_info.json").exists():
        return tfds.builder_from_directory(str(storage.path(name)))
    try:
        builder = tfds.builder(name)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise InputError(
            f"tensorflow-datasets cannot open {name!r}: {str(error).splitlines()[0]} "
            "Check the name, or set TFDS_DATA_DIR to the folder that holds it."
        ) from None
    if not builder.is_prepared():
        say(f"tensorflow-datasets is downloading {name} to {builder.data_dir}.")
        try:
            builder.download_and_prepare(
                download_config=tfds.download.DownloadConfig(try_download_gcs=False)
            )
        except Exception as error:  # Each data set fails in its own way.
            raise InputError(
                f"tensorflow-datasets could not build {name}: {str(error).splitlines()[0]} "
                f"Build it with `tfds build {name}`, or set TFDS_DATA_DIR to a built copy."
            ) from None
    return builder


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else value
