"""Pretrain an encoder on raw text. The same command resumes.

  pert-jax train --config=tiny
  pert-jax train --config=base --config.data.source=corpus/ --workdir=runs/base

With no data.source, it makes a short trial run and estimates the time for the full one.
"""

from collections.abc import Sequence
from typing import Any

from pert_jax.runtime import allocator, command, storage
from pert_jax.runtime.console import say
from pert_jax.settings import loading, reference
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.settings.resuming import settings_for


def main(argv: Sequence[str]) -> None:
    allocator.tune_for_cpu()
    parser = command.Parser("train", __doc__, reference.help_text(PretrainSettings))
    parser.add_config(
        "tiny, mini, base or large, each plain, :fast or :modern; laptop, adapt[:mlm] or distill"
    )
    parser.add_argument("--workdir", help="the run folder (default: runs/<config name>)")
    arguments, overrides = parser.parse_with_overrides(argv)
    folder = storage.path(arguments.workdir or loading.default_workdir(arguments.config))
    settings = settings_for((PretrainSettings,), arguments.config, overrides, folder)
    say(f"Starting {arguments.config}" + (f" in {folder}." if settings.data.sources else "."))
    train(settings, folder)


def train(
    settings: PretrainSettings,
    folder: storage.Path,
    callbacks: Sequence[Any] = (),
    evaluators: Sequence[Any] = (),
) -> dict[str, float]:
    """JAX is imported only here, so that --help and a bad flag do not wait for it."""
    if not settings.data.sources:
        from pert_jax.tools.trial import trial

        return trial(settings, callbacks)

    from pert_jax.pretrain import pretrain

    probe = None
    if settings.has_probe:
        from pert_jax.tools.probe import TaskProbe

        probe = TaskProbe(settings)
    return pretrain(settings, folder, callbacks, evaluators, probe)


if __name__ == "__main__":
    command.run(main)
