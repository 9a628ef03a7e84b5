"""Measures pert_jax beside its peers, and prints a table. A ratio above 1 favours pert_jax.

  python -m benchmarks --data=DIR
  python -m benchmarks tpu cpu

docs/measurements.md has the results, the methods, and what DIR must hold.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import pkgutil
import platform
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measuring import Folders
from pert_jax.errors import InputError
from pert_jax.runtime import allocator, command

_BENCHMARKS = {  # Each is imported only when it runs, since some need PyTorch.
    "recipe": "time_to_loss:rows",
    "length-en": "full_length:english_rows",
    "length-zh": "full_length:chinese_rows",
    "modern-en": "modern_recipe:english_rows",
    "modern-zh": "modern_recipe:chinese_rows",
    "pairs": "pairs:rows",
    "laptop": "laptop:bert_tiny_rows",
    "laptop-pytorch": "laptop:pytorch_rows",
    "laptop-shuffling": "laptop:shuffling_rows",
    "laptop-zh": "laptop:chinese_rows",
    "laptop-zh-long": "laptop:long_chinese_rows",
    "schedules": "schedules:rows",
    "adapt": "adapting:tiny_rows",
    "adapt-six-layers": "adapting:six_layer_rows",
    "adapt-batches": "defaults:adapting_rows",
    "distill": "distilling:equal_token_rows",
    "distill-time": "distilling:equal_time_rows",
    "finetune": "fine_tuning:rows",
    "regress": "fine_tuning:regression_rows",
    "mrpc": "fine_tuning:base_rows",
    "defaults": "defaults:small_rows",
    "defaults-six-layers": "defaults:six_layer_rows",
    "embed-trainer": "serving:trainer_rows",
    "negatives": "search:negative_rows",
    "search-scifact": "search_gain:scifact_rows",
    "search-nfcorpus": "search_gain:nfcorpus_rows",
    "search-steps": "search:step_rows",
    "search-memory": "search:memory_rows",
    "order-score": "word_order:pretrained_rows",
    "corrector": "word_order:corrector_rows",
    "int8": "serving:int8_rows",
    "cpu": "cpu_speed:step_rows",
    "encode-long": "cpu_speed:long_input_rows",
    "pipeline": "input_speed:pipeline_rows",
    "feeding": "input_speed:feeding_rows",
    "prepare": "input_speed:preparation_rows",
    "cleaning": "cleaning:rows",
    "cleaning-large": "cleaning:larger_rows",
    "tpu": "estimates:cycle_rows",
    "slices": "estimates:slice_rows",
}
_WITHOUT_DATA = {"tpu", "cpu", "slices"}


def main(argv: Sequence[str]) -> None:
    allocator.tune_for_cpu()
    parser = argparse.ArgumentParser(
        "python -m benchmarks", None, __doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"of {', '.join(_BENCHMARKS)} (default: all)")
    parser.add_argument("--data", type=Path, help="the public corpora and task sets")
    parser.add_argument(
        "--out", type=Path, default="runs/benchmarks", help="for runs, and a NAME.json for each"
    )
    arguments = parser.parse_args(argv)
    names = arguments.names or list(_BENCHMARKS)
    if unknown := set(names) - set(_BENCHMARKS):
        raise InputError(f"There is no benchmark {min(unknown)}. See --help.")
    if set(names) - _WITHOUT_DATA and not (arguments.data and arguments.data.is_dir()):
        raise InputError(
            "Name the data folder with --data=DIR. Only tpu, cpu and slices need none."
        )
    folders = Folders(Path(arguments.data or "").resolve(), arguments.out.resolve())
    folders.work.mkdir(parents=True, exist_ok=True)

    # These start threads, so they must follow the allocator's setting.
    from pert_jax.data.workers import core_count
    from pert_jax.training import hosts

    hosts.start("cpu")
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    versions = {name: installed.get(name) for name in ("jax", "torch", "transformers")}
    machine = {"python": platform.python_version(), "cores": core_count(), **versions}
    table = ["| Measure | pert_jax | Peer | Ratio |", "|---|---|---|---|"]
    for name in names:
        rows = list(pkgutil.resolve_name(f"benchmarks.{_BENCHMARKS[name]}")(folders))
        records = [dataclasses.asdict(row) | {"ratio": row.ratio} for row in rows]
        text = json.dumps({"machine": machine, "rows": records}, indent=2)
        (folders.work / f"{name}.json").write_text(text)
        table += map(str, rows)
    print("\n".join(table))


if __name__ == "__main__":
    command.run(main)
