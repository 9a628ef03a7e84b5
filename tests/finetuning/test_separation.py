"""Training, dev and test data stay apart, in every task and in the probe."""

import json
import random

import pytest
from toy_runs import INPUTS, run

import pert_jax
from pert_jax.errors import InputError
from pert_jax.finetuning.splits import Splits
from pert_jax.finetuning.tasks import TASKS
from pert_jax.runtime import storage
from pert_jax.settings.finetuning import TaskFiles
from pert_jax.settings.loading import load
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tools.probe import TaskProbe

# Each makes a record from the texts of row n. Those of a pair may come in either order.
RECORDS = {
    "classify": lambda a, b, n: {"text": a, "label": n % 2},
    "classify pairs": lambda a, b, n: {"sentence1": a, "sentence2": b, "label": n % 2},
    "regress pairs": lambda a, b, n: {"sentence1": a, "sentence2": b, "label": n / 7},
    "multilabel": lambda a, b, n: {"text": a, "labels": ["x", "y"][: n % 3]},
    "ner": lambda a, b, n: {"tokens": a.split(), "ner_tags": ["B-X", "O", "O"]},
    "qa": lambda a, b, n: {"question": a, "context": f"one passage {n % 20}", "answer": "one"},
    "word_order": lambda a, b, n: {
        "wrong": " ".join(a.split()[n] for n in (1, 0, 2)),
        "corrected": a,
    },
    "embed": lambda a, b, n: {"query": a, "positive": b},
    "rerank": lambda a, b, n: {"query": a, "positive": b, "negative": "x"},
    "embed pairs": lambda a, b, n: {"sentence1": a, "sentence2": b, "score": n / 7},
}


def write(file, rows, kind="classify", rng=None):
    """With `rng`, rows are spelt in other ways."""
    records = []
    for n in rows:
        texts = [f"row r{n}x here", f"pair r{n}x there"]
        if rng:
            texts = [rng.choice([x, x.upper(), x.replace(" ", "  ")]) for x in texts]
            texts = texts[:: rng.choice([1, -1])] if "pairs" in kind else texts
        records.append(RECORDS[kind](*texts, n))
    file.write_text("".join(json.dumps(each) + "\n" for each in records))
    return str(file)


def numbers(examples):
    return {int(repr(each).lower().split(" r")[1].partition("x")[0]) for each in examples}


@pytest.mark.parametrize("kind", RECORDS)
def test_rows_planted_across_the_splits_are_never_trained_on(tmp_path, kind):
    task = TASKS[kind.split()[0]]
    for seed in range(5):
        rng = random.Random(seed)
        train, dev, test = (set(rng.sample(range(120), size)) for size in (80, 25, 25))
        names = [
            write(tmp_path / f"{name}.jsonl", sorted(rows), kind, rng)
            for name, rows in (("a", train), ("b", dev), ("c", test))
        ]
        splits = Splits.read(task, TaskFiles(train=names[0], eval=names[1]), names[2])
        found = [
            numbers(map(task.identities_of, x)) for x in (splits.train, splits.eval, splits.test)
        ]
        assert found == [train - dev - test, dev - test, test]
        assert splits.notes["left_out_of_training"] == len(train & (dev | test))

        twice = write(tmp_path / "twice.jsonl", [*range(60), *range(60)], kind, rng)
        splits = Splits.read(task, TaskFiles(train=twice))
        trained, held = (numbers(map(task.identities_of, x)) for x in (splits.train, splits.eval))
        assert held and trained == set(range(60)) - held


def test_the_reverse_of_a_held_out_search_pair_is_not_trained_on(tmp_path):
    pairs = [(f"one {n}", f"other {n}")[::way] for n in range(100) for way in (1, -1)]
    file = tmp_path / "a.jsonl"
    file.write_text("".join(json.dumps({"anchor": a, "positive": b}) + "\n" for a, b in pairs))
    splits = Splits.read(TASKS["embed"], TaskFiles(train=str(file)))
    trained, held = ({frozenset(x.texts) for x in each} for each in (splits.train, splits.eval))
    assert held and len(trained | held) == 100 == len(trained) + len(held)


def test_another_test_file_leaves_the_training_rows_as_they_began(tmp_path):
    task, files = TASKS["classify"], TaskFiles(train=write(tmp_path / "a.jsonl", range(50)))
    first, second = (write(tmp_path / f"{n}.jsonl", range(n, n + 20)) for n in (45, 35))
    later = Splits.read(task, files, second, first)
    assert later.train == Splits.read(task, files, first).train
    assert numbers(map(task.identities_of, later.test)) == set(range(45, 55))


def test_test_data_never_trains_or_chooses(tmp_path):
    task, train = TASKS["classify"], write(tmp_path / "a.jsonl", range(50))
    dev = write(tmp_path / "b.jsonl", range(50, 60))
    with pytest.raises(InputError, match="Every training row is in data.test"):
        Splits.read(task, TaskFiles(train=train), train)
    (home := tmp_path / "set").mkdir()
    write(home / "train.jsonl", range(50)), write(home / "test.jsonl", range(50, 60))
    for files, test in (((train, dev), dev), ((home, home), home), ((home, home), "")):
        splits = Splits.read(task, TaskFiles(train=str(files[0]), eval=str(files[1])), str(test))
        trained, held = (numbers(map(task.identities_of, x)) for x in (splits.train, splits.eval))
        assert held and trained | held == set(range(50)) and not trained & held


def test_an_unlabelled_test_file_costs_no_training_rows(tmp_path):
    train, test = write(tmp_path / "a.jsonl", range(50)), tmp_path / "b.jsonl"
    test.write_text("".join(json.dumps({"text": f"row r{n}x here"}) + "\n" for n in range(60)))
    splits = Splits.read(TASKS["classify"], TaskFiles(train=train), str(test))
    assert len(splits.train) + len(splits.eval) == 50


def test_a_split_column_gives_each_key_its_own_rows():
    file = str(INPUTS / "regress/split_column.tsv")
    for dev in ("", file):
        splits = Splits.read(TASKS["regress"], TaskFiles(train=file, eval=dev), file)
        assert list(map(len, (splits.train, splits.eval, splits.test))) == [4, 2, 2]


def test_the_probes_corpus_has_no_dev_row(tmp_path):
    files = write(tmp_path / "a.jsonl", range(30)), write(tmp_path / "b.jsonl", range(20, 40))
    keys = {"data.source": "probe:train", "probe.data.train": files[0], "probe.data.eval": files[1]}
    data = TaskProbe(load(PretrainSettings, "tiny", keys)).corpus_settings(
        storage.path(tmp_path / "corpus")
    )
    assert numbers(storage.path(data.source).read_text().splitlines()) == set(range(20))


def test_the_results_and_the_card_say_what_the_scores_are_of(toy, tmp_path):
    train = write(tmp_path / "a.jsonl", range(40))
    keys = {"init_from": toy.run, "data.train": train, "data.eval": train, "train.steps": 2}
    assert pert_jax.run("classify", tmp_path / "same", keys)["score_kind"] == "training"
    run("export", tmp_path / "same", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert "| Training score |" in card and "Held-out" not in card

    keys["data.eval"] = write(tmp_path / "b.jsonl", range(30, 50))
    results = pert_jax.run("classify", tmp_path / "run", keys)
    assert results["left_out_of_training"] == 10 and "score_kind" not in results
    # A test file that comes after the training cannot change it, so its own rows give way.
    keys["data.test"] = write(tmp_path / "c.jsonl", [1, 2, 45, 60, 61, 62])
    later = pert_jax.run("classify", tmp_path / "run", keys)
    lines = (tmp_path / "run/test_predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["row"] for line in lines] == [4, 5, 6]
    assert later["accuracy"] == results["accuracy"]
