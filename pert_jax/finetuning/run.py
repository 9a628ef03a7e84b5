"""Fine-tuning, from task files to results.json, over one run or several seeds and rates."""

import dataclasses
import functools
import math
import sys
from collections.abc import Sequence

from pert_jax.data.sampling import train_tokenizer
from pert_jax.errors import InputError
from pert_jax.evaluators import Evaluator, as_hooks
from pert_jax.finetuning.mining import with_mined_negatives
from pert_jax.finetuning.predicting import Predictor, json_line, with_inputs
from pert_jax.finetuning.results import (
    Results,
    mean_scores,
    of_best_rate,
    problem,
    say_tables,
    summarise,
)
from pert_jax.finetuning.splits import Splits, sample
from pert_jax.finetuning.task import Examples, Predictions
from pert_jax.finetuning.tasks import TASKS, task_of, unused_keys
from pert_jax.finetuning.tuning import Featurised, Tuning
from pert_jax.formats.opening import open_model
from pert_jax.formats.run_folder import (
    CONFUSION_FILE,
    PREDICTIONS_FILE,
    TEST_PREDICTIONS_FILE,
    RunFolder,
)
from pert_jax.model.model import Params
from pert_jax.reading import tfds
from pert_jax.runtime import run_layout, storage
from pert_jax.runtime.console import say
from pert_jax.settings.common import SHORTEST_SEQUENCE
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.keys import leaving_out, say_chosen, with_values
from pert_jax.tokenization.languages import languages_of
from pert_jax.training import hosts, loop
from pert_jax.training.best_weights import BestWeights
from pert_jax.training.criterion import check_own_name
from pert_jax.training.hooks import Callback, Evaluation, Logging
from pert_jax.training.rate_search import best_rate
from pert_jax.training.recording import Checkpointing, FirstWrite, Profiling
from pert_jax.training.tracking import Tracking, check_installed
from pert_jax.transfer.starting_point import StartingPoint


def finetune(
    settings: FinetuneSettings,
    folder: storage.Path,
    callbacks: Sequence[Callback] = (),
    evaluators: Sequence[Evaluator] = (),
    splits: Splits | None = None,
) -> Results:
    """Returns what results.json holds. `splits` save reading the same files again."""
    task = task_of(settings.task)
    if not settings.data.train:
        raise InputError("Name the training data with --config.data.train=FILE.")
    check_installed(settings)
    hosts.start_job(settings)
    settings = leaving_out(settings, unused_keys(task), task.name)
    with hosts.claim(folder):
        is_one_rate = RunFolder(folder).config or run_layout.seed_folders(folder)
        if is_one_rate if settings.learning_rates else run_layout.rate_folders(folder):
            RunFolder(folder).refuse("number of learning rates")
        homes = {rate: folder / run_layout.rate_name(rate) for rate in settings.learning_rates}
        homes = homes or {0: folder}
        runs = {rate: _runs_by_seed(settings, home) for rate, home in homes.items()}
        begun = [run for seeds in runs.values() for run in seeds.values() if run.has_started]
        if begun:
            settings = begun[0].as_begun(settings)
        else:
            check_own_name(settings.task, TASKS)
        for rate, seeds in runs.items():
            for seed, run in seeds.items():
                run.check_settings(_variant(settings, rate, seed), task.name)
        job = Finetuning(settings, next(iter(begun), None), splits, folder)
        by_rate: dict[float, Results] = {}

        def error_at(rate: float) -> float:
            every = [
                job.train(_variant(job.settings, rate, seed), run, callbacks, evaluators)
                for seed, run in runs[rate].items()
            ]
            by_rate[rate] = summarise(every, job.main_score)
            _write_results(homes[rate], by_rate[rate])
            score = job.main_score.signed_score(mean_scores(by_rate[rate]))
            # A score of NaN is the worst, but it still beats a run that diverged.
            return min(-score, sys.float_info.max)

        if settings.learning_rates:
            best = best_rate(settings.learning_rates, 0, error_at)
            results = of_best_rate(by_rate, best, job.main_score.name)
        else:
            error_at(0)
            results = by_rate[0]
        _write_results(folder, results)
        if settings.data.test:
            results = results | {"test": job.test(folder)}
            _write_results(folder, results)
    job.say_results(results)
    say(f"The results, predictions and best model are in {folder}.")
    return results


def _variant(settings: FinetuneSettings, rate: float, seed: int) -> FinetuneSettings:
    """Returns the settings of one run among several. A `rate` of 0 means the config's own."""
    return with_values(settings, {"seed": seed} | ({"train.learning_rate": rate} if rate else {}))


def _runs_by_seed(settings: FinetuneSettings, folder: storage.Path) -> dict[int, RunFolder]:
    if RunFolder(folder).config if settings.repeats > 1 else run_layout.seed_folders(folder):
        RunFolder(folder).refuse("number of repeats")
    return {
        seed: RunFolder(folder / run_layout.seed_name(seed) if settings.repeats > 1 else folder)
        for seed in range(settings.seed, settings.seed + settings.repeats)
    }


def _first_test_file(begun: RunFolder | None, test_file: str) -> str:
    """Returns the one that the run began with. If that is gone, `test_file` is its new place."""
    first = begun.config["data"].get("test", "") if begun else test_file
    is_gone = first and not first.startswith(tfds.PREFIX) and not storage.path(first).exists()
    return test_file if is_gone else first


class Finetuning:
    """What the seeds and rates of one config share. `begun` is one of them that has a checkpoint.

    In `settings`, every value that the user left unset has been worked out.
    """

    def __init__(
        self,
        settings: FinetuneSettings,
        begun: RunFolder | None = None,
        splits: Splits | None = None,
        folder: storage.Path | None = None,
    ) -> None:
        data, task = settings.data, task_of(settings.task)
        kind, self._plugin = task.transformers_class, settings.task
        first_test = _first_test_file(begun, data.test)
        # The files come first, so that a wrong column does not wait for a model to load.
        self._splits = splits = splits or Splits.read(task, data, data.test, first_test)
        task.find_labels(splits.train, ())
        self.start = start = StartingPoint(settings, data.seq_len, kind, begun)
        if start.model:
            task.check_start(start.model)
        if not settings.init_from:
            say("No init_from is set, so the model starts from scratch.")
        self.tokenizer = start.tokenizer or train_tokenizer(map(task.text_of, splits.train), data)
        before = start.spec_for(task.name, kind)
        size = start.architecture(self.tokenizer)
        usual = max(min(start.usual_length(task.name), task.longest_window), SHORTEST_SEQUENCE)
        files = dataclasses.replace(data, seq_len=data.seq_len or usual)
        if count := task.negatives_to_mine(files):
            rows = with_mined_negatives(
                splits.train, count, files, start.model, folder, bool(begun)
            )
            splits = dataclasses.replace(splits, train=rows)
        resumed = begun.spec if begun else None
        self.data = Featurised(
            task, splits, files, self.tokenizer, size, before, start.trained_positions, resumed
        )
        self.main_score = self.data.main_score(settings.best_score)
        self.data.task.matched_label_names(splits.test)  # Refuses foreign labels now.
        self.settings = settings if begun else self._completed(settings, files.seq_len)
        # A later test file had no say in what is trained on, and the next resume must know that.
        self.settings = with_values(self.settings, {"data.test": first_test})

    def _completed(self, asked: FinetuneSettings, seq_len: int) -> FinetuneSettings:
        train = self.data.completed(asked.train, self.start.is_published)
        if train.steps != asked.train.steps and not (train.eval_every or asked.patience):
            train = dataclasses.replace(train, eval_every=self.data.evaluation_period(train))
        if asked.learning_rates:
            train = dataclasses.replace(train, learning_rate=asked.train.learning_rate)
        found = dataclasses.replace(asked, train=train, best_score=self.main_score.name)
        say_chosen(asked, found := with_values(found, {"data.seq_len": seq_len}))
        return found

    def train(
        self,
        settings: FinetuneSettings,
        home: RunFolder,
        callbacks: Sequence[Callback],
        evaluators: Sequence[Evaluator],
    ) -> Results:
        """Trains or resumes one seed at one learning rate."""
        seed, train, folder = settings.seed, settings.train, home.folder
        spec, sources = self.data.spec, {"data": self.data.fingerprint(seed)}
        hosts.require_same(sources, "the task's data")
        hosts.require_same(self.start.fingerprints, "the model at init_from")
        tuning = Tuning(self.data, train, settings.model.dropout, seed, home.attention(settings))
        trainer, steps = tuning.trainer, tuning.trainer.steps
        period = train.eval_every or tuning.steps_per_epoch
        dev = Evaluation("eval", period, lambda run: tuning.evaluate(run.state.params))
        evaluations = [dev, *as_hooks(evaluators, spec, self.tokenizer)]
        has_changed = home.check_schedule(settings, steps)
        sources |= self.start.fingerprints
        trainer.schedule = home.continued(trainer.schedule, has_changed)
        tracked_as = home.tracked_as(settings)
        write_config = home.config_writer(
            *(settings, spec, self.tokenizer, sources, trainer.schedule, trainer.is_fused),
            languages=languages_of(map(self.data.task.text_of, sample(self._splits.train, 1000))),
            tracked_as=tracked_as,
        )

        say(trainer.description)
        epochs = steps / tuning.steps_per_epoch
        say(f"Seed {seed}: {steps:,} steps of {train.batch_size}, {epochs:.2f} epochs.")
        run = tuning.run(functools.partial(self.starting_params, tuning, seed))
        # The steps after the last checkpoint recur exactly, unless the schedule has changed.
        trusted = (home.steps[-1] if has_changed else math.inf) if home.has_started else -1
        keeper = BestWeights(
            folder, dev, self.main_score, lambda: tuning.dev_loss, settings.patience, trusted
        )
        with home.undone_on_failure():
            saver = Checkpointing(run, folder, before_save=keeper.checkpoints.wait)
            saver.resume()
            dev.at_start = run.step == 0 and self.can_start_compete(tuning)
            hooks = [
                # Tidying comes first, so that another run's weights never lie under this config.
                FirstWrite(keeper.tidy, write_config, saver.open),
                *evaluations,
                keeper,
                Logging(evaluations, callbacks),
                saver,
                Profiling(folder, train.profile_steps),
                Tracking(settings, folder, tracked_as),
            ]
            loop.train(run, hooks)

        best = RunFolder(folder).checkpoint()
        if not tuning.predictions or best.step != steps:
            tuning.evaluate(trainer.shard(best.trees["params"]))
        scores = self.data.score(tuning.predictions)
        results: Results = {**scores, "step": best.step, "seed": seed, **self._splits.notes}
        first = next(iter(run.log.rows), {})
        if first.get("step") == 0:
            results["before"] = {
                k.removeprefix("eval/"): v for k, v in first.items() if k.startswith("eval/")
            }
        if reason := problem(self.data.task, self.data.eval, tuning.predictions, scores, steps):
            results["problem"] = reason
        hosts.on_leader(lambda: self._write(folder, results, tuning.predictions))
        return results

    def can_start_compete(self, tuning: Tuning) -> bool:
        """Returns whether the starting model can do the task already, and so may be the best."""
        keeps_head = self.start.keeps_task_head(tuning.trainer.model, self.data.spec)
        return keeps_head or self.data.task.works_untrained

    def starting_params(self, tuning: Tuning, seed: int) -> Params:
        model, spec = tuning.trainer.model, self.data.spec
        params = self.start.params(model, spec, self.tokenizer, seed)
        needs_scaling = spec.target_scale and self.start.keeps_task_head(model, spec)
        return tuning.calibrated(params) if needs_scaling else params

    def test(self, folder: storage.Path) -> dict[str, float]:
        """Scores the test data with the model that dev has chosen, which `folder` opens as."""
        predictor = Predictor(open_model(str(folder)), plugins=[self._plugin])
        task, examples = self.data.task, self._splits.test
        predictor.task = predictor.task.with_facts(is_run=True)
        predictions = predictor.predict(examples)
        predictor.task.say_truncated("A larger data.seq_len", "--config.data.truncation")
        file, rows = folder / TEST_PREDICTIONS_FILE, self._splits.test_rows
        hosts.on_leader(lambda: self._write_predictions(file, examples, predictions, rows))
        if not (scores := task.score(examples, predictions)):
            say(f"data.test has no labels to score. Its predictions are in {file.name}.")
        return scores

    def say_results(self, results: Results) -> None:
        examples = self._splits.test if results.get("test") else self.data.eval
        say_tables(self.data.task, results, examples)
        if not results["step"]:
            say(
                f"Training did not help: no step beat the starting model's {self.main_score.name}, "
                "so the starting model is kept."
            )

    def _write(self, folder: storage.Path, results: Results, predictions: Predictions) -> None:
        task, dev = self.data.task, self.data.eval
        self._write_predictions(folder / PREDICTIONS_FILE, dev, predictions, self._splits.eval_rows)
        if confusion := task.confusion(dev, predictions):
            storage.write_json(folder / CONFUSION_FILE, confusion)
        if official := task.official_predictions(dev, predictions):
            storage.write_json(folder / "predictions.json", official)
        storage.write_json(folder / run_layout.RESULTS_FILE, results)

    def _write_predictions(
        self, file: storage.Path, examples: Examples, predictions: Predictions, rows: Sequence[int]
    ) -> None:
        kept = self.data.task.stored_predictions(examples, predictions)
        lines = with_inputs(self.data.task, examples, kept, rows)
        storage.write_text(file, "".join(map(json_line, lines)))


def _write_results(folder: storage.Path, results: Results) -> None:
    hosts.on_leader(lambda: storage.write_json(folder / run_layout.RESULTS_FILE, results))
