"""A run on one host: what it writes, what it refuses, and what it survives."""

import errno
import json
import os
import shutil
import signal
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_runs import (
    FRESH,
    Process,
    before_each_step,
    corpus_text,
    flags,
    metrics,
    poison,
    run,
    steps_in,
    weights,
    write_vocabulary,
)

from pert_jax.errors import InputError, Interrupted, PertError
from pert_jax.formats.opening import open_model
from pert_jax.runtime import locks, storage
from pert_jax.training import checkpoint_files, hardware
from pert_jax.training.checkpoints import Checkpoints


def test_a_run_folder_holds_what_is_promised(toy):
    rows = [json.loads(line) for line in (toy.run / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(2, 21, 2))
    assert {"train/loss", "tokens_per_second", "eval/loss"} <= set(rows[-1])
    assert {"eval/moved_accuracy", "eval/kept_accuracy"} <= set(rows[-1])
    assert steps_in(toy.run) == [7, 14, 20]
    events = EventAccumulator(str(toy.run / "tensorboard")).Reload().Scalars("train/loss")
    assert [each.value for each in events] == pytest.approx([row["train/loss"] for row in rows])


def test_a_model_learns_word_order(toy, tmp_path):
    (tmp_path / "text.txt").write_text(corpus_text(1000), encoding="utf-8")
    changes = {"train__steps": 400, "train__learning_rate": 0.01, "train__checkpoint_every": 400}
    changes |= {"train__eval_every": 400, "data__source": tmp_path / "text.txt"}
    run(*toy.train(tmp_path / "run", **changes, model__dropout=0, train__batch_size=32))
    last = metrics(tmp_path / "run")[-1]
    assert last["eval/moved_accuracy"] > 0.35 > 5 * last["eval/chance_accuracy"]


def test_killed_during_a_save_it_ends_bit_identical(toy, tmp_path):
    folder = tmp_path / "run"

    def is_saving_step_14():
        return (folder / "checkpoints/7").exists() and any(
            folder.glob("checkpoints/.*/step/params")
        )

    killed = Process(tmp_path / "log", *toy.train(folder))
    killed.wait_until(is_saving_step_14)
    killed.process.kill()
    killed.expect(-signal.SIGKILL)
    assert steps_in(folder) == [7] and len(os.listdir(folder / "checkpoints")) == 2
    with open(folder / "metrics.jsonl", "a") as file:
        file.write('{"step": 1')  # As a kill in the middle of a line leaves it
    output = Process(tmp_path / "log", *toy.train(folder), launcher=FRESH).expect()
    assert "Resuming from step 7" in output and "restored:" in output
    assert "tensorflow" not in output.lower() and "warning" not in output.lower()
    assert float(output.partition(" epochs")[0].rpartition(" ")[2]) > 2
    assert metrics(folder) == metrics(toy.run)
    assert np.array_equal(weights(folder), weights(toy.run))
    assert sorted(os.listdir(folder / "checkpoints")) == ["14", "20", "7"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_same_command_continues(toy, tmp_path, monkeypatch, number):
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="Saved step") as raised:
        before_each_step(patch, lambda step, _: os.kill(os.getpid(), number) if step == 8 else None)
        run(*toy.train(tmp_path))
    assert raised.value.exit_code == 75 and 8 <= steps_in(tmp_path)[-1] <= 10
    run(*toy.train(tmp_path))
    assert metrics(tmp_path) == metrics(toy.run)
    assert np.array_equal(weights(tmp_path), weights(toy.run))


def test_a_stop_between_two_logged_lines_loses_no_step_s_loss(toy, tmp_path, monkeypatch):
    """No hook is due at steps 2 and 3, so step 3 is running when step 2 brings the request."""
    stopped, straight = tmp_path / "stopped", tmp_path / "straight"
    keys = {"train__log_every": 10}
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="Saved step 3"):
        before_each_step(patch, lambda step, _: step == 2 and signal.raise_signal(signal.SIGTERM))
        run(*toy.train(stopped, **keys))
    for folder in (stopped, straight):
        run(*toy.train(folder, **keys))
    assert metrics(stopped) == metrics(straight)


def test_a_signal_in_the_last_step_is_not_lost(toy, tmp_path, monkeypatch):
    def interrupt(step, _):
        if step == 20:
            os.kill(os.getpid(), signal.SIGINT)

    before_each_step(monkeypatch, interrupt)
    with pytest.raises(Interrupted, match="Saved step 20"):
        run(*toy.train(tmp_path))


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(toy, tmp_path):
    # A limit on file size fails writes as a full disk does, and needs no privileges.
    script = """
import resource, signal, sys
from pert_jax.__main__ import main
from pert_jax.training.checkpoints import Checkpoints
save = Checkpoints.save
def save_on_a_full_disk(self, step, *rest):
    if step == 14:
        self.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    save(self, step, *rest)
Checkpoints.save = save_on_a_full_disk
main()
"""
    folder = tmp_path / "run"
    arguments = toy.train(folder, train__keep_checkpoints=1)
    output = Process(tmp_path / "log", *arguments, python=("-c", script)).expect(1)
    assert "Could not write a checkpoint" in output and "Traceback" not in output
    assert os.strerror(errno.EFBIG) in output
    assert steps_in(folder) == [7]
    run(*arguments)
    assert steps_in(folder) == [20]
    assert np.array_equal(weights(folder), weights(toy.run))


def test_a_checkpoint_holds_its_notes_as_they_were_when_it_began(tmp_path):
    checkpoints, notes = Checkpoints(storage.path(tmp_path)), {"sums": {}}
    checkpoints.save(1, notes, {"params": {"weight": jnp.ones(2)}}, keep=1)
    notes["sums"]["loss"] = [1, 1]
    checkpoints.wait()
    assert checkpoints.latest({}).notes == {"sums": {}}


def test_one_non_finite_step_is_skipped(toy, tmp_path, monkeypatch, capsys):
    saved = {}

    def spoil_step_five(step, state):
        if step == 5:
            saved["bias"] = state.params["head"]["position_bias"]
            saved["kernel"] = np.array(state.params["head"]["dense"]["kernel"])
            return poison(state)
        if step == 6:
            assert np.array_equal(state.params["head"]["dense"]["kernel"], saved["kernel"])
            state.params["head"]["position_bias"] = saved["bias"]
        return None

    before_each_step(monkeypatch, spoil_step_five)
    run(*toy.train(tmp_path))
    assert "Step 5 has a non-finite loss" in capsys.readouterr().err
    assert np.isfinite(weights(tmp_path)).all() and metrics(tmp_path)[-1]["step"] == 20


def test_divergence_stops_and_keeps_the_last_good_checkpoint(toy, tmp_path, monkeypatch):
    before_each_step(monkeypatch, lambda step, state: poison(state) if step == 9 else None)
    with pytest.raises(PertError, match="diverged"):
        run(*toy.train(tmp_path, train__keep_checkpoints=1))
    assert steps_in(tmp_path) == [7]
    assert np.array_equal(weights(tmp_path), weights(toy.run, 7))


def test_a_run_folder_refuses_another_run(toy, tmp_path):
    folder = shutil.copytree(toy.run, tmp_path / "run")
    (tmp_path / "other.txt").write_text(corpus_text(seed=1), encoding="utf-8")
    for change, message in [
        ({"model__hidden": 64}, r"model.hidden \(32, now 64\)"),
        ({"train__learning_rate": 0.5}, r"now 0.5\), and it has already trained 20 steps"),
        ({"train__steps": 14}, "already trained 20 steps"),
        ({"seed": 1}, r"seed \(0, now 1\)"),
        ({"data__tokenizer": write_vocabulary(tmp_path / "v.txt", True)}, "another tokenizer"),
        ({"data__source": tmp_path / "other.txt"}, "another corpus"),
    ]:
        with pytest.raises(InputError, match=message):
            run(*toy.train(folder, **change))
    with locks.exclusive(storage.path(folder)), pytest.raises(InputError, match="Another process"):
        run(*toy.train(folder))
    assert metrics(folder) == metrics(toy.run) and steps_in(folder) == [7, 14, 20]
    assert (folder / "config.json").read_text() == (toy.run / "config.json").read_text()


def test_a_finished_run_can_be_extended(toy, tmp_path, capsys):
    folder = shutil.copytree(toy.run, tmp_path / "run")
    run(*toy.train(folder, train__steps=22))
    assert "Continuing with another train.steps (20, now 22)" in capsys.readouterr().err
    assert steps_in(folder)[-1] == 22


def test_a_tpu_that_is_not_there_stops_the_job(toy, tmp_path):
    output = Process(tmp_path / "log", *toy.train(tmp_path / "run", train__platform="tpu")).expect(
        2
    )
    first, error = output.splitlines()
    assert first.startswith("Starting tiny in") and "JAX found only the CPU" in error
    assert not (tmp_path / "run").exists()


def test_utilisation_profile_and_retention(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "peak_flops", lambda _: 1e12)
    changes = {"train__keep_checkpoints": 1, "train__keep_every": 8}
    run(*toy.train(tmp_path, **changes, train__profile_steps="(3, 4)"))
    assert steps_in(tmp_path) == [8, 16, 20]
    assert list((tmp_path / "tensorboard").rglob("*.xplane.pb"))
    row = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    flops_per_token = 6 * 2 * (12 * 32**2 + 2 * 32 * 32)
    assert 1 <= row["mfu"] / (row["tokens_per_second"] * flops_per_token / 1e12) < 1.4  # Padding
    for every in (0, 16):
        with pytest.raises(InputError, match="keeps step 8 for good"):
            run(*toy.train(tmp_path, train__steps=30, train__keep_every=every))
    run(*toy.train(tmp_path, train__keep_checkpoints=1, train__keep_every=4))
    assert steps_in(tmp_path) == [8, 16, 20]


@pytest.mark.slow
def test_a_corpus_smaller_than_a_batch_is_announced(toy, tmp_path, capsys):
    (tmp_path / "one.txt").write_text("The old cat sees my house.")
    run(*toy.train(tmp_path / "run", data__source=tmp_path / "one.txt", data__tokenizer=""))
    said = capsys.readouterr().err
    assert "too small for 4,096 pieces" in said and "smaller than one batch" in said
    assert steps_in(tmp_path / "run")[-1] == 20


def test_with_no_source_it_is_a_trial_that_leaves_nothing(toy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = flags(model__layers=2, model__hidden=24, data__tokenizer=toy.vocabulary)
    run("train", "--config=base", *small)
    said = capsys.readouterr().err
    for part in ("TRIAL RUN", "tokens/s", "2,000,000 steps of 416 x 512", "--config.data.source="):
        assert part in said
    assert not list(tmp_path.iterdir())


def test_training_goes_on_while_one_save_and_then_another_wait_for_the_disk(
    toy, tmp_path, monkeypatch
):
    write, is_free = checkpoint_files.write, threading.Event()

    def slow_write(*arguments):
        assert is_free.wait(60), "training waited for the disk"
        write(*arguments)

    monkeypatch.setattr(checkpoint_files, "write", slow_write)
    before_each_step(monkeypatch, lambda step, _: is_free.set() if step == 19 else None)
    run(*toy.train(tmp_path))
    for step in (7, 14, 20):
        assert np.array_equal(weights(tmp_path, step), weights(toy.run, step))


def test_a_checkpoint_with_optimiser_state_for_frozen_weights_resumes(toy, tmp_path):
    """Format 3 stored that state."""
    folder = toy.unfinished(tmp_path / "run")
    config = json.loads((folder / "config.json").read_text())
    config["train"] |= {"freeze_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    run(*toy.train(folder))
    before, after = (open_model(str(folder), x).params["encoder"]["layers"] for x in (14, 20))
    kept = [np.array_equal(before[n]["key"]["kernel"], after[n]["key"]["kernel"]) for n in "01"]
    assert kept == [True, False]


def test_a_run_stores_only_the_keys_of_its_own_objective(toy, tmp_path, capsys):
    config = json.loads((toy.run / "config.json").read_text())
    assert "perlm" in config and not {"mlm", "mac", "perlm_mlm", "teacher"} & config.keys()
    run(*toy.train(shutil.copytree(toy.run, tmp_path / "run"), mlm__rate=0.3))
    assert "perlm does not read mlm.rate" in capsys.readouterr().err


@pytest.mark.parametrize("names", ["a", "abc"])
def test_a_checkpoint_with_other_weights_than_the_model_is_refused(tmp_path, names):
    folder, weight = storage.path(tmp_path), np.ones(2)
    stored = checkpoint_files.Checkpoint(1, {}, {"params": dict.fromkeys("ab", weight)})
    checkpoint_files.write(folder, stored)
    with pytest.raises(checkpoint_files.Damaged):
        checkpoint_files.read(folder, 1, {"params": dict.fromkeys(names, weight)})
