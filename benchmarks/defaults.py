"""Fine-tuning's defaults beside the best of a sweep of rates and lengths, and `adapt` by batch."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from benchmarks.measuring import BERT_TINY, Folders, Row, pretraining
from benchmarks.training_runs import final_scores, seeds_row, short_run
from pert_jax.errors import Diverged
from pert_jax.finetuning.run import Finetuning
from pert_jax.finetuning.splits import Splits, sample
from pert_jax.finetuning.tasks import task_of
from pert_jax.finetuning.tuning import Tuning
from pert_jax.runtime import storage
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.loading import load as load_settings
from pert_jax.training import loop
from pert_jax.training.hooks import Evaluation
from pert_jax.training.metrics import Scores, read_metrics
from pert_jax.training.run import Run

MODELS = {
    "BERT-Tiny": BERT_TINY,
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "DistilBERT": "distilbert/distilbert-base-uncased",
}
# Each has its task, its folder, its dev file, and the files that the training rows are drawn from.
# The rule was fitted to none of them.
SETS = {
    "QQP": ("classify", "classification/qqp-sample", "dev.jsonl", "train.jsonl"),
    "CoLA": ("classify", "classification/cola", "dev.jsonl", "train.jsonl"),
    "SICK": (
        *("regress", "regression/sick", "SICK_trial.txt"),
        *("SICK_train.txt", "SICK_test_annotated.txt"),
    ),
    "bc5cdr": ("ner", "ner/bc5cdr", "dev.txt", "train.txt", "test.txt"),
}
_DEV_ROWS, _SEEDS = 1000, 3
_NEIGHBOURS = (1, 1), (0.5, 1), (2, 1), (1, 0.5), (1, 2)  # Factors of the rate and of the length
_CLOSE = 0.02


def small_rows(folders: Folders) -> Iterator[Row]:
    models, names = ("BERT-Tiny", "tiny:modern"), ("QQP", "SICK", "bc5cdr")
    for model, labels, name in itertools.product(models, (500, 5000), names):
        yield Sweep(folders, model, name, labels).row()


def six_layer_rows(folders: Folders) -> Iterator[Row]:
    # CoLA's sentences are short, so a sweep with 5,000 labels takes a third as long as on QQP.
    for labels, classes in ((500, "QQP"), (5000, "CoLA")):
        for name in (classes, "SICK", "bc5cdr"):
            yield Sweep(folders, "MiniLM", name, labels).row()
    yield Sweep(folders, "DistilBERT", "SICK", 500).row()


def adapting_rows(folders: Folders) -> Iterator[Row]:
    """BERT-Tiny was trained on Wikipedia, so more of it should cost no accuracy."""
    keys = {"init_from": MODELS["BERT-Tiny"], "data.eval_fraction": 0.1}
    keys |= {"data.source": folders.corpus("en") / "wikipedia-00.txt", "train.steps": 300}
    for batch in (2, 8, 32):
        run = storage.path(folders.work / f"adapt-batch-{batch}")
        last = final_scores(pretraining("adapt", keys | {"train.batch_size": batch}), run)
        after, before = (row["eval/masked_accuracy"] for row in (last, read_metrics(run)[0]))
        yield Row(f"adapt at a batch of {batch}", "masked accuracy", after, before, True)


class Sweep:
    """One model on one data set. Its runs are `finetune`'s, without the run folders."""

    def __init__(self, folders: Folders, model: str, name: str, labels: int) -> None:
        self.title = f"{model}, {name}, {labels:,} labels"
        self._home = folders.work / "defaults" / f"{model.replace(':', '-')}-{name}-{labels}"
        self._folders, self._model, self._name, self._labels = folders, model, name, labels

    @functools.cached_property
    def job(self) -> Finetuning:
        task, folder, dev, *train = SETS[self._name]
        start = MODELS.get(self._model) or str(_own_model(self._folders))
        files = [str(self._folders.data / folder / name) for name in train]
        keys = {"init_from": start, "data.train": files[0], "data.max_eval_examples": _DEV_ROWS}
        keys["data.eval"] = str(self._folders.data / folder / dev)
        keys["data.label_column"] = "relatedness_score" * (self._name == "SICK")
        settings = load_settings(FinetuneSettings, task, keys)
        parts = [
            Splits.read(task_of(task), dataclasses.replace(settings.data, train=x)) for x in files
        ]
        rows = sample([x for part in parts for x in part.train], self._labels)
        return Finetuning(settings, splits=dataclasses.replace(parts[0], train=rows))

    def row(self) -> Row:
        """The sweep halves and doubles the rate and the length, and moves on while that pays.

        If its best is over two points ahead with one seed, both get more, to tell it from noise.
        """
        train = self.job.settings.train
        usual = centre = float(train.learning_rate or 0), train.steps
        tried: dict[tuple[float, int], float] = {}
        while True:
            for rate, length in _NEIGHBOURS:
                point = float(f"{centre[0] * rate:.3g}"), round(centre[1] * length)
                tried[point] = self.score(*point, seed=0)
            best = max(tried, key=tried.__getitem__)
            if tried[best] - tried[centre] <= _CLOSE:
                break
            centre = best
        seeds = range(_SEEDS if tried[best] - tried[usual] > _CLOSE else 1)
        ours, peer = ([self.score(*x, seed) for seed in seeds] for x in (usual, best))
        row = seeds_row(self.title, self.job.main_score.name, ours, peer)
        row.details.update(default=usual, best=best, tried=list(tried.items()))
        return row

    def score(self, rate: float, steps: int, seed: int) -> float:
        work = functools.partial(self._best_dev_score, rate, steps, seed)
        return storage.remembered(storage.path(self._home / f"{rate:g}-{steps}-{seed}.json"), work)

    def _best_dev_score(self, rate: float, steps: int, seed: int) -> float:
        job, seen = self.job, list[Scores]()
        train = dataclasses.replace(job.settings.train, learning_rate=rate, steps=steps)
        tuning = Tuning(job.data, train, job.settings.model.dropout, seed)

        def evaluate(run: Run) -> Scores:
            seen.append(tuning.evaluate(run.state.params))
            return seen[-1]

        dev = Evaluation("eval", job.data.evaluation_period(train), evaluate)
        dev.at_start = job.can_start_compete(tuning)
        start = functools.partial(job.starting_params, tuning, seed)
        try:
            loop.train(tuning.run(start), [dev])
        except Diverged:
            return 0.0
        return max(seen, key=job.main_score.signed_score)[job.main_score.name]


def _own_model(folders: Folders) -> storage.Path:
    """Returns the run folder of `tiny:modern` after 10M tokens of English Wikipedia."""
    keys: dict[str, float] = {"data.seq_len": 128, "train.batch_size": 16, "train.steps": 4800}
    keys |= {"train.learning_rate": 2.25e-3, "train.decay": 0.3}
    return short_run(folders, "tiny:modern", keys)
