"""Run a fine-tuned model on a file, and print a JSON line an input.

  echo 'Ada Lovelace lived in London.' | pert-jax predict dslim/bert-base-NER

If the inputs have labels, the scores follow on stderr. An option that is left out, other than
--encoding, has the value that the model was trained with.
"""

import json
import sys
from collections.abc import Sequence

from pert_jax import command

_OPTIONS = {
    "encoding": "of a FILE that is not UTF-8, such as gb18030",
    "text_column": "the column that holds the text",
    "pair_column": "the column that holds a pair's second text",
    "label_column": "the column that holds the label",
    "scoring": "of answers: squad or cmrc",
}
_COUNTS = {
    "stride": "tokens from one window's start to the next",
    "max_question_tokens": "a longer question is cut",
    "max_answer_tokens": "the longest answer that is predicted",
    "n_best": "answers listed in a prediction",
}


def main(argv: Sequence[str]) -> None:
    parser = command.Parser("predict", __doc__)
    parser.add_argument("model", metavar="MODEL", help="a run, an export, or a Hugging Face model")
    parser.add_argument(
        "file",
        metavar="FILE",
        nargs="?",
        help="text, one input a line, or a task file (default: stdin)",
    )
    for name, meaning in _OPTIONS.items():
        parser.add_argument(f"--{name}", help=meaning)
    for name, meaning in _COUNTS.items():
        parser.add_argument(f"--{name}", type=command.positive, metavar="N", help=meaning)
    arguments = parser.parse_args(argv)
    if arguments.file is None and sys.stdin.isatty():
        parser.error("name a FILE, or pipe text in")

    from pert_jax.console import say
    from pert_jax.workflows.inference import Predictor
    from pert_jax.workflows.opening import open_model

    given = {name: value for name in _OPTIONS | _COUNTS if (value := getattr(arguments, name))}
    predictor = Predictor(open_model(arguments.model), given)
    examples = predictor.read(arguments.file or "-")
    predictions = predictor.predict(examples)
    for prediction in predictions:
        print(json.dumps(prediction, ensure_ascii=False))
    sys.stdout.flush()
    if scores := predictor.task.score(examples, predictions):
        say("Scores: " + ", ".join(f"{name} {value:.4f}" for name, value in scores.items()))


if __name__ == "__main__":
    command.run(main)
