"""A corpus is read whole and alone, or not at all."""

import gzip
import shutil
from pathlib import Path

import datasets
import pytest

from pert_jax.errors import InputError
from pert_jax.reading.documents import Corpus

INPUTS = Path(__file__).parents[1] / "inputs"


@pytest.mark.parametrize("name", ["bad_offset.arrow", "bad_checksum.parquet", "cut_short.arrow"])
def test_a_damaged_table_is_refused(name):
    with pytest.raises(InputError, match=f"{name} is not a whole"):
        list(Corpus(str(INPUTS / "corpus" / name)))


def test_an_empty_archive_among_good_ones_is_named(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"Some text."))
    (tmp_path / "b.txt.gz").touch()
    with pytest.raises(InputError, match=r"b\.txt\.gz.*0 bytes"):
        list(Corpus(str(tmp_path)))


def test_only_the_training_split_of_a_data_set_is_read(tmp_path):
    shutil.copytree(INPUTS / "folders/hub_jsonl_splits", tmp_path / "set")
    (tmp_path / "set/CHANGELOG.md").write_text("Nothing to train on.")
    corpus = Corpus(str(tmp_path / "set"))
    assert len(list(corpus)) == 3
    assert "skipped CHANGELOG.md, test.jsonl, validation.jsonl" in corpus.understood("")


def test_the_caches_beside_a_saved_data_set_are_not_read(tmp_path):
    datasets.Dataset.from_dict({"text": ["One.", "Two."]}).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "Changed."}).shuffle(seed=0)
    assert list(tmp_path.glob("cache-*.arrow"))
    assert list(Corpus(str(tmp_path))) == ["One.", "Two."]
