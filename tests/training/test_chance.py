"""A pretraining that learns nothing says so, saves and stops."""

import math
from collections import Counter

import pytest
from toy_runs import flags, metrics, run, steps_in

import pert_jax
from pert_jax.errors import LearntNothing
from pert_jax.formats.opening import open_model
from pert_jax.training.chance import finding

BASE = {"train": {"warmup": 0.005}}
POINTER = {"loss": 4, "chance_loss": 6, "moved_accuracy": 0.2, "chance_accuracy": 0.003}
MASKS = {"masked_loss": 7.1, "masked_chance_loss": 7.0, "pointer_chance_loss": 6}


def lines(last, scores, split="train"):
    values = {f"{split}/{name}": value for name, value in scores.items()}
    return [{"step": step, **values} for step in range(100, last + 1, 100)]


@pytest.mark.parametrize(
    ("scores", "is_at_chance"),
    [
        (POINTER, False),
        (POINTER | {"loss": 6.5}, True),
        (POINTER | {"moved_accuracy": 0.001}, True),  # It points every slot at itself.
        ({"loss": 6.95, "chance_loss": 7}, True),
        (POINTER | MASKS | {"pointer_loss": 4}, False),
        (POINTER | MASKS | {"pointer_loss": 6}, True),
        ({"loss": 9, "state_loss": 1, "state_chance_loss": 0.9}, True),
        ({"loss": 2}, True),  # An objective that names no chance, and whose loss never fell
    ],
)
def test_base_is_judged_once_it_is_well_past_its_warm_up(scores, is_at_chance):
    assert not finding(lines(30_000, scores), BASE, 2_000_000)
    assert bool(finding(lines(30_500, scores), BASE, 2_000_000)) == is_at_chance
    assert bool(finding(lines(200, scores), BASE, 200)) == is_at_chance
    assert not finding(lines(100, scores), BASE, 100)


def test_a_loss_with_no_chance_passes_if_it_fell_or_the_model_was_trained_before():
    rows = lines(1000, {"loss": 2})
    assert not finding([rows[0] | {"train/loss": 3}, *rows[1:]], BASE, 1000)
    assert not finding(rows, BASE | {"init_from": "bert"}, 1000)


def test_held_out_scores_count_only_at_the_end():
    rows = lines(1000, POINTER)
    rows[-1] |= lines(100, POINTER | {"loss": 7}, "eval")[0] | {"step": 1000}
    assert not finding(rows, BASE, 2000) and "held-out loss" in finding(rows, BASE, 1000)


def test_a_long_run_at_chance_saves_stops_and_is_marked(toy, tmp_path):
    keys = {"objective": "perlm+mlm", "model__init": "bert", "model__dropout": 0}
    keys |= {"train__learning_rate": 0, "train__steps": 100_000, "train__warmup": 0}
    keys |= {"train__log_every": 50, "train__eval_every": 0, "train__checkpoint_every": 10_000}
    command = toy.train(tmp_path / "run", **keys)
    with pytest.raises(LearntNothing, match="learnt nothing in 500 steps") as stopped:
        run(*command)
    assert stopped.value.exit_code == 1 and steps_in(tmp_path / "run") == [500]
    assert "learnt nothing" in open_model(str(tmp_path / "run")).history["problem"]
    run("report", tmp_path / "run", f"--out={tmp_path}/report.html")
    assert "learnt nothing" in (tmp_path / "report.html").read_text(encoding="utf-8")

    # Chance for a mask is the entropy of the corpus's tokens, and for the sum it lies between.
    last, tokenizer = metrics(tmp_path / "run")[-1], pert_jax.load(tmp_path / "run").tokenizer
    counts = Counter(tokenizer.encode(toy.corpus.read_text(encoding="utf-8"))[1:-1])
    entropy = -sum(n / counts.total() * math.log(n / counts.total()) for n in counts.values())
    assert last["train/masked_chance_loss"] == pytest.approx(entropy, abs=0.1)
    assert last["train/pointer_chance_loss"] < last["train/chance_loss"] < entropy

    run(*command, *flags(stop_at_chance=False, train__steps=510))
    assert steps_in(tmp_path / "run")[-1] == 510
