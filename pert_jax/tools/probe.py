"""Fine-tunes a copy of the model during pretraining, and logs the task's dev scores."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator

from pert_jax.data.preparation import TASK_TEXTS
from pert_jax.errors import Diverged, InputError, Interrupted
from pert_jax.finetuning import results, seed_noise
from pert_jax.finetuning.splits import Splits
from pert_jax.finetuning.tasks import task_of
from pert_jax.finetuning.text_files import Text
from pert_jax.finetuning.tuning import Featurised, Tuning
from pert_jax.model.architecture import Architecture
from pert_jax.model.initialisation import inherited_params, initial_params
from pert_jax.model.model import Params
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.settings.pretraining import (
    PROBE_SOURCE,
    CorpusSettings,
    PretrainSettings,
    ProbeSettings,
)
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training import hosts, loop
from pert_jax.training.hooks import Evaluation
from pert_jax.training.metrics import Scores
from pert_jax.training.run import Run
from pert_jax.transfer.starting_point import StartingPoint

_HINT = "The probe's keys are --config.probe.data.KEY and --config.probe.train.KEY."


@contextlib.contextmanager
def with_hint(hint: str) -> Iterator[None]:
    """A task's messages name `finetune`'s keys, so `hint` says what they are called here."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{error} {hint}") from None


@dataclasses.dataclass(frozen=True)
class TaskProbe:
    """`pretrain` takes this as its `probe`."""

    settings: PretrainSettings

    def corpus_settings(self, corpus_folder: storage.Path) -> CorpusSettings:
        """Names a file of the training texts in place of `probe:train`. No dev text is in it."""
        data, probe = self.settings.data, self.settings.probe
        if PROBE_SOURCE not in dict(data.sources):
            return data
        if not probe.data.train:
            raise InputError(
                f"{PROBE_SOURCE} is the text of the probe's training file, and there is none. Give "
                "`train` --config.probe.task=TASK and --config.probe.data.train=FILE."
            )
        file = corpus_folder.with_name(TASK_TEXTS)
        hosts.on_leader(lambda: _write_texts(probe, file))
        if not data.mixture:
            return dataclasses.replace(data, source=str(file))
        mixture = ((str(file) if name == PROBE_SOURCE else name, x) for name, x in data.mixture)
        return dataclasses.replace(data, mixture=tuple(mixture))

    def evaluation(
        self, config: Architecture, tokenizer: Tokenizer, start: StartingPoint
    ) -> tuple[Evaluation, ProbeSettings]:
        hook = ProbeEvaluation(self.settings, config, tokenizer, start)
        return hook, hook.settings


@with_hint(_HINT)
def _write_texts(probe: ProbeSettings, file: storage.Path) -> None:
    task = task_of(probe.task)
    splits = Splits.read(task, dataclasses.replace(probe.data, max_train_examples=0))
    texts = [task.text_of(each) for each in splits.train]
    texts += [each.pair for each in splits.train if isinstance(each, Text) and each.pair]
    content = "".join(json.dumps({"text": text}) + "\n" for text in dict.fromkeys(texts))
    if not file.exists() or file.read_text() != content:  # A newer file would be prepared again.
        storage.write_text(file, content)


class ProbeEvaluation(Evaluation):
    """Every host takes part. Each time it uses the same seeds, so only the encoder differs.

    In `settings`, every value that the user left unset has been worked out.
    """

    def __init__(
        self,
        outer: PretrainSettings,
        config: Architecture,
        tokenizer: Tokenizer,
        start: StartingPoint,
    ) -> None:
        asked, seed = outer.probe, outer.seed
        super().__init__("probe", asked.every or outer.train.eval_every, self._fine_tune)
        trained_positions = max(outer.data.seq_len, start.trained_positions)
        with with_hint(_HINT):
            task = task_of(asked.task)
            splits = Splits.read(task, asked.data)
            seq_len = asked.data.seq_len or min(trained_positions, task.longest_window)
            config.check_length(seq_len)
            files = dataclasses.replace(asked.data, seq_len=seq_len)
            self._data = data = Featurised(task, splits, files, tokenizer, config, prefix="probe.")
            train = data.completed(asked.train, start.is_published)
            self.settings = dataclasses.replace(asked, data=files, train=train)
            train = dataclasses.replace(train, max_minutes=outer.train.max_minutes)
            seeds = range(seed, seed + asked.repeats)
            # The fused kernel may suit the run, and not the probe's dropout or length.
            attention = "plain" if outer.model.attention == "plain" else "auto"
            self._tunings = {x: Tuning(data, train, asked.dropout, x, attention) for x in seeds}
        self._score = data.main_score("")
        hosts.require_same(data.fingerprint(seed), "the probe's data")

    def conclusion(self, run: Run) -> str:
        """Says whether the task improved. If the last probe was cut short, it is done now."""
        if not (logged := run.log.rows):
            return ""
        name = self._score.name
        before, after = (
            [x for key, x in row.items() if key.startswith("probe/seed-")]
            for row in (logged[0], logged[-1])
        )
        if logged[0]["step"] or len(before) < 2:
            return (
                "To learn whether the task improved beyond seed noise, start a run with "
                "--config.eval_at_start=True and --config.probe.repeats=3 or more."
            )
        after = after or [x[name] for x in self._by_seed(run, len(self._tunings)).values()]
        if len(after) < 2:
            return "The task has too few scores after the run to be compared."
        gap = seed_noise.clear_gap(after, before)
        if gap is None:
            finding = "The difference is within seed noise. More probe.repeats may resolve it"
        else:
            is_better = (gap > 0) == self._score.higher_is_better
            finding = f"The task {'improved' if is_better else 'got worse'}, beyond seed noise"
        return (
            f"The task's dev {name} was {seed_noise.summary(before)} before, and is "
            f"{seed_noise.summary(after)} after, over {len(after)} seeds. {finding}."
        )

    def _fine_tune(self, run: Run) -> Scores:
        """Returns the first seed's scores, and at the start and the end every seed's main score."""
        is_compared = self.at_start and (run.step == 0 or run.is_finished)
        try:
            by_seed = self._by_seed(run, len(self._tunings) if is_compared else 1)
        except Interrupted:
            if run.step == 0:  # There is nothing to save, and the next start probes again.
                raise Interrupted(
                    "Interrupted in the first probe, which must end before training starts. Run "
                    "the same command, with more train.max_minutes if they ran out."
                ) from None
            run.stop_requested.set()  # Pretraining must save before it stops.
            return {}
        name = self._score.name
        seeds = {f"seed-{seed}/{name}": scores[name] for seed, scores in by_seed.items()}
        return next(iter(by_seed.values()), {}) | (seeds if len(seeds) > 1 else {})

    def _by_seed(self, run: Run, seeds: int) -> dict[int, Scores]:
        trained = run.trainer.unshard(run.state.params)
        tunings = list(self._tunings.items())[:seeds]
        try:
            return {seed: self._scores(tuning, seed, trained) for seed, tuning in tunings}
        except Diverged:
            say("The probe diverged, so it has no scores. Lower probe.train.learning_rate.")
            return {}

    def _scores(self, tuning: Tuning, seed: int, trained: Params) -> Scores:
        model = tuning.trainer.model
        say(f"Fine-tuning a copy for {tuning.trainer.steps:,} steps, with seed {seed}.")
        run = tuning.run(lambda: initial_params(model, seed, inherited_params(model, trained)))
        loop.train(run, [])
        scores = tuning.evaluate(run.state.params)
        data, steps = self._data, tuning.trainer.steps
        if problem := results.problem(data.task, data.eval, tuning.predictions, scores, steps):
            say(f"In this probe: {problem}")
        return scores
