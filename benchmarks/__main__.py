"""Measures pert_jax beside its peers, and prints a table. A ratio above 1 favours pert_jax.

  python -m benchmarks --data=DIR
  python -m benchmarks tpu cpu

docs/performance.md has the methods, and what DIR must hold.
"""

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import platform
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measuring import Folders
from pert_jax.data.workers import core_count
from pert_jax.errors import InputError
from pert_jax.runtime import allocator, command

_BENCHMARKS = {  # Each is imported only when it runs, since some need PyTorch and some libtpu.
    "tpu": ("tpu_cycles", "rows"),
    "cpu": ("cpu_step", "rows"),
    "pipeline": ("input_speed", "pipeline_rows"),
    "prepare": ("input_speed", "preparation_rows"),
    "formats": ("formats", "speed_rows"),
    "parquet-memory": ("formats", "memory_rows"),
    "large-store": ("formats", "store_rows"),
    "scaling": ("scaling", "rows"),
    "finetune": ("fine_tuning", "rows"),
    "defaults": ("defaults", "small_rows"),
    "defaults-six-layers": ("defaults", "six_layer_rows"),
    "adapt-batches": ("defaults", "adapting_rows"),
    "regress": ("fine_tuning", "regression_rows"),
    "mrpc": ("fine_tuning", "base_rows"),
    "embed-trainer": ("serving", "trainer_rows"),
    "int8": ("serving", "int8_rows"),
    "score-scales": ("messy_labels", "scale_rows"),
    "unbalanced": ("messy_labels", "unbalanced_rows"),
    "task-sizes": ("task_sizes", "rows"),
    "adapt": ("adapting", "tiny_rows"),
    "adapt-all-labels": ("adapting", "all_label_rows"),
    "adapt-six-layers": ("adapting", "six_layer_rows"),
    "adapt-mlm": ("adapting", "mlm_rows"),
    "new-vocabulary": ("new_vocabulary", "rows"),
    "distill": ("distilling", "equal_token_rows"),
    "distill-time": ("distilling", "equal_time_rows"),
    "order-score": ("word_order", "pretrained_rows"),
    "order-errors": ("word_order", "real_error_rows"),
    "order-base": ("word_order", "base_rows"),
    "corrector": ("word_order", "corrector_rows"),
    "recipe": ("time_to_loss", "rows"),
    "recipe-finetune": ("transfer", "rows"),
    "stage-steps": ("stage_steps", "rows"),
    "length-zh": ("full_length", "chinese_rows"),
    "length-en": ("full_length", "english_rows"),
    "main-job": ("main_job", "rows"),
    "ladder": ("ladder", "rows"),
    "newton-schulz": ("newton_schulz", "rows"),
    "growth": ("weight_growth", "rows"),
    "heads": ("head_width", "rows"),
    "modern-en": ("modern_recipe", "english_rows"),
    "modern-zh": ("modern_recipe", "chinese_rows"),
    "modern-long": ("modern_recipe", "long_rows"),
    "articles": ("modern_recipe", "article_rows"),
    "encode-long": ("long_inputs", "rows"),
    "bfloat16": ("precision", "rows"),
    "first-step": ("first_step", "rows"),
    "slices": ("slices", "rows"),
    "feeding": ("slices", "feeding_rows"),
    "guard": ("collapse_guard", "rows"),  # Last, since it reads the others' runs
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

    from pert_jax.training import hosts

    hosts.start("cpu")
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    versions = {name: installed.get(name) for name in ("jax", "torch", "transformers")}
    machine = {"python": platform.python_version(), "cores": core_count(), **versions}
    table = ["| Measure | pert_jax | Peer | Ratio |", "|---|---|---|---|"]
    for name in names:
        module, function = _BENCHMARKS[name]
        rows = list(getattr(importlib.import_module(f"benchmarks.{module}"), function)(folders))
        records = [dataclasses.asdict(row) | {"ratio": row.ratio} for row in rows]
        text = json.dumps({"machine": machine, "rows": records}, indent=2)
        (folders.work / f"{name}.json").write_text(text)
        table += map(str, rows)
    print("\n".join(table))


if __name__ == "__main__":
    command.run(main)
