"""Run a model on a file, and print one JSON line per input.

  echo 'Ada Lovelace lived in London.' | pert-jax predict dslim/bert-base-NER

A pretrained model scores and corrects word order, and an embedding model gives vectors.
If the inputs have labels, the scores follow on stderr. An option that is left out, other than
--encoding, --format and --header, has the value that the model was trained with.
"""

import argparse
import codecs
import sys
from collections.abc import Sequence
from typing import Any

from pert_jax.errors import InputError
from pert_jax.runtime import command, storage
from pert_jax.runtime.console import say
from pert_jax.runtime.spool import Spool
from pert_jax.settings.common import DTYPES
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.settings.keys import check, declared_keys, updated
from pert_jax.settings.loading import plugins_in


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is not True or False")
    return text.lower() == "true"


_PARSERS: dict[type, Any] = {type(None): _truth, int: command.positive, float: float, str: str}


def main(argv: Sequence[str]) -> None:
    parser = command.Parser("predict", __doc__)
    parser.add_argument(
        "model", metavar="MODEL", help="a run, an export or its ONNX file, or a Hugging Face model"
    )
    parser.add_argument(
        "file", metavar="FILE", nargs="?", help="a task file, or one input a line (default: stdin)"
    )
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="what it computes in")
    parser.add_argument("--config", help="brings the code of a task of your own")
    parser.add_argument("--out", help="a new .jsonl file, or .npy for embeddings (default: stdout)")
    options = {name: (key, value) for name, key, value in declared_keys(TaskOptions())}
    del options["negatives"], options["candidates"]  # They belong to training and to scoring.
    for name, (key, value) in options.items():
        parser.add_argument(f"--{name}", type=_PARSERS[type(value)], help=key.help.replace("`", ""))
    arguments = parser.parse_args(argv)
    if arguments.file is None and sys.stdin.isatty():
        parser.error("name a FILE, or pipe text in")

    out = storage.path(arguments.out) if arguments.out else None
    if out and (storage.is_remote(out) or out.exists() or not out.parent.is_dir()):
        raise InputError(f"--out must be a new file in a local folder, and {out} is not.")
    given = {k: x for k, x in vars(arguments).items() if k in options and x not in (None, "")}
    check(updated(TaskOptions(), given), "data.")
    say(f"Opening {arguments.model}.")

    from pert_jax.finetuning.predicting import as_array, as_lines, with_inputs
    from pert_jax.formats.opening import open_to_run
    from pert_jax.tools.order_repair import predictor_of

    model = open_to_run(arguments.model, None, arguments.dtype)
    predictor = predictor_of(model, given, plugins_in(arguments.config))
    examples = predictor.read(arguments.file or "-")
    lines = with_inputs(predictor.task, examples, predictor.stream(examples))
    if out is None:
        predictions = Spool(as_lines(lines, sys.stdout))
        sys.stdout.flush()
    else:
        with storage.writing(out) as file:  # The file appears only when it is whole.
            if out.suffix == ".npy":
                predictions = Spool(as_array(lines, file, len(examples)))
            else:
                text: Any = codecs.getwriter("utf-8")(file)
                predictions = Spool(as_lines(lines, text))
        say(f"Wrote {len(examples):,} rows to {out}.")
    predictor.say_truncated("--truncation")
    try:
        scores = predictor.score(examples, predictions)
    except InputError as error:  # The predictions are whole, whatever the file's labels are.
        say(f"There are no scores. {error}")
        return
    if scores:
        say("Scores: " + ", ".join(f"{name} {value:.4f}" for name, value in scores.items()))


if __name__ == "__main__":
    command.run(main)
