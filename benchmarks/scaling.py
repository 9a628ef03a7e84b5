"""Ten times the corpus and ten times the steps, each against itself.

The small run is the peer, and its time is multiplied by ten. So 1 is linear time or equal memory.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import Folders, Row, overrides

_SMALL_MODEL = {"model.layers": 1, "model.hidden": 16, "model.heads": 2, "train.batch_size": 8}
# A child's peak memory starts from its parent's, so a small process stands between.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def rows(folders: Folders) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        preparing, training = [], []
        for times in (1, 10):
            text = Path(scratch, f"text-{times}")
            text.mkdir()
            for copy in range(times):
                (text / str(copy)).symlink_to(folders.corpus("en").resolve())
            keys = {"data.source": text, "data.tokenizer": folders.vocabulary("en")}
            preparing.append(
                timed_command("prepare", "--config=base", f"--out={text}.out", *overrides(keys))
            )
        for times in (1, 10):
            keys = {"data.source": Path(scratch, "text-1.out")}
            length = overrides({"train.steps": 500 * times, "eval_rows": 8, **_SMALL_MODEL, **keys})
            length += overrides({"objective": "perlm", "stop_at_chance": False})
            training.append(
                timed_command("train", "--config=tiny", f"--workdir={scratch}/{times}", *length)
            )
    for what, (small, large) in (("corpus", preparing), ("steps", training)):
        yield Row(f"Ten times the {what}: time", "s", large[0], 10 * small[0])
        yield Row(f"Ten times the {what}: peak memory", "MB", large[1], small[1])


def timed_command(*arguments: str) -> tuple[float, float]:
    """Seconds, and the megabytes of the largest process."""
    started = time.perf_counter()
    command = [sys.executable, "-c", _PEAK, sys.executable, "-m", "pert_jax", *arguments]
    kilobytes = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return time.perf_counter() - started, kilobytes / 1000
