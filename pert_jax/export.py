"""Write a model's weights and tokenizer for transformers, ONNX Runtime or plain Orbax.

pert-jax export runs/tiny my-pert
"""

import os
from collections.abc import Sequence

from pert_jax.runtime import command, storage
from pert_jax.runtime.console import say


def main(argv: Sequence[str]) -> None:
    parser = command.Parser("export", __doc__)
    parser.add_argument("model", metavar="MODEL", help="a run, an export, or a Hugging Face model")
    parser.add_argument("out", metavar="OUT", help="the folder to write")
    parser.add_argument("--step", type=int, help="of a run (default: latest or best)")
    formats = "hf (the default) is for transformers, and onnx adds onnx/model.onnx to that"
    parser.add_argument("--format", choices=("hf", "onnx", "orbax"), default="hf", help=formats)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in OUT")
    parser.add_argument("--int8", action="store_true", help="add onnx/model_quantized.onnx too")
    arguments = parser.parse_args(argv)
    if arguments.int8 and arguments.format != "onnx":
        parser.error("--int8 needs --format=onnx")
    os.environ["JAX_PLATFORMS"] = "cpu"  # A running job may hold the accelerator.
    say(f"Opening {arguments.model}.")

    from pert_jax.formats.exporting import export

    out = storage.path(arguments.out)
    export(
        arguments.model, arguments.step, out, arguments.format, arguments.overwrite, arguments.int8
    )


if __name__ == "__main__":
    command.run(main)
