"""The warm-up, stable, decay schedule: runs that are lengthened, and runs that branch."""

import itertools
import random
import shutil

import numpy as np
import pytest
from toy_runs import corpus_text, flags, metrics, run, snapshot, steps_in, weights

from pert_jax.errors import InputError
from pert_jax.formats.run_folder import RunFolder
from pert_jax.settings.common import TrainSettings
from pert_jax.training import checkpoint_files
from pert_jax.training.schedule import Schedule

WSD = {"train__schedule": "wsd", "train__warmup_steps": 4, "train__decay": 0.4}
WSD |= {"train__keep_checkpoints": 2}


@pytest.fixture(scope="module")
def planned(toy, tmp_path_factory):
    """Runs of 20 and of 40 steps, which begin to decay after 12 and after 24."""
    folder = tmp_path_factory.mktemp("wsd")
    for steps in (20, 40):
        run(*toy.train(folder / str(steps), **WSD, train__steps=steps))
    return folder


def assert_same(folder, reference):
    assert metrics(folder) == metrics(reference)
    assert np.array_equal(weights(folder), weights(reference))


def rates(schedule, first=0):
    return np.array(schedule.rate_after(np.arange(first, schedule.last_step)))


def test_the_rate_warms_up_holds_and_decays():
    settings = TrainSettings(learning_rate=6, schedule="wsd", warmup_steps=3, decay=0.3)
    assert rates(Schedule.of(settings, 10)) == pytest.approx([2, 4, 6, 6, 6, 6, 6, 6, 4, 2])


def test_after_any_changes_the_rate_rises_no_faster_than_in_a_warm_up():
    rng = random.Random(0)
    for _ in range(100):
        step, schedule, last = 0, None, 0.0
        for _ in range(3):
            settings = TrainSettings(
                learning_rate=rng.choice([1, 3]),
                schedule=rng.choice(["linear", "wsd"]),
                warmup=rng.choice([0.05, 0.3]),
                decay=rng.choice([0.1, 0.5]),
            )
            new = Schedule.of(settings, step + rng.choice([20, 100]))
            schedule = new.following(schedule, step) if schedule else new
            taken = rates(schedule, step)[: rng.choice([3, 15, 100])]
            assert np.diff([last, *taken]).max() <= schedule.peak / schedule.warmup_steps + 1e-6
            assert taken.min() > 0
            step, last = step + len(taken), taken[-1]


def test_a_finished_linear_run_warms_up_again_and_resumes_exactly(toy, tmp_path):
    keys = {"train__warmup": 0.5, "train__log_every": 1, "train__keep_checkpoints": 9}
    folder, longer = tmp_path / "run", keys | {"train__steps": 40}
    run(*toy.train(folder, **keys))
    run(*toy.train(folder, **longer))
    found = [row["learning_rate"] for row in metrics(folder) if row["step"] >= 20]
    assert found[:4] == pytest.approx([2e-4, 4e-4, 6e-4, 8e-4]) and found[-1] < 1e-4
    again = shutil.copytree(folder, tmp_path / "again")
    for step in steps_in(again)[steps_in(again).index(21) + 1 :]:
        shutil.rmtree(again / f"checkpoints/{step}")
    run(*toy.train(again, **longer))
    assert_same(again, folder)

    # A branch from before the change must not inherit the rate of zero that came after it.
    run(
        "train", "--config=tiny", f"--workdir={tmp_path / 'b'}", f"--config.branch_from={folder}@14"
    )
    found = [row["learning_rate"] for row in metrics(tmp_path / "b")]
    assert found[13:16] == pytest.approx([1.4e-3, 1.6e-3, 5e-3 / 3])


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_lengthened_run_equals_one_that_was_planned_so(toy, planned, tmp_path, is_finished):
    folder = shutil.copytree(planned / "20", tmp_path / "run")
    assert steps_in(folder) == [12, 14, 20]
    if not is_finished:
        shutil.rmtree(folder / "checkpoints/20")
    run(*toy.train(folder, **WSD, train__steps=40))
    assert_same(folder, planned / "40")
    assert steps_in(folder) == [12, 24, 35, 40]

    last = 20 if is_finished else 14
    assert steps_in(folder / "ending-20")[-1] == last
    assert metrics(folder / "ending-20") == [
        x for x in metrics(planned / "20") if x["step"] <= last
    ]
    for name in (folder / "ending-20", f"{folder}@{last}"):
        assert np.array_equal(weights(name), weights(planned / "20", last))


@pytest.mark.parametrize("stage", ["write", "remove"])
def test_a_lengthening_that_is_cut_short_loses_nothing(toy, planned, tmp_path, monkeypatch, stage):
    folder, calls = shutil.copytree(planned / "20", tmp_path / "run"), itertools.count()
    original = getattr(checkpoint_files, stage)

    def fail_second(*arguments):
        if next(calls):
            raise KeyboardInterrupt
        original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint_files, stage, fail_second)
        run(*toy.train(folder, **WSD, train__steps=40))
    run(*toy.train(folder, **WSD, train__steps=40))
    assert_same(folder, planned / "40")
    assert_same(folder / "ending-20", planned / "20")


def test_a_lengthening_in_a_bucket(toy, planned, bucket):
    for name, content in snapshot(planned / "20").items():
        if content is not False:
            bucket.put(f"run/{name}", content)
    for step in steps_in(planned / "20"):
        bucket.put(f"run/checkpoints/{step}/commit_success.txt", b"")
    run(*toy.train("gs://bucket/run", **WSD, train__steps=40))
    assert_same("gs://bucket/run", planned / "40")
    assert_same("gs://bucket/run/ending-20", planned / "20")


def test_a_branch_takes_its_parents_settings_and_has_its_losses(toy, planned, tmp_path):
    parent = shutil.copytree(planned / "20", tmp_path / "parent")
    before = snapshot(parent)
    command = "train", "--config=tiny", f"--workdir={tmp_path / 'branch'}"
    run(*command, f"--config.branch_from={parent}@12")
    assert_same(tmp_path / "branch", parent)
    assert snapshot(parent) == before

    shutil.rmtree(parent)
    shutil.rmtree(tmp_path / "branch/checkpoints/20")
    run(*command)
    assert_same(tmp_path / "branch", planned / "20")


def test_a_branch_anneals_on_other_text_with_another_batch(toy, planned, tmp_path):
    (tmp_path / "other.txt").write_text(corpus_text(seed=1), encoding="utf-8")
    keys = {"data__source": tmp_path / "other.txt", "train__batch_size": 4, "train__steps": 16}
    keys["branch_from"] = f"{planned / '20'}@12"
    run("train", "--config=tiny", f"--workdir={tmp_path / 'branch'}", *flags(**keys))
    rows = metrics(tmp_path / "branch")
    assert rows[:6] == metrics(planned / "20")[:6]
    # The decay begins at the branch, although 40% of 16 steps would begin before it.
    assert [row["learning_rate"] for row in rows[6:]] == pytest.approx([1.5e-3, 5e-4])
    first, second = RunFolder(tmp_path / "branch").phases
    assert (first.tokens, second.tokens) == (12 * 8 * 32, 4 * 4 * 32)
    assert first.mixture != second.mixture
    run("export", tmp_path / "branch", tmp_path / "out")
    assert str(planned) not in str(snapshot(tmp_path / "out"))

    command = "train", "--config=tiny", f"--workdir={tmp_path / 'branch'}"
    with pytest.raises(InputError, match="another branch_from"):
        run(*command, *flags(**keys | {"branch_from": f"{planned / '40'}@12"}))
    run(*command, *flags(**keys | {"train__steps": 18}))  # Its plan decays from before step 12.
    assert metrics(tmp_path / "branch/ending-16") == rows
    assert metrics(tmp_path / "branch")[6]["learning_rate"] == pytest.approx(2e-3 * 5 / 6)


def test_a_branch_is_refused_if_it_would_train_on_unexpected_text(toy, tmp_path):
    for seed, name in enumerate(("own", "late", "new")):
        (tmp_path / name).write_text(corpus_text(seed=seed), encoding="utf-8")
    phases = [{"steps": 7}, {"data.source": str(tmp_path / "late")}]
    run(*toy.train(tmp_path / "parent", data__source=tmp_path / "own", phases=phases))
    command = "train", "--config=tiny", f"--config.branch_from={tmp_path / 'parent'}@7"
    with pytest.raises(InputError, match="would never read .*new"):
        run(*command, f"--workdir={tmp_path / 'a'}", *flags(data__source=tmp_path / "new"))
    (tmp_path / "own").write_text(corpus_text(50), encoding="utf-8")
    with pytest.raises(InputError, match="no longer the one that it was trained on"):
        run(*command, f"--workdir={tmp_path / 'b'}")


@pytest.mark.parametrize(
    ("step", "change", "message"),
    [
        ("", {}, "kept steps, as in .*@12. They are: 12, 14, 20"),
        ("@13", {}, "They are: 12, 14, 20"),
        ("/absent@12", {}, "no pretraining run"),
        ("@20", {}, "raise train.steps"),
        ("@12", {"model__hidden": 64}, r"another model.hidden \(32, now 64\).*init_from"),
        ("@12", {"train__optimizer": "muon"}, "another train.optimizer"),
    ],
)
def test_a_branch_that_cannot_work_is_refused(planned, tmp_path, step, change, message):
    keys = flags(branch_from=f"{planned / '20'}{step}", **change)
    with pytest.raises(InputError, match=message):
        run("train", "--config=tiny", f"--workdir={tmp_path}", *keys)
    assert not steps_in(tmp_path)


def test_init_from_names_a_step(toy, planned, tmp_path):
    keys = {"init_from": f"{planned / '20'}@12", "train__steps": 1, "train__learning_rate": 0}
    run(*toy.train(tmp_path, **keys))
    assert np.array_equal(weights(tmp_path), weights(planned / "20", 12))
