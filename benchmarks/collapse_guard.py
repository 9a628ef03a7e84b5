"""How often the collapse guard fires in the pretraining runs that lie under --out.

Run it after other benchmarks, or put a study's folder there.
"""

from collections.abc import Iterator

from benchmarks.measuring import Folders, Row
from pert_jax.runtime import storage
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.errors import Collapsed
from pert_jax.training.collapse import LossWatch
from pert_jax.training.collapse import logged_losses
from pert_jax.training.metrics import METRICS_FILE, read_metrics
from pert_jax.training.rollbacks import read_rollbacks


def rows(folders: Folders) -> Iterator[Row]:
    every = (storage.path(file.parent) for file in sorted(folders.work.rglob(METRICS_FILE)))
    runs = [run for run in every if "objective" in storage.read_json(run / "config.json")]
    losses = {run: list(logged_losses(read_metrics(run))) for run in runs}
    yield Row("Pretraining runs", "count", len(runs))
    yield Row("Their steps", "count", sum(map(len, losses.values())))
    for measure, fired in (
        ("Rolled back as they ran", [run for run in runs if read_rollbacks(run)]),
        ("Collapsed in a replay of the log", [run for run in runs if _fires(losses[run])]),
    ):
        yield Row(measure, "count", len(fired), details={"runs": list(map(str, fired))})


def _fires(losses: list[tuple[int, int, float]]) -> bool:
    """A line's mean stands for each of its steps. That hides their noise, so it fires sooner."""
    watch, patience = LossWatch(), PretrainSettings().collapse_patience
    following = [*(length for _, length, _ in losses[1:]), None]
    try:
        for (step, length, loss), after in zip(losses, following, strict=False):
            watch.add(step, length, loss, patience, is_end=after != length)
    except Collapsed:
        return True
    return False
