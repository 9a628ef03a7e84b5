"""Pretrain, fine-tune and export PERT encoders."""

import importlib
import importlib.metadata
from collections.abc import Sequence

from pert_jax.errors import InputError
from pert_jax.runtime import command

COMMANDS = (
    *("train", "prepare", "show", "export", "finetune"),
    *("evaluate", "predict", "plan", "report", "compare", "study"),
)


def dispatch(argv: Sequence[str]) -> None:
    name = argv[0] if argv else "--help"
    if name in COMMANDS:
        importlib.import_module(f"pert_jax.{name}").main(argv[1:])
    elif name == "--version":
        print(importlib.metadata.version("pert-jax"))
    elif name in ("-h", "--help"):
        print(f"usage: pert-jax COMMAND [--help]\n\n{__doc__}\n")
        for each in COMMANDS:
            summary = str(importlib.import_module(f"pert_jax.{each}").__doc__).splitlines()[0]
            print(f"  {each:10}{summary}")
    else:
        raise InputError(f"There is no command {name!r}. Use one of: {', '.join(COMMANDS)}.")


def main() -> None:
    command.run(dispatch)


if __name__ == "__main__":
    main()
