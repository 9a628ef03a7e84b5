"""Compare PerLM with MLM and with no pretraining, on your corpus and tasks.

  pert-jax study --config.data.source=corpus/ \\
      --config.ner.data.train=train.conll --config.ner.data.eval=dev.conll

The tasks are classify, ner, qa and word_order: name one or more. It pretrains each model at an
equal budget, fine-tunes, prints the tables and writes a report. The same command resumes.

The shipped config has small models and trains on samples of the task files. With ner or word_order
it also pretrains five ablations, unless you add --config.ablations=''.
"""

from collections.abc import Sequence

from pert_jax import command


def main(argv: Sequence[str]) -> None:
    parser = command.Parser("study", __doc__)
    parser.add_config("study, the default", required=False)
    parser.add_argument("--workdir", help="the study's folder (default: runs/<config name>)")
    arguments, overrides = parser.parse_with_overrides(argv)

    from pert_jax import config, storage

    name = arguments.config or "study"
    settings = config.load(config.StudySettings, name, overrides)

    from pert_jax.studies.running import run_study

    workdir = arguments.workdir or f"runs/{config.config_name(name)}"
    print(run_study(settings, storage.path(workdir)), end="")


if __name__ == "__main__":
    command.run(main)
