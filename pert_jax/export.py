"""Write a model's weights and tokenizer for transformers, ONNX Runtime or plain Orbax.

pert-jax export runs/tiny my-pert
pert-jax export runs/base@50000 --push=USER/NAME --comparison=runs/compare
"""

import functools
import os
import re
from collections.abc import Sequence

from pert_jax.runtime import command, storage
from pert_jax.runtime.console import say


def main(argv: Sequence[str]) -> None:
    parser = command.Parser("export", __doc__)
    parser.add_argument("model", metavar="MODEL", help="a run, an export, or a Hugging Face model")
    parser.add_argument("out", metavar="OUT", nargs="?", help="the folder to write")
    parser.add_argument("--step", type=int, help="of a run (default: latest or best)")
    formats = "hf (the default) is for transformers, and onnx adds onnx/model.onnx to that"
    parser.add_argument("--format", choices=("hf", "onnx", "orbax"), default="hf", help=formats)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    parser.add_argument("--int8", action="store_true", help="add onnx/model_quantized.onnx too")
    parser.add_argument("--push", metavar="USER/NAME", help="upload it to the Hugging Face hub")
    parser.add_argument("--public", action="store_true", help="let anyone see what is pushed")
    parser.add_argument("--language", default="", help="for the card, such as en or de,fr")
    parser.add_argument("--comparison", metavar="DIR", help="put `compare`'s table on the card")
    arguments = parser.parse_intermixed_args(argv)
    languages = list(filter(None, arguments.language.split(",")))
    if not all(re.fullmatch(r"[a-z]{2,3}|multilingual", each) for each in languages):
        parser.error("--language takes ISO 639 codes, such as en or de,fr")
    if not (arguments.out or arguments.push):
        parser.error("name the folder OUT, or add --push")
    if arguments.public and not arguments.push:
        parser.error("--public needs --push")
    if arguments.push and arguments.format == "orbax":
        parser.error("--push needs --format=hf or --format=onnx")
    if arguments.int8 and arguments.format != "onnx":
        parser.error("--int8 needs --format=onnx")
    os.environ["JAX_PLATFORMS"] = "cpu"  # A running job may hold the accelerator.
    say(f"Opening {arguments.model}.")

    from pert_jax.formats.exporting import Export, export
    from pert_jax.formats.publishing import Destination

    comparison = destination = None
    if arguments.comparison:
        from pert_jax.tools.compare.running import table_for_card

        comparison = functools.partial(table_for_card, storage.path(arguments.comparison))
    if arguments.push:
        destination = Destination(arguments.push, arguments.public, arguments.overwrite)
    out = storage.path(arguments.out) if arguments.out else None
    options = arguments.format, arguments.overwrite, arguments.int8
    export(
        arguments.model, arguments.step, Export(out, *options, destination, languages, comparison)
    )


if __name__ == "__main__":
    command.run(main)
