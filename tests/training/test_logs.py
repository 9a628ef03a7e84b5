"""Logs that explain a failure."""

import numpy as np
import pytest
from toy_runs import FRESH, Process, before_each_step, metrics, poison, run

from pert_jax.errors import InputError
from pert_jax.tokenization.tokenizer import SPECIAL_TOKENS
from pert_jax.training import hosts


def test_the_logged_rate_is_the_one_that_moved_the_weights(toy, tmp_path, monkeypatch):
    """PerLM never reads [MASK], so only weight decay moves its embedding: by the rate times 10."""
    norms, healthy = {}, {}

    def measure_and_skip_steps_3_and_4(step, state):
        table = state.params["encoder"]["token_table"]["embedding"]
        norms[step - 1] = np.linalg.norm(np.float64(table)[SPECIAL_TOKENS.index("[MASK]")])
        if step == 3:
            healthy["bias"] = state.params["head"]["position_bias"]
            return poison(state)
        if step == 5:
            state.params["head"]["position_bias"] = healthy["bias"]
        return None

    before_each_step(monkeypatch, measure_and_skip_steps_3_and_4)
    keys = {"train__weight_decay": 10, "train__log_every": 1}
    run(*toy.train(tmp_path, **keys, train__steps=8))
    run(*toy.train(tmp_path, **keys, train__steps=14, train__learning_rate=1e-3))
    logged = {row["step"]: row["learning_rate"] for row in metrics(tmp_path)}
    for step in (1, 2, *range(5, 14)):
        assert logged[step] == pytest.approx((1 - norms[step] / norms[step - 1]) / 10, 1e-3)


def test_the_log_keeps_what_was_said_and_what_stopped_the_run(toy, tmp_path, monkeypatch):
    folder = toy.unfinished(tmp_path / "run")
    before_each_step(monkeypatch, lambda step, _: 1 / 0 if step == 18 else None)
    with pytest.raises(ZeroDivisionError):
        run(*toy.train(folder))
    _, newest = sorted(folder.glob("logs/*-host-0.log"))
    assert "Resuming from step 14" in newest.read_text()
    assert newest.read_text().endswith("ZeroDivisionError: division by zero\n")


def test_one_switch_shows_the_libraries_messages_and_the_traceback(tmp_path):
    script = """
from absl import logging
from pert_jax.runtime import command, storage
def main(argv):
    logging.error("A library speaks.")
    storage.read_json(storage.path(argv[0]))
command.run(main)
"""
    for flags, environment in ([], {}), (["--debug"], {}), ([], {"PERT_JAX_DEBUG": "1"}):
        job = Process(
            tmp_path / "log",
            *flags,
            "absent.json",
            python=("-c", script),
            **environment,
            launcher=FRESH,
        )
        *earlier, last = job.expect(2).splitlines()
        assert last.startswith("Error: ") and bool(earlier) == bool(flags or environment)
        assert not earlier or all(x in job.output for x in ("library speaks", "FileNotFoundError"))


def test_a_tpu_without_libtpu_gets_the_install_hint(monkeypatch):
    monkeypatch.setattr("pert_jax.runtime.process.has_tpu", lambda: True)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("jax.distributed.initialize", lambda **_: pytest.fail("It seeks a pod."))
    monkeypatch.delenv("JAX_PLATFORMS")
    with pytest.raises(InputError, match=r"pip install.*tpu"):
        hosts.start("")
