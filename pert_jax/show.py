"""Show the first examples that training gets, and a trained model's answers.

  pert-jax show --config=tiny
  pert-jax show --workdir=runs/tiny

With --workdir, the run's own settings take the place of --config, which then only brings the code
of an objective of your own.
"""

import json
import sys
from collections.abc import Sequence

from pert_jax.runtime import command, storage
from pert_jax.runtime.console import say
from pert_jax.settings import loading, reference
from pert_jax.settings.overrides import check_names, override
from pert_jax.settings.pretraining import PretrainSettings


def main(argv: Sequence[str]) -> None:
    parser = command.Parser("show", __doc__, reference.help_text(PretrainSettings))
    parser.add_config("tiny, laptop, mini, base, large", required=False)
    parser.add_argument("--workdir", help="a pretraining run, whose answers to show too")
    parser.add_argument("--count", type=command.positive, default=5, help="examples (default: 5)")
    parser.add_argument("--json", action="store_true", help="print one JSON line per example")
    arguments, overrides = parser.parse_with_overrides(argv)
    if not arguments.config and not arguments.workdir:
        parser.error("give --config or --workdir")
    run = storage.path(arguments.workdir) if arguments.workdir else None
    if run:
        check_names(overrides, PretrainSettings())
    else:
        settings = loading.load(PretrainSettings, arguments.config, overrides)
    say(f"Finding the first examples of {arguments.workdir or arguments.config}.")

    from pert_jax.pretraining.examples import render
    from pert_jax.tools import showing

    if run:
        stored = showing.run_settings(run, loading.plugins_in(arguments.config))
        settings = override(stored, overrides)
    tokenizer, examples = showing.training_examples(settings, run, arguments.count)
    if arguments.json:
        for example in examples:
            print(json.dumps(example.as_json()))
    else:
        print(render(examples, tokenizer, sys.stdout))


if __name__ == "__main__":
    command.run(main)
