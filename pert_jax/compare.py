"""Fine-tune any models on a suite of tasks, and print one table. The same command resumes.

  pert-jax compare runs/laptop google/bert_uncased_L-2_H-128_A-2 --suite=glue
  pert-jax compare runs/a runs/a@5000 --suite=my-tasks/ --config.data.max_train_examples=5000

A folder of your own is laid out as TASK/NAME/, such as ner/wnut17/train.conll beside dev.conll.
Each model gets the same search for a learning rate, and the same seeds. --config.KEY=VALUE sets a
key of `finetune` for every task.
"""

from collections.abc import Sequence

from pert_jax.runtime import allocator, command, storage
from pert_jax.runtime.console import say
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.overrides import check_names


def main(argv: Sequence[str]) -> None:
    allocator.tune_for_cpu()
    parser = command.Parser("compare", __doc__)
    parser.add_argument(
        "models", metavar="MODEL", nargs="+", help="a run, an export, or a Hugging Face model"
    )
    parser.add_argument("--suite", required=True, help="glue, pert-en, pert-zh, or a folder")
    parser.add_argument(
        "--seeds", type=command.positive, default=3, help="fine-tunings for each score (default: 3)"
    )
    parser.add_argument("--workdir", default="runs/compare", help="(default: runs/compare)")
    arguments, overrides = parser.parse_with_overrides(argv)
    check_names(overrides, FinetuneSettings())
    folder = storage.path(arguments.workdir)
    say(f"Comparing {', '.join(arguments.models)} on {arguments.suite}, in {folder}.")

    from pert_jax.tools.compare.running import compare

    print(compare(arguments.models, arguments.suite, arguments.seeds, overrides, folder), end="")


if __name__ == "__main__":
    command.run(main)
