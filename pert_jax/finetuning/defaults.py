"""What a fine-tuning works out where the user gives no value. docs/finetuning.md has the method."""

import dataclasses
import math

from pert_jax.finetuning.task import Task
from pert_jax.model.architecture import Architecture
from pert_jax.settings.common import TrainSettings

_BASE_SIZE, _TINY_SIZE = 12 * 768, 2 * 128  # Layers times width
_MOST_EVALUATIONS = 10
# At the small end, a model that was pretrained briefly has more to learn and less to lose.
_OWN_TINY_RATE = 1.2e-3


@dataclasses.dataclass(frozen=True)
class _Recipe:
    base_rate: float  # The published one, for a model of BERT-base's size
    tiny_rate: float  # The best in sweeps of BERT-Tiny
    epochs: float
    tiny_steps: int  # A model of BERT-Tiny's size needs this many, however few the labels.
    gain_between: float = 1  # A published model between the two sizes takes this times its rate.
    tiny_epochs: int = 0  # A model of BERT-Tiny's size takes these, if they are more.
    # A published model between the two sizes takes twice the epochs, up to so many steps.
    steps_between: int = 0
    batch_size: int = 32  # The rates and the steps are for this batch.


_RECIPES = {
    "classify": _Recipe(5e-5, 4e-4, 3, 450, steps_between=1000),
    "regress": _Recipe(2e-5, 2e-4, 3, 300, gain_between=2, tiny_epochs=6),
    "ner": _Recipe(3e-5, 6e-4, 5, 450),
    # These were not swept. Each follows the task above that is most like it.
    "multilabel": _Recipe(5e-5, 6e-4, 3, 450),
    "qa": _Recipe(3e-5, 4e-4, 2, 450),
    "word_order": _Recipe(5e-5, 6e-4, 3, 450),
    "embed": _Recipe(5e-5, 2e-4, 1, 200),
    "rerank": _Recipe(1e-5, 2e-4, 1, 100, batch_size=8),
}
_BASE_STEPS = 100


def completed(
    train: TrainSettings, task: Task, config: Architecture, examples: int, is_published: bool
) -> TrainSettings:
    """Fills in the learning rate and the length, for an epoch of so many `examples`.

    A model `is_published` unless it began from scratch here.
    """
    names = (vars(each).get("name") for each in type(task).__mro__)
    recipe = next((_RECIPES[name] for name in names if name in _RECIPES), _RECIPES["classify"])
    # It is 0 for a base model and 1 for BERT-Tiny, on a logarithmic scale.
    smallness = math.log(_BASE_SIZE / (config.layers * config.hidden), _BASE_SIZE / _TINY_SIZE)
    batch = train.batch_size / recipe.batch_size
    if train.learning_rate is None:
        if smallness > 0:
            tiny_rate = recipe.tiny_rate if is_published else _OWN_TINY_RATE
            rate = _between(recipe.base_rate, tiny_rate, smallness)
            rate = min(rate * recipe.gain_between, tiny_rate) if is_published else rate
        else:
            rate = recipe.base_rate * (_BASE_SIZE / (config.layers * config.hidden)) ** 0.5
        train = dataclasses.replace(train, learning_rate=float(f"{rate * batch**0.5:.2g}"))
    if not (train.steps or train.epochs):
        per_epoch = math.ceil(examples / train.batch_size)
        fewest = _between(_BASE_STEPS, recipe.tiny_steps, smallness) / min(batch, 1) ** 0.5
        usual = int(_between(recipe.epochs, max(recipe.epochs, recipe.tiny_epochs), smallness))
        if is_published and 0 < smallness < 1:
            usual = max(usual, min(2 * usual, recipe.steps_between // per_epoch))
        epochs = max(usual, math.ceil(fewest / per_epoch))
        train = dataclasses.replace(train, steps=math.ceil(epochs * per_epoch))
    return train


def evaluation_period(steps: int, steps_per_epoch: int, dev_epochs: float) -> int:
    """Many short epochs, or a large corpus to search, would spend most of the run on dev.

    Dev has `dev_epochs` times an epoch's tokens. Scoring a token costs a third of training on it,
    so this keeps dev to half of the training's time.
    """
    epochs = steps / steps_per_epoch
    return math.ceil(max(epochs / _MOST_EVALUATIONS, 2 * dev_epochs / 3)) * steps_per_epoch


def _between(at_base: float, at_tiny: float, smallness: float) -> float:
    return at_base * (at_tiny / at_base) ** min(max(smallness, 0), 1)
