"""Times base's step on a GPU or a TPU beside its peers, and then trains for the time that is left.

  python -m benchmarks.accelerator prepare corpus/ input.npz    # anywhere; it needs TensorFlow
  python -m benchmarks.accelerator run input.npz                # no TensorFlow and no network

`run` uses all the devices of one host. Both take --config=NAME and --config.KEY=VALUE.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

from pert_jax.runtime import allocator, command
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.pretraining import PretrainSettings

# The plain step keeps more activations than ours, and must fit a 16 GB chip too.
_MICROBATCH = {"train.microbatch_size": 16}
_PERLM = {"objective": "perlm"}  # The plain step and the stored batches have no masks.


def main(argv: Sequence[str]) -> None:
    allocator.tune_for_cpu()
    started = time.monotonic()
    parser = command.Parser("", __doc__)
    parser.prog = "python -m benchmarks.accelerator"
    verbs = parser.add_subparsers(dest="verb", required=True, parser_class=argparse.ArgumentParser)
    prepare, run = (verbs.add_parser(verb, allow_abbrev=False) for verb in ("prepare", "run"))
    prepare.add_argument("source", help="a corpus, as for data.source")
    prepare.add_argument("--tokens", type=command.positive, default=12_000_000, help="to store")
    run.add_argument("--seconds", type=command.positive, default=540, help="for the whole command")
    run.add_argument("--most-steps", type=command.positive, default=2**30, help="of training")
    for verb in (prepare, run):
        verb.add_argument("input", type=Path, help="the file of batches")
        verb.add_argument("--config", default="base", help="its variants are timed too")
    arguments, overrides = parser.parse_with_overrides(argv)

    from benchmarks.accelerator import stored_batches, timing, training

    paper, fast = (
        load_settings(PretrainSettings, name, {**_MICROBATCH, **_PERLM, **overrides})
        for name in (arguments.config, f"{arguments.config}:fast")
    )
    if arguments.verb == "prepare":
        stored_batches.write(fast, arguments.source, arguments.tokens, arguments.input)
        return
    stored = stored_batches.StoredBatches(arguments.input, fast)
    modern = load_settings(PretrainSettings, f"{arguments.config}:modern", overrides)
    recipes = {
        arguments.config: paper,
        f"{arguments.config}:modern": modern,
        f"{arguments.config}:fast": fast,
    }
    timed = timing.time_steps(recipes, stored.vocab_size, arguments.seconds)
    print(timed.table, flush=True)
    print(training.train(timed, stored, started + arguments.seconds, arguments.most_steps))


if __name__ == "__main__":
    command.run(main)
