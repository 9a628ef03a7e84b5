"""Time to a moved accuracy of 0.03 at length 512: `tiny:fast` with and without stages.

Each gets its best learning rate, and the shortest whole run that reaches that accuracy. The one
without stages is allowed five times our time and no more.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.measuring import TUNED_RATES, Folders, Row, pretraining
from benchmarks.training_runs import final_scores, opened, prepared, shortest, tuned_rate
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretrain import curriculum
from pert_jax.runtime import storage
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tools.study.timing import step_seconds

_SHARED = {"data.seq_len": 512, "train.batch_size": 4, "train.eval_every": 0}
_GOAL, _HANDICAP = 0.03, 5
_STEPS = (100, 150, 200, 250, 300, 400, 550, 700, 850, 1000, 1400, 1900)  # With stages
_FIRST_STEPS = {"en": 300, "zh": 700}
_UNSTAGED_RATE = 7.5e-4  # Its search starts here.
_UNSTAGED = {"stages": "", "train.weight_decay": 0.01, "train.position_rate_factor": 1}


def english_rows(folders: Folders) -> Iterator[Row]:
    return _rows(folders, "en")


def chinese_rows(folders: Folders) -> Iterator[Row]:
    return _rows(folders, "zh")


def _rows(folders: Folders, language: str) -> Iterator[Row]:
    home = folders.work / f"length-{language}"

    def settings(staged: bool, steps: int, rate: float) -> PretrainSettings:
        keys = _SHARED | {"data.source": prepared(folders, language)}
        keys |= {"train.steps": steps, "train.learning_rate": rate}
        return pretraining("tiny:fast", keys if staged else keys | _UNSTAGED)

    def scores(staged: bool, steps: int, rate: float) -> dict[str, float]:
        folder = home / f"{'staged' if staged else 'whole'}-{steps}-{rate:g}"
        return final_scores(settings(staged, steps, rate), folder)

    def accuracy(staged: bool, steps: int, rate: float) -> float:
        return scores(staged, steps, rate).get("eval/moved_accuracy", 0.0)

    shipped_rate = TUNED_RATES["tiny:fast"]
    shipped = True, _STEPS[-1], shipped_rate
    found = scores(*shipped)
    measure = f"Moved accuracy after {shipped[1]:,} steps beside chance, {language}"
    yield Row(measure, "share", found["eval/moved_accuracy"], found["eval/chance_accuracy"], True)

    def seconds_by_length() -> list[tuple[int, float]]:
        timed = settings(*shipped)
        corpus = opened(timed)
        lengths = (
            each.seq_len for each in curriculum(timed, objective_of(timed)).schedule(shipped[1])
        )
        return list(zip(lengths, step_seconds([timed], corpus)[0], strict=True))

    # The times are stored, so that a resumed benchmark finds the runs that it started.
    per_step = dict(storage.remembered(storage.path(home / "step-seconds.json"), seconds_by_length))

    def race(staged: bool, lengths: Sequence[int], first: int, rate: float) -> dict[str, Any]:
        rate = tuned_rate(lambda rate: -accuracy(staged, first, rate), rate)
        steps = shortest(lambda steps: accuracy(staged, steps, rate) >= _GOAL, lengths, first)
        run = staged, steps or lengths[-1], rate
        chosen = settings(*run)
        schedule = curriculum(chosen, objective_of(chosen)).schedule(run[1])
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
