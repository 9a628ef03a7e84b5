"""Score a model on a corpus or a labelled file, with no training, and print one JSON object.

  pert-jax evaluate runs/base new-text.txt --step=5000
  pert-jax evaluate runs/ner test.conll
  pert-jax evaluate runs/search scifact/ --reranker=runs/rerank
  pert-jax evaluate my-tagger/onnx/model_quantized.onnx test.conll

The model's own settings apply, and --config.KEY=VALUE overrides one. A pretrained model is scored
by its objective on up to 10,000 sequences (eval_rows), whose corruption is always the same.
"""

import json
from collections.abc import Sequence

from pert_jax.runtime import allocator, command
from pert_jax.runtime.console import say
from pert_jax.settings.common import DTYPES
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.loading import plugins_in
from pert_jax.settings.overrides import check_names
from pert_jax.settings.pretraining import PretrainSettings


def main(argv: Sequence[str]) -> None:
    allocator.tune_for_cpu()
    parser = command.Parser("evaluate", __doc__)
    parser.add_argument(
        "model", metavar="MODEL", help="a run, an export or its ONNX file, or a Hugging Face model"
    )
    parser.add_argument("file", metavar="FILE", help="a corpus, or a task file with labels")
    parser.add_argument("--step", type=int, help="of a run (default: latest or best)")
    parser.add_argument("--reranker", metavar="MODEL", help="orders what an embedding model finds")
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="what it computes in")
    parser.add_argument("--config", help="brings the code of an objective or a task of your own")
    arguments, overrides = parser.parse_with_overrides(argv)
    check_names(overrides, PretrainSettings(), FinetuneSettings())
    say(f"Opening {arguments.model}.")

    from pert_jax.formats.opening import open_to_run
    from pert_jax.tools.scoring import scores_on

    model = open_to_run(arguments.model, arguments.step, arguments.dtype)
    reranker = (
        open_to_run(arguments.reranker, None, arguments.dtype) if arguments.reranker else None
    )
    scores = scores_on(model, arguments.file, overrides, plugins_in(arguments.config), reranker)
    print(json.dumps(scores, ensure_ascii=False))


if __name__ == "__main__":
    command.run(main)
