"""Write one self-contained HTML page about pretraining and fine-tuning runs.

pert-jax report runs/perlm runs/mlm runs/ner --out=report.html
"""

import os
from collections.abc import Sequence

from pert_jax.runtime import command, storage
from pert_jax.runtime.console import say
from pert_jax.settings import loading


def main(argv: Sequence[str]) -> None:
    parser = command.Parser("report", __doc__)
    parser.add_argument("folders", metavar="DIR", nargs="+", help="a run folder, finished or not")
    parser.add_argument("--out", required=True, help="the HTML file to write")
    parser.add_argument(
        "--config", action="append", default=[], help="brings the code of an objective of your own"
    )
    arguments = parser.parse_args(argv)
    os.environ["JAX_PLATFORMS"] = "cpu"  # A running job may hold the accelerator.
    plugins = loading.plugins_in(*arguments.config)
    say(f"Reading {', '.join(arguments.folders)}.")

    from pert_jax.tools.report import write_report

    folders, out = list(map(storage.path, arguments.folders)), storage.path(arguments.out)
    write_report(folders, out, plugins)


if __name__ == "__main__":
    command.run(main)
