"""Tokenise a corpus ahead of time. The same command resumes.

  pert-jax prepare --config=base --config.data.source='wiki/*.jsonl.gz' --out=prepared

Then train with --config.data.source=prepared.
"""

import shlex
from collections.abc import Sequence

from pert_jax.runtime import command, storage
from pert_jax.runtime.console import say
from pert_jax.settings import loading, reference
from pert_jax.settings.pretraining import PretrainSettings


def main(argv: Sequence[str]) -> None:
    parser = command.Parser("prepare", __doc__, reference.help_text(PretrainSettings))
    parser.add_config("tiny, laptop, mini, base, large")
    parser.add_argument("--out", required=True, help="the folder to prepare into")
    parser.add_argument("--beam", metavar="OPTIONS", help="run on Apache Beam, with these options")
    arguments, overrides = parser.parse_with_overrides(argv)
    settings = loading.load(PretrainSettings, arguments.config, overrides)
    say(f"Preparing the corpus in {arguments.out}.")

    from pert_jax.data.workers import BeamCluster, Workers
    from pert_jax.tools.preparing import prepare_ahead

    cluster = None if arguments.beam is None else BeamCluster(shlex.split(arguments.beam))
    is_in_bucket = storage.is_remote(arguments.out) and storage.is_remote(settings.data.source)
    if cluster and not cluster.is_local and not is_in_bucket:
        say("The cluster's workers must see the corpus and --out at these same paths.")
    print(prepare_ahead(settings, storage.path(arguments.out), Workers(cluster=cluster)).summary())


if __name__ == "__main__":
    command.run(main)
