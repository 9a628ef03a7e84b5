"""Estimate a run's tokens, FLOPs, memory and days on a TPU slice or on GPUs, without them.

  pert-jax plan --config=base:fast --tpu=v5litepod-16
  pert-jax plan --config=base:modern --gpu=h100-8

With the TPU compiler (`pip install 'jax[tpu]'`, on Linux x86-64) it compiles the real step.
Without it, it answers by arithmetic.
"""

import json
import os
from collections.abc import Sequence
from typing import Any

from pert_jax.runtime import command
from pert_jax.runtime.console import duration, say
from pert_jax.settings import loading, reference
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training.hardware import Slice

_MEMORY_ERROR = 0.3  # The arithmetic has differed from the compiler by at most this share.
_METHODS = {
    "compiler": "These are the TPU compiler's estimates, not measurements. The times leave out "
    "evaluation and saving.",
    "arithmetic": "These are estimates by arithmetic, because the TPU compiler is not installed "
    "(on Linux x86-64: pip install 'jax[tpu]'). The times assume the utilisation that the compiler "
    "estimated for base on this chip, which a smaller model will not reach. Memory may be off by "
    f"{_MEMORY_ERROR:.0%}, so a close fit is uncertain.",
    "gpu": "These are estimates by arithmetic, at a utilisation that is assumed and has not been "
    "measured on a GPU. A trial run (`train` with no data.source) measures yours. JAX takes "
    "three quarters of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION is higher.",
}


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

    from pert_jax.tools.plan.planning import plan

    found = plan(settings, chips.name)
    print(json.dumps(found) if arguments.json else _render(found, chips))


def _render(found: dict[str, Any], chips: Slice) -> str:
    lines = {"Model": found["model"], "Slice": f"{found['tpu']}, {found['chips']} chips"}
    for number, phase in enumerate(found["stages"], 1):
        title = f"Phase {number}" if len(found["stages"]) > 1 else "Step"
        lines[title] = _render_phase(phase)
    if found["total_tokens"]:
        lines["Budget"] = f"{found['total_tokens']:,} tokens, {found['total_flops']:.3g} FLOPs"
        if tokens := found["corpus_tokens"]:
            epochs = found["total_tokens"] / tokens
            lines["Corpus"] = f"about {tokens:,} tokens: {epochs:,.1f} epochs"
        lines["Rate"] = f"{found['learning_rate']:g}"
    used, capacity = found["hbm_bytes"], found["hbm_usable_bytes"]
    verdict = "fits" if found["fits"] else "DOES NOT FIT"
    if found["method"] == "arithmetic" and abs(used / capacity - 1) < _MEMORY_ERROR:
        verdict += ", but it is too close to be sure"
    lines["Memory"] = f"{used / 2**30:.2f} of {capacity / 2**30:.0f} GiB per chip: {verdict}"
    if days := found["estimated_days"]:
        lines["Whole run"] = f"{duration(days * 86400)} (estimate)"
    if needed := found["cores_needed_per_chip"]:
        verdict = "keep up" if needed <= found["cores_per_chip"] else "CANNOT KEEP UP"
        cores = f"about {needed:.2g} of the host's {found['cores_per_chip']} cores per chip"
        lines["Input"] = f"{cores}: they {verdict}"
    notes = list(filter(None, [found["length_note"], found["padding_note"]]))
    notes.append(_METHODS[found["method"] if chips.chip.generation else "gpu"])
    if changes := found["settings_that_fit"]:
        flags = " ".join(f"--config.{name}={value}" for name, value in changes.items())
        notes.append(f"It fits, with the same batch and results, if you add: {flags}")
    elif not found["fits"]:
        notes.append("No accumulation, rematerialisation or FSDP setting fits. Use a larger slice.")
    return "\n".join([*(f"{name:13}{value}" for name, value in lines.items()), "", *notes])


def _render_phase(phase: dict[str, Any]) -> str:
    text = f"{phase['steps']:,} steps of " if phase["steps"] else ""
    text += f"{phase['batch_size']:,} x {phase['seq_len']} tokens"
    if phase["accumulation_steps"] > 1:
        text += f" with {phase['accumulation_steps']} accumulation steps"
    text += f", {phase['flops_per_step'] / 1e12:,.3g} TFLOP"
    if seconds := phase["estimated_step_seconds"]:
        text += f", {seconds * 1000:,.1f} ms at {phase['estimated_mfu']:.0%} utilisation"
        text += f", of which {phase['communication_seconds'] * 1000:,.1f} ms is communication"
    return text


if __name__ == "__main__":
    command.run(main)
