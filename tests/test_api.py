"""`pert_jax.run` and its hooks."""

import json
import shutil
import threading

import numpy as np
import pytest
from toy_runs import Process, corpus_text, metrics, weights

import pert_jax
from pert_jax.api import Evaluator
from pert_jax.config import pretraining_config
from pert_jax.errors import InputError

SCRIPT = """
import json, logging, os, signal, sys
import pert_jax

def state():
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), logging.root.handlers[:], logging.root.level, handlers, sys.path[:]

signal.signal(signal.SIGTERM, print)
before, keys = state(), json.loads(sys.argv[1])
print("started once")  # It has no main guard, so a worker that imported it would print again.
from pert_jax.data import tokenizing
tokenizing.CHUNK_BYTES = 1000
for folder in sys.argv[2:]:
    print(pert_jax.run("tiny", folder, keys)["eval/loss"])
    assert state() == before
"""


def test_a_script_runs_twice_and_is_left_as_it_was(toy, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    keys = json.dumps(toy.keys(train__steps=2), default=str)
    arguments = keys, tmp_path / "first", tmp_path / "second"
    output = Process(tmp_path / "log", *arguments, python=[tmp_path / "script.py"]).expect()
    assert output.count("started once") == 1
    assert output.count(f"\n{metrics(tmp_path / 'first')[-1]['eval/loss']}\n") == 2


def test_it_equals_the_command_from_any_thread_and_calls_hooks_and_evaluators(toy, tmp_path):
    seen, returned = {}, []

    def first_value(model):
        return {"value": model.encode(["the cat"])[0][0, 0]}

    hooks = [seen.__setitem__, Evaluator("own", 7, first_value)]
    arguments = pretraining_config(like="tiny"), tmp_path, toy.keys(objective="perlm"), hooks
    # A notebook's kernel may run a cell where signal handlers cannot be set.
    thread = threading.Thread(target=lambda: returned.append(pert_jax.run(*arguments)))
    thread.start()
    thread.join()
    assert np.array_equal(weights(tmp_path), weights(toy.run))
    assert returned[0].items() >= metrics(toy.run)[-1].items()
    assert returned[0] == {"step": 20, **seen[20]}
    assert [step for step in seen if "own/value" in seen[step]] == [7, 14, 20]
    assert [step for step in seen if "eval/loss" in seen[step]] == [10, 20]
    assert seen[14]["own/value"] == pytest.approx(first_value(pert_jax.load(toy.run, 14))["value"])


@pytest.mark.parametrize("kind", ["hook", "evaluator"])
def test_a_hook_that_raises_costs_no_step(toy, tmp_path, kind):
    def fail(*_):
        raise ConnectionError("the tracker is down")

    hook = fail if kind == "hook" else Evaluator("own", 2, fail)
    with pytest.raises(ConnectionError, match="Saved step [34]"):
        pert_jax.run("tiny", tmp_path, toy.keys(objective="perlm"), [hook])
    pert_jax.run("tiny", tmp_path, toy.keys(objective="perlm"))
    assert metrics(tmp_path) == metrics(toy.run)


def test_fine_tuning_returns_its_results(toy, tmp_path):
    lines = filter(None, corpus_text().splitlines())
    records = (json.dumps({"text": line, "label": line.isascii()}) for line in lines)
    (tmp_path / "train.jsonl").write_text("\n".join(records))
    keys = {"init_from": toy.run, "data.train": tmp_path / "train.jsonl", "train.steps": 2}
    steps = []
    results = pert_jax.run("classify", tmp_path / "run", keys, [lambda step, _: steps.append(step)])
    assert results == json.loads((tmp_path / "run/results.json").read_text()) and steps[-1] == 2


def test_mistakes_are_raised_and_change_nothing(toy, tmp_path):
    folder = shutil.copytree(toy.run, tmp_path / "run")
    for arguments, message in [
        (("study", folder), "Give it to `study`"),
        (({"seed": 1}, folder), "Give a ConfigDict"),
        (("tiny", folder, {"train.step": 1}), "Did you mean train.steps"),
        (("tiny", folder, {"train.steps": "many"}), "Give a whole number"),
        (("tiny", folder, toy.keys(), [3]), "hooks as a list of functions"),
        (("tiny", folder, toy.keys(), [Evaluator("eval", 1, print)]), "a name of its own"),
    ]:
        with pytest.raises(InputError, match=message):
            pert_jax.run(*arguments)
    assert metrics(folder) == metrics(toy.run)
