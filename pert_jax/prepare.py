"""Tokenise a corpus ahead of time. The same command resumes.

  pert-jax prepare --config=base --config.data.source='wiki/*.jsonl.gz' --out=prepared

Then train with --config.data.source=prepared.
"""

from collections.abc import Sequence

from pert_jax import command


def main(argv: Sequence[str]) -> None:
    parser = command.Parser("prepare", __doc__)
    parser.add_config("tiny, mini, base, large")
    parser.add_argument("--out", required=True, help="the folder to prepare into")
    arguments, overrides = parser.parse_with_overrides(argv)

    from pert_jax import config, storage
    from pert_jax.workflows import corpora

    settings = config.load(config.PretrainSettings, arguments.config, overrides)
    print(corpora.prepare_ahead(settings, storage.path(arguments.out)))


if __name__ == "__main__":
    command.run(main)
