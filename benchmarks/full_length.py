"""Time to a moved accuracy of 0.03 at length 512: `tiny:fast` with and without stages.

Each gets its best learning rate, and the shortest whole run that reaches that accuracy. The one
without stages is allowed five times our time and no more.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.measuring import TUNED_RATES, Folders, Row, pretraining, remembered
from benchmarks.stage_steps import FULL_LENGTH, step_seconds
from benchmarks.training_runs import descend, final_scores, prepared, shortest
from pert_jax.pretraining.setup import PretrainingSetup
from pert_jax.runtime import storage
from pert_jax.settings.pretraining import PretrainSettings

_GOAL, _HANDICAP = 0.03, 5
_STEPS = (100, 150, 200, 250, 300, 400, 550, 700, 850, 1000, 1400, 1900)  # Ours that may be tried
_FIRST_STEPS = {"en": 300, "zh": 700}
_UNSTAGED_RATE = 7.5e-4  # Where its search starts
_UNSTAGED = {"stages": "", "train.weight_decay": 0.01, "train.position_rate_factor": 1}


def english_rows(folders: Folders) -> Iterator[Row]:
    return _rows(folders, "en")


def chinese_rows(folders: Folders) -> Iterator[Row]:
    return _rows(folders, "zh")


def _rows(folders: Folders, language: str) -> Iterator[Row]:
    home = folders.work / f"length-{language}"

    def settings(staged: bool, steps: int, rate: float) -> PretrainSettings:
        keys = FULL_LENGTH | {"train.steps": steps} | ({} if staged else _UNSTAGED)
        source = {"data.source": prepared(folders, language), "train.eval_every": 0}
        return pretraining("tiny:fast", {**keys, **source, "train.learning_rate": rate})

    def scores(staged: bool, steps: int, rate: float) -> dict[str, float]:
        folder = storage.path(home / f"{'staged' if staged else 'whole'}-{steps}-{rate:g}")
        return final_scores(settings(staged, steps, rate), folder)

    def accuracy(staged: bool, steps: int, rate: float) -> float:
        return scores(staged, steps, rate).get("eval/moved_accuracy", 0.0)

    shipped_rate = TUNED_RATES["tiny:fast"]
    shipped = True, FULL_LENGTH["train.steps"], shipped_rate
    found = scores(*shipped)
    measure = f"Moved accuracy after {shipped[1]:,} steps beside chance, {language}"
    yield Row(measure, "share", found["eval/moved_accuracy"], found["eval/chance_accuracy"], True)

    # Kept, so that a resumed benchmark finds the runs that it started.
    timing = functools.partial(step_seconds, settings(*shipped))
    per_step = dict(remembered(home / "step-seconds.json", lambda: list(timing().items())))

    def race(staged: bool, lengths: Sequence[int], first: int, rate: float) -> dict[str, Any]:
        rate = descend(lambda rate: -accuracy(staged, first, rate), rate)
        steps = shortest(lambda steps: accuracy(staged, steps, rate) >= _GOAL, lengths, first)
        run = staged, steps or lengths[-1], rate
        schedule = PretrainingSetup(settings(*run)).curriculum.schedule(run[1])
        return {
            "has_arrived": steps is not None,
            "steps": run[1],
            "learning_rate": rate,
            "moved_accuracy": accuracy(*run),
            "seconds": sum(stage.steps * per_step[stage.seq_len] for stage in schedule),
        }

    ours = race(True, _STEPS, _FIRST_STEPS[language], shipped_rate)
    multiples = range(1, _HANDICAP + 1)
    allowed = [round(each * ours["seconds"] / per_step[512]) for each in multiples]
    theirs = race(False, allowed, allowed[-1], _UNSTAGED_RATE)
    late = [name for name, run in (("ours", ours), ("the peer", theirs)) if not run["has_arrived"]]
    measure = ", ".join([f"Time to {_GOAL}", language, *(f"{x} never arrived" for x in late)])
    details = {"ours": ours, "peer": theirs}
    yield Row(measure, "s", ours["seconds"], theirs["seconds"], details=details)
