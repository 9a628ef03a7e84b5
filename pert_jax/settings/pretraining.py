"""The keys of pretraining."""

import dataclasses
import os
from typing import Any

from pert_jax.errors import InputError
from pert_jax.runtime.run_layout import PRETRAINING
from pert_jax.settings.common import (
    ANNOUNCED,
    FREE,
    LONGEST_SEQUENCE,
    SHORTEST_SEQUENCE,
    Continued,
    Encoded,
    ModelSettings,
    Seeded,
    TokenizerSettings,
    TrainSettings,
)
from pert_jax.settings.finetuning import TaskPlan
from pert_jax.settings.keys import key
from pert_jax.settings.objectives import (
    MacSettings,
    MatchingSettings,
    MlmSettings,
    PerlmMlmSettings,
    PerlmSettings,
)
from pert_jax.settings.phases import parse_mixture, parse_phases, parse_stages

PROBE_SOURCE = "probe:train"


def _parse_files(name: str, value: Any) -> tuple[str, ...]:
    files = os.fspath(value).split(",") if isinstance(value, str | os.PathLike) else value
    if isinstance(files, list | tuple) and all(isinstance(x, str | os.PathLike) for x in files):
        return tuple(filter(None, map(os.fspath, files)))
    raise InputError(f"{name} is {value!r:.80}. Give paths, such as dev.tsv,test.tsv.")


@dataclasses.dataclass(frozen=True)
class CorpusSettings(Encoded, TokenizerSettings):
    source: str = key(
        "",
        "The corpus: a file, folder, glob, `tfds:NAME`, prepared folder, or `probe:train` for the "
        "probe's training texts. If empty, `train` makes a trial run",
        resume=FREE,
    )
    mixture: tuple[Any, ...] = key(
        (),
        "Several corpora and their shares of the tokens, in place of `data.source`, such as "
        "`\"(('domain/', 3), ('general/', 1))\"`",
        resume=FREE,
        parse=parse_mixture,
    )
    eval: str = key("", "A held-out corpus of your own, for the `eval/` scores", resume=FREE)
    seq_len: int = key(512, "Tokens per sequence", low=SHORTEST_SEQUENCE, high=LONGEST_SEQUENCE)
    text_field: str = key("text", "The field or column that holds a record's text", resume=FREE)
    word_separator: str = key("", "The separator between words in a pre-segmented corpus")
    eval_fraction: float = key(0.01, "The share of documents that is held out", high=0.5)
    deduplicate: str = key(
        "exact",
        "The copies of a document that are dropped. Unless it is `none`, no held-out document has "
        "a near copy in training",
        one_of=("exact", "near", "none"),
    )
    exclude: tuple[str, ...] = key(
        (),
        "Task files, folders or globs, such as `dev.tsv,test.tsv`. A document that shares a "
        "passage with one is dropped",
        resume=FREE,
        parse=_parse_files,
    )
    max_unk_rate: float = key(
        0.05, "Preparation stops if more of the tokens are `[UNK]`", high=1, resume=FREE
    )

    @property
    def sources(self) -> list[tuple[str, float]]:
        """Each corpus, with its share."""
        return list(self.mixture) or [(self.source, 1.0)] * bool(self.source)


@dataclasses.dataclass(frozen=True)
class PretrainRecipe(Continued, Seeded):
    """What the pretraining runs of a study share."""

    eval_rows: int = key(1024, "The most held-out sequences that are scored", low=1, resume=FREE)
    stages: str = key(
        "",
        "Short sequences first: `auto`, or `LENGTH:SHARE` pairs such as `32:0.2,128:0.6`",
        resume=ANNOUNCED,
    )
    phases: tuple[dict[str, Any], ...] = key(
        (),
        "A list of phases, each with its own `data.seq_len`, `data.mixture`, selection rates or "
        "`train.batch_size`",
        resume=ANNOUNCED,
        parse=parse_phases,
    )
    collapse_patience: int = key(
        50, "The steps of high loss that count as a collapse. 0 turns that check off", resume=FREE
    )
    max_rollbacks: int = key(
        3, "How often a run goes back from one collapse before it stops with exit 1", resume=FREE
    )
    data: CorpusSettings = CorpusSettings()
    model: ModelSettings = ModelSettings()
    perlm: PerlmSettings = PerlmSettings()
    mlm: MlmSettings = MlmSettings()
    perlm_mlm: PerlmMlmSettings = PerlmMlmSettings()
    matching: MatchingSettings = MatchingSettings()
    mac: MacSettings = MacSettings()
    train: TrainSettings = TrainSettings(learning_rate=1e-4)

    def __post_init__(self) -> None:
        if self.stages != "auto":
            parse_stages(self.stages)

    @property
    def phase_sources(self) -> list[str]:
        """The corpora that only some phases read."""
        names = (name for phase in self.phases for name, _ in phase.get("data.mixture", ()))
        return [name for name in dict.fromkeys(names) if name not in dict(self.data.sources)]


@dataclasses.dataclass(frozen=True)
class ProbeSettings(TaskPlan):
    task: Any = key(
        "classify",
        "With `probe.data.train`, a copy of the model is fine-tuned on this task at intervals, and "
        "its dev scores are logged as `probe/...`",
        takes_plugin=True,
    )
    every: int = key(0, "Steps between those fine-tunings. 0 means at each evaluation")
    repeats: int = key(
        1,
        "With `eval_at_start`, the seeds of the first and the last of them, which tell whether "
        "the task improved",
        low=1,
        high=100,
    )


@dataclasses.dataclass(frozen=True)
class PretrainSettings(PretrainRecipe):
    kind = PRETRAINING
    objective: Any = key(
        "perlm",
        "`perlm`, `mlm`, `perlm+mlm`, `mac`, `distill`, or in a config file an `Objective` of "
        "your own",
        takes_plugin=True,
    )
    branch_from: str = key(
        "",
        "`RUN@STEP`. The run starts as a copy of that one at that step, with its settings, its "
        "optimiser state and its place in the data",
        resume=FREE,
    )
    teacher: str = key("", "The model that `distill` follows", resume=FREE)
    rate_times_hidden: float = key(
        0.0,
        "If `train.learning_rate` is unset, the rate for a step of 4,096 tokens is this divided by "
        "the model's hidden size",
    )
    max_epochs: float = key(
        0.0,
        "Cuts a length that you did not set to this many passes over the corpus. 0 means no limit",
    )
    stop_at_chance: bool = key(
        True, "Saves and exits 1 if the model is at chance well past its warm-up", resume=FREE
    )
    eval_at_start: bool = key(
        False, "Evaluates at step 0 too, to show before and after", resume=FREE
    )
    probe: ProbeSettings = key(ProbeSettings(), "", resume=FREE)

    @property
    def has_probe(self) -> bool:
        return bool(self.probe.data.train) or PROBE_SOURCE in dict(self.data.sources)

    @property
    def problem(self) -> str | None:
        if not (self.train.steps or self.train.epochs):
            return "Set the length of the run, as train.steps or train.epochs."
        if {"rate_times_hidden", "train.learning_rate"} <= self.origin.own_keys and (
            self.rate_times_hidden and self.train.learning_rate is not None
        ):
            return "Set rate_times_hidden or train.learning_rate, not both."
        for phase in self.phases:
            if phase.get("data.seq_len", 0) > self.data.seq_len:
                return (
                    f"A phase has {phase['data.seq_len']} tokens, and data.seq_len is "
                    f"{self.data.seq_len}. Set data.seq_len to the longest, which is also the "
                    "length of the held-out scores."
                )
            if self.train.epochs and {"data.mixture", "train.batch_size"} & phase.keys():
                return "A phase sets the mixture or the batch, so give the length as train.steps."
        if self.teacher and self.objective != "distill":
            return "Only the objective distill has a teacher. Use --config=distill."
        if self.objective == "distill" and not self.teacher:
            return "distill needs a teacher. Add --config.teacher=MODEL."
        return None
