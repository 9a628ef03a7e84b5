"""The `wsd` schedule beside the linear one, and a branch that anneals on other text."""

import statistics
from collections.abc import Iterator

from benchmarks.measuring import Folders, Row
from benchmarks.training_runs import final_scores, short_run
from pert_jax.formats.opening import open_model
from pert_jax.formats.run_folder import RunFolder
from pert_jax.runtime import storage
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.settings.resuming import settings_for
from pert_jax.tools.scoring import scores_on
from pert_jax.training.metrics import read_metrics

_SEEDS = (0, 1)
_DOMAIN_HELD_OUT = "ncbi-disease-1.txt"  # The branch trains on the other four files.


def rows(folders: Folders) -> Iterator[Row]:
    def losses(**keys: str) -> list[float]:
        changes = {f"train.{name}": value for name, value in keys.items()}
        runs = (short_run(folders, "tiny:modern", changes, seed) for seed in _SEEDS)
        return [read_metrics(run)[-1]["eval/loss"] for run in runs]

    ours, peer = losses(), losses(schedule="linear")
    means, details = map(statistics.mean, (ours, peer)), {"ours": ours, "peer": peer}
    yield Row("wsd beside linear", "held-out loss", next(means), next(means), details=details)

    parent = short_run(folders, "tiny:modern")
    branch, domain = storage.path(folders.work / "annealed"), folders.corpus("biomedical")
    keys = {"branch_from": f"{parent}@{RunFolder(parent).kept_steps[0]}"}
    keys["data.source"] = f"{domain}/[!n]*.txt"
    final_scores(settings_for((PretrainSettings,), "tiny:modern", keys, branch), branch)
    annealed, own = (
        scores_on(open_model(str(run)), str(domain / _DOMAIN_HELD_OUT), {"eval_rows": 1024}, ())
        for run in (branch, parent)
    )
    yield Row("A branch on PubMed beside its parent", "PubMed loss", annealed["loss"], own["loss"])
