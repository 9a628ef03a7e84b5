"""Fine-tune a model on a task and score it. The same command resumes.

  pert-jax finetune --config=ner --config.init_from=runs/base \\
      --config.data.train=train.conll --config.data.eval=dev.conll
"""

import json
from collections.abc import Sequence

from pert_jax.runtime import allocator, command, storage
from pert_jax.runtime.console import say
from pert_jax.settings import loading, reference
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.resuming import settings_for


def main(argv: Sequence[str]) -> None:
    allocator.tune_for_cpu()
    parser = command.Parser("finetune", __doc__, reference.help_text(FinetuneSettings))
    parser.add_config("classify, regress, multilabel, ner, qa, word_order, embed, rerank")
    parser.add_argument("--workdir", help="the run folder (default: runs/<config name>)")
    arguments, overrides = parser.parse_with_overrides(argv)
    folder = storage.path(arguments.workdir or loading.default_workdir(arguments.config))
    settings = settings_for((FinetuneSettings,), arguments.config, overrides, folder)
    say(f"Starting {arguments.config} in {folder}.")

    from pert_jax.finetuning.results import require_learning
    from pert_jax.finetuning.run import finetune
    from pert_jax.training import hosts

    results = finetune(settings, folder)
    if hosts.is_leader():
        print(json.dumps(results, ensure_ascii=False))
    require_learning(results)


if __name__ == "__main__":
    command.run(main)
