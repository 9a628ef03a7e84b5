"""Two probes: what frozen features know of word boundaries, and what shuffled input costs."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from pert_jax.data import store
from pert_jax.data.sequences import Sequences
from pert_jax.finetuning import predicting
from pert_jax.finetuning.task import Feature
from pert_jax.finetuning.tuning import Featurised
from pert_jax.formats.run_folder import PREDICTIONS_FILE, RunFolder
from pert_jax.runtime import storage
from pert_jax.tokenization.tokenizer import Tokenizer

Outputs = Callable[[Sequence[Feature]], list[np.ndarray]]  # Each feature's [tokens, outputs]
SHUFFLED_SHARE = 0.15
_PROBE_TOKENS = 60_000
_PENALTY = 1.0  # The L2 penalty, which is added to the summed loss


def word_start_examples(sequences: Sequences) -> list[Feature]:
    """Returns unshuffled examples, whose targets are the token store's flags."""
    count = min(len(sequences), max(_PROBE_TOKENS // sequences.seq_len, 1))
    flat = next(sequences.batches(0, count)).ravel()
    flat = flat[flat & (store.TEXT | store.SPECIAL) > 0]
    parts = np.split(flat, np.flatnonzero(flat & store.FIRST)[1:])
    return [
        Feature(number, part & store.ID_MASK, np.sign(part & store.SECOND), part)
        for number, part in enumerate(parts)
    ]


def word_start_accuracy(
    examples: Sequence[Feature], encode: Outputs, folds: int
) -> dict[str, list[float]]:
    """Returns the accuracy on each fold of a logistic regression that was fitted on the others.

    "commoner" is the accuracy of always giving the commoner answer.
    """
    flags = np.concatenate([each.targets for each in examples])
    is_text = flags & store.TEXT > 0
    fold_of = np.repeat(np.arange(len(examples)) % folds, [len(each.targets) for each in examples])
    fold_of, starts_word = fold_of[is_text], flags[is_text] & store.WORD > 0
    hidden = np.concatenate(encode(examples))[is_text].astype(np.float64)
    hidden = (hidden - hidden.mean(0)) / (hidden.std(0) + 1e-6)
    hidden = np.pad(hidden, [(0, 0), (0, 1)], constant_values=1)
    scores: dict[str, list[float]] = {"accuracy": [], "commoner": []}
    for fold in np.unique(fold_of):
        held = fold_of == fold
        weights = _logistic_regression(hidden[~held], starts_word[~held])
        scores["accuracy"].append(float(np.mean((hidden[held] @ weights > 0) == starts_word[held])))
        scores["commoner"].append(float(0.5 + abs(starts_word[held].mean() - 0.5)))
    return scores


def shuffled_outputs(
    features: Sequence[Feature], outputs: Outputs, tokenizer: Tokenizer, seed: int
) -> list[np.ndarray]:
    """The model reads shuffled tokens. Each output goes back to where its token was."""
    rng = np.random.RandomState(seed)
    shown, places = [], []
    for feature in features:
        ids, place = feature.input_ids, np.arange(len(feature.input_ids))
        # Each text of a pair is shuffled within itself.
        is_text = (ids != tokenizer.cls_id) & (ids != tokenizer.sep_id)
        sides = np.cumsum(ids == tokenizer.sep_id) > 0
        for side in np.unique(sides[is_text]):
            text = np.flatnonzero(is_text & (sides == side))
            moved = rng.permutation(text)[: round(SHUFFLED_SHARE * len(text))]
            place[moved] = np.roll(moved, 1)
        shown.append(Feature(0, ids[np.argsort(place)], feature.type_ids, feature.targets))
        places.append(place)
    return [values[place] for values, place in zip(outputs(shown), places, strict=True)]


def shuffling_costs(data: Featurised, runs: Mapping[int, storage.Path]) -> dict[str, list[float]]:
    """Returns the change in each seed's score on shuffled input, for short and for long texts."""
    task, features = data.task, data.eval_features
    order = np.argsort([len(task.text_of(each)) for each in data.eval], kind="stable").tolist()
    halves = {"short": order[: len(order) // 2], "long": order[len(order) // 2 :]}

    def score(predictions: Sequence[Any], chosen: list[int]) -> float:
        scores = task.score([data.eval[n] for n in chosen], [predictions[n] for n in chosen])
        return scores.get(task.main_score.name, 0.0)

    changes: dict[str, list[float]] = {half: [] for half in halves}
    for seed, run in runs.items():
        runner = predicting.Predictor(RunFolder(run).model()).runner
        outputs = functools.partial(predicting.outputs, runner)
        logits = shuffled_outputs(features, outputs, task.tokenizer, seed)
        after = task.decode(data.eval, features, logits)
        before = list(map(json.loads, (run / PREDICTIONS_FILE).read_bytes().splitlines()))
        for half, chosen in halves.items():
            changes[half].append(score(after, chosen) - score(before, chosen))
    return changes


def _logistic_regression(inputs: np.ndarray, answers: np.ndarray) -> np.ndarray:
    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = inputs @ weights
        loss = np.sum(np.logaddexp(0, logits) - answers * logits) + _PENALTY / 2 * weights @ weights
        return loss, (scipy.special.expit(logits) - answers) @ inputs + _PENALTY * weights

    start = np.zeros(inputs.shape[1])
    return scipy.optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B").x
