"""The program that talks to a tracker. tracking.py starts it, and it imports nothing of ours.

Its input is JSON lines: one that describes the run, and then the lines of metrics.jsonl.
Each tracker reads its address and its secrets from its own environment variables.
"""

import contextlib
import json
import os
import queue
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

Json = dict[str, Any]
# The last step that the tracker holds, and the function that adds a step's values
Connection = Iterator[tuple[int, Callable[[int, Json], object]]]
_PROJECT = "pert_jax"
_SECONDS_AFTER_TRAINING = 120  # It must not outlive a trainer that was killed.


@contextlib.contextmanager
def weights_and_biases(run: Json) -> Connection:
    import wandb

    tracked = wandb.init(
        project=os.environ.get("WANDB_PROJECT", _PROJECT),
        name=os.environ.get("WANDB_NAME", run["name"]),
        id=run["id"],
        resume="allow",
        dir=os.environ.get("WANDB_DIR") or run["folder"] or None,
        settings=wandb.Settings(console="off", disable_git=True, x_disable_meta=True),
    )
    tracked.config.update(run["settings"], allow_val_change=True)
    _announce(f"W&B, {tracked.url or 'offline'}")
    yield tracked.step - 1, lambda step, values: tracked.log(values, step, commit=True)
    tracked.finish()


@contextlib.contextmanager
def trackio(run: Json) -> Connection:
    import trackio

    project, name = os.environ.get("TRACKIO_PROJECT", _PROJECT), f"{run['name']}-{run['id']}"
    # Without `private`, a Space that it creates would be public.
    tracked = trackio.init(project, name, config=run["settings"], resume="allow", private=True)
    _announce(f"trackio, as {name} of the project {project}")
    yield tracked._next_step - 1, lambda step, values: tracked.log(values, step)
    trackio.finish()


@contextlib.contextmanager
def mlflow(run: Json) -> Connection:
    import mlflow
    from mlflow.entities import Metric, Param

    experiment = mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT))
    client, tags = mlflow.MlflowClient(), {"pert_jax_run": run["id"]}
    found = client.search_runs([experiment.experiment_id], f"tags.pert_jax_run = '{run['id']}'")
    if found:
        tracked = found[0]
        client.update_run(tracked.info.run_id, "RUNNING")
    else:
        tracked = client.create_run(experiment.experiment_id, tags=tags, run_name=run["name"])
        values = [Param(name, str(x)[:500]) for name, x in _dotted(run["settings"])]
        client.log_batch(tracked.info.run_id, params=values)

    def log(step: int, values: Json) -> None:
        now = int(1000 * time.time())
        # A score's name may hold a class's label, and MLflow allows only some characters.
        named = {re.sub(r"[^\w/ -]|/(?=/|$)", "_", name): x for name, x in values.items()}
        metrics = [Metric(name, x, now, step) for name, x in (named | {"step": step}).items()]
        client.log_batch(tracked.info.run_id, metrics)

    _announce(f"MLflow, as the run {tracked.info.run_id} at {mlflow.get_tracking_uri()}")
    yield int(tracked.data.metrics.get("step", -1)), log
    client.set_terminated(tracked.info.run_id)


def _announce(place: str) -> None:
    print(f"\nTracked in {place}.", flush=True)


def _dotted(nested: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in nested.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def main(tracker: str) -> None:
    lines = queue.SimpleQueue[Json | None]()

    def read() -> None:
        for line in sys.stdin:
            if line.endswith("\n"):
                lines.put(json.loads(line))
        lines.put(None)
        signal.alarm(_SECONDS_AFTER_TRAINING)

    threading.Thread(target=read, daemon=True).start()
    connect = {"wandb": weights_and_biases, "trackio": trackio, "mlflow": mlflow}[tracker]
    if run := lines.get():
        with connect(run) as (last_step, log):
            while row := lines.get():
                if (step := row.pop("step")) > last_step:
                    log(step, row)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except Exception as error:
        print(f"\n{type(error).__name__}: {' '.join(str(error).split())}", flush=True)
        os._exit(1)  # The thread that reads stdin would hold up a normal exit.
