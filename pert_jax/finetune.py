"""Fine-tune a model on a task and score it. The same command resumes.

  pert-jax finetune --config=ner --config.init_from=runs/base \\
      --config.data.train=train.conll --config.data.eval=dev.conll
"""

import json
from collections.abc import Sequence

from pert_jax import command


def main(argv: Sequence[str]) -> None:
    parser = command.Parser("finetune", __doc__)
    parser.add_config("classify, ner, qa, word_order")
    parser.add_argument("--workdir", help="the run folder (default: runs/<config name>)")
    arguments, overrides = parser.parse_with_overrides(argv)

    from pert_jax import config, storage

    settings = config.load(config.FinetuneSettings, arguments.config, overrides)

    from pert_jax.workflows.finetuning import finetune

    workdir = arguments.workdir or f"runs/{config.config_name(arguments.config)}"
    if results := finetune(settings, storage.path(workdir)):
        print(json.dumps(results, ensure_ascii=False))


if __name__ == "__main__":
    command.run(main)
