"""The user's own evaluations during training. Each gets a model, as if saved and opened."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pert_jax.errors import InputError
from pert_jax.formats.model import ModelSpec, SavedModel
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training import hosts
from pert_jax.training.hooks import Evaluation
from pert_jax.training.metrics import Scores
from pert_jax.training.run import Run


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """`evaluate(model)` runs every `every` steps and at the end. It is logged as `name/score`."""

    name: str
    every: int
    evaluate: Callable[[Any], Mapping[str, float]]


def as_hooks(
    evaluators: Sequence[Evaluator], spec: ModelSpec, tokenizer: Tokenizer
) -> list[Evaluation]:
    names = ["train", "eval", "probe", *(each.name for each in evaluators)]
    if len(set(names)) < len(names):
        raise InputError("Give each evaluator a name of its own, other than train, eval and probe.")

    def evaluate(evaluator: Evaluator, run: Run) -> Scores:
        own_spec, params = spec.in_own_scale(run.trainer.unshard(run.state.params))
        model = SavedModel(f"step {run.step:,}", own_spec, tokenizer, params, {"step": run.step})

        def on_leader() -> Scores:
            with run.catching_failure():
                found = {} if run.failure else evaluator.evaluate(model)
                return {name: float(value) for name, value in found.items()}
            return {}

        return hosts.on_leader(on_leader) or {}

    return [Evaluation(x.name, x.every, functools.partial(evaluate, x)) for x in evaluators]
