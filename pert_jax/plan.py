"""Estimate a run's tokens, FLOPs, memory and days on a TPU slice or on GPUs, without them.

  pert-jax plan --config=base:fast --tpu=v5litepod-16
  pert-jax plan --config=base:modern --gpu=h100-8

With the TPU compiler (`pip install 'jax[tpu]'`, on Linux x86-64) it compiles the real step.
Without it, it answers by arithmetic.
"""

import json
import os
from collections.abc import Sequence

from pert_jax.runtime import command
from pert_jax.runtime.console import say
from pert_jax.settings import loading, reference
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training.hardware import Slice


def main(argv: Sequence[str]) -> None:
    parser = command.Parser("plan", __doc__, reference.help_text(PretrainSettings))
    parser.add_config("tiny, mini, base, large; each plain, :fast or :modern")
    hardware = parser.add_mutually_exclusive_group(required=True)
    hardware.add_argument("--tpu", help="such as v4-8, v5litepod-16, v5p-8 or v6e-8")
    hardware.add_argument("--gpu", help="such as a100-1, a100-80gb-4 or h100-8")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments, overrides = parser.parse_with_overrides(argv)
    os.environ["JAX_PLATFORMS"] = "cpu"  # A running job may hold the accelerator.
    settings = loading.load(PretrainSettings, arguments.config, overrides)
    chips = Slice.named(arguments.tpu or arguments.gpu)
    say(f"Planning {arguments.config} on {chips.name}.")

    from pert_jax.tools.plan import planning

    found = planning.plan(settings, chips.name)
    print(json.dumps(found) if arguments.json else planning.render(found))


if __name__ == "__main__":
    command.run(main)
