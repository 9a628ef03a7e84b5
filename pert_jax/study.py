"""Compare objectives with each other and with no pretraining, on your corpus and tasks.

  pert-jax study --config.data.source=corpus/ \\
      --config.ner.data.train=train.conll --config.ner.data.eval=dev.conll

The tasks are classify, ner, qa and word_order: name one or more. It pretrains each model for an
equal time, fine-tunes, prints the tables and writes a report. The same command resumes.

The shipped config has small models and trains on samples of the task files. With ner or word_order
it also pretrains five ablations, unless you add --config.ablations=''.
"""

from collections.abc import Sequence

from pert_jax.runtime import allocator, command, storage
from pert_jax.runtime.console import say
from pert_jax.settings import loading, reference
from pert_jax.settings.resuming import settings_for
from pert_jax.settings.study import StudySettings


def main(argv: Sequence[str]) -> None:
    allocator.tune_for_cpu()
    parser = command.Parser("study", __doc__, reference.help_text(StudySettings))
    parser.add_config("study, the default, or study:adapt", required=False)
    parser.add_argument("--workdir", help="the study's folder (default: runs/<config name>)")
    arguments, overrides = parser.parse_with_overrides(argv)
    name = arguments.config or "study"
    folder = storage.path(arguments.workdir or loading.default_workdir(name))
    settings = settings_for((StudySettings,), name, overrides, folder)
    say(f"Starting {name} in {folder}.")

    from pert_jax.tools.study.running import run_study

    print(run_study(settings, folder), end="")


if __name__ == "__main__":
    command.run(main)
