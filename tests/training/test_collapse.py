"""The guard against a loss that rises and stays high."""

import contextlib
import json
import shutil

import jax
import numpy as np
import pytest
from toy_runs import corpus_text, metrics, run, snapshot, steps_in, weights

from pert_jax.errors import Collapsed, Diverged
from pert_jax.training import loop
from pert_jax.training.collapse import LossWatch


def watched(losses, lengths=None):
    """The step at which the watch fires, or None."""
    watch = LossWatch()
    try:
        for step, loss in enumerate(losses, 1):
            if lengths is not None and lengths[step - 1] != lengths[max(step - 2, 0)]:
                watch.restart()
            watch.add(step, float(loss), 50, step == len(losses))
    except Collapsed as collapse:
        return collapse.step
    return None


def learning_curve(rng, steps, noise):
    """With a heavy tail of hard batches, and a shift of the data every 75 steps."""
    shifts = np.repeat(rng.normal(0, 0.04, steps // 75 + 1), 75)[:steps]
    batches = noise * rng.standard_t(3, steps).clip(min=-3)
    return (1.5 + 2.4 * np.exp(-np.arange(steps) / 200)) * (1 + shifts + batches)


@pytest.mark.parametrize("noise", [0.002, 0.03, 0.1])
def test_noise_brief_spikes_and_stages_are_no_collapse_and_chance_is(noise):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        losses, at = learning_curve(rng, 2000, noise), rng.integers(300, 1800)
        losses[100], losses[200:215] = 1e4, 9
        assert watched(losses) is None
        is_later = np.arange(2000) >= at
        assert watched(losses + 3 * is_later, np.where(is_later, 512, 64)) is None
        chance = 3.9 * (1 + noise * rng.normal(size=2000))
        assert at < watched(np.where(is_later, chance, losses)) <= at + 70


def test_a_collapse_is_seen_near_chance_in_a_new_stage_and_at_the_very_end():
    assert watched([*np.linspace(6, 5.5, 400), *[6.0] * 100]) == 450
    assert watched([2] * 100 + [3] + [6] * 100, [64] * 100 + [512] * 101) == 151
    assert watched([2] * 100 + [4] * 6) == 106


@pytest.fixture(scope="module")
def learning(toy, tmp_path_factory):
    """A command that learns in 160 steps, and a folder in which it has."""
    home = tmp_path_factory.mktemp("learning")
    (home / "text.txt").write_text(corpus_text(1000), encoding="utf-8")
    keys = {"data__source": home / "text.txt", "model__dropout": 0, "train__batch_size": 32}
    keys |= {"train__steps": 160, "train__learning_rate": 0.01, "train__eval_every": 0}
    keys |= {"train__checkpoint_every": 40, "train__log_every": 10}

    def train(folder, **changes):
        run(*toy.train(folder, **keys | changes))
        return folder

    return train, train(home / "run")


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_resume_at_a_ruinous_rate_fails_and_keeps_the_healthy_run(
    learning, tmp_path, capsys, has_checksums
):
    train, healthy = learning
    folder = shutil.copytree(healthy, tmp_path / "run")
    if not has_checksums:  # As in format 1, which has no record of the recent losses either
        (folder / "checkpoints/160/checksums.json").unlink()
        (folder / "checkpoints/160/notes/metadata").write_text('{"sums": {}}')
    before = snapshot(folder / "checkpoints/160")
    ruinous = {"train__learning_rate": 3, "train__steps": 400, "train__checkpoint_every": 20}
    with pytest.raises(Diverged, match="in 2 tries.*step 160, is kept") as raised:
        train(folder, **ruinous, train__keep_checkpoints=1, max_rollbacks=1)
    assert raised.value.exit_code == 1 and capsys.readouterr().err.count("Going back") == 1
    assert steps_in(folder)[-1] == 160 and snapshot(folder / "checkpoints/160") == before
    assert (folder / "config.json").read_text() == (healthy / "config.json").read_text()
    assert metrics(folder) == metrics(healthy) and not (folder / "rollbacks.json").exists()


class Killed(Exception):
    pass


def test_a_ruinous_batch_is_skipped_and_a_later_resume_is_exact(learning, tmp_path, monkeypatch):
    (train, healthy), start_step, seen, kill_after = learning, loop._start_step, [], []

    def ruin_at_the_batch_of_step_100(running, batch):
        seen.append((running.step + 1, batch["input_ids"].tobytes()))
        if len(seen) in kill_after:
            raise Killed
        outcome = start_step(running, batch)
        if len(seen) >= 100 and seen[-1][1] == seen[99][1]:
            params = jax.tree.map(lambda x: x * 0, running.state.params)
            running.state = running.state._replace(params=params)
        return outcome

    monkeypatch.setattr(loop, "_start_step", ruin_at_the_batch_of_step_100)
    whole = train(tmp_path / "whole")
    (record,) = json.loads((whole / "rollbacks.json").read_text())
    assert (record["to_step"], record["skipped_batches"]) == (80, record["from_step"] - 80)
    again = [step for step, _ in seen].index(81, 81)
    assert seen[again][1] not in dict(seen[: record["from_step"]]).values()
    assert [row["step"] for row in metrics(whole)] == list(range(10, 161, 10))
    assert metrics(whole)[-1]["eval/loss"] < 1.1 * metrics(healthy)[-1]["eval/loss"]
    run("report", whole, f"--out={tmp_path / 'report.html'}")
    assert "rolled back" in (tmp_path / "report.html").read_text(encoding="utf-8")

    seen.clear()
    kill_after += [130, 175, 225]  # While in doubt, just after going back, and a checkpoint later
    for _ in range(4):
        with contextlib.suppress(Killed):
            train(tmp_path / "killed")
    assert metrics(tmp_path / "killed") == metrics(whole)
    assert np.array_equal(weights(tmp_path / "killed"), weights(whole))
