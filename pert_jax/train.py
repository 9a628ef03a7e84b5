"""Pretrain an encoder on raw text. The same command resumes.

  pert-jax train --config=tiny
  pert-jax train --config=base --config.data.source=corpus/ --workdir=runs/base

With no data.source, it makes a short trial run and estimates the time for the full one.
"""

from collections.abc import Sequence

from pert_jax import command


def main(argv: Sequence[str]) -> None:
    parser = command.Parser("train", __doc__)
    parser.add_config("tiny, mini, base, large; add :fast for the fast recipe")
    parser.add_argument("--workdir", help="the run folder (default: runs/<config name>)")
    arguments, overrides = parser.parse_with_overrides(argv)

    from pert_jax import config, storage

    settings = config.load(config.PretrainSettings, arguments.config, overrides)

    from pert_jax.workflows import pretraining

    if settings.data.source:
        workdir = arguments.workdir or f"runs/{config.config_name(arguments.config)}"
        pretraining.pretrain(settings, storage.path(workdir))
    else:
        pretraining.trial(settings)


if __name__ == "__main__":
    command.run(main)
