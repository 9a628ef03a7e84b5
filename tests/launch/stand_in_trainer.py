"""Takes the trainer's place on a worker, and acts as the test's plan says.

The plan has a row for each start and an action for each worker: an exit code, "train" (until
SIGTERM, or until the file `finish` appears) "hang" (deaf to SIGTERM), or seconds and a message to
fail with after them.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path


def main():
    folder = Path(os.environ["STAND_IN_CLOUD"])
    worker = int(os.environ["HOSTNAME"].rpartition("-")[2])
    record = folder / f"starts_{worker}.jsonl"
    start = len(record.read_text().splitlines()) if record.exists() else 0
    plan = json.loads((folder / "cloud.json").read_text())["plan"]
    action = plan[min(start, len(plan) - 1)][worker]

    def save(*_):
        (folder / f"saved_{worker}").touch()
        os.write(2, b"saved\n")
        sys.exit(75)

    signal.signal(signal.SIGTERM, signal.SIG_IGN if action == "hang" else save)
    print(f"start {start} on worker {worker}", file=sys.stderr)
    with record.open("a") as file:
        print(json.dumps({"argv": sys.argv, "files": sorted(os.listdir())}), file=file)
    tracking = {name: x for name, x in os.environ.items() if name.startswith("WANDB_")}
    (folder / f"tracking_{worker}").write_text(json.dumps(tracking))
    if isinstance(action, list):
        time.sleep(action[0])
        sys.exit(action[1])
    if isinstance(action, int):
        sys.stderr.write(f"last words {action}")
        sys.exit(action)
    if worker == 1 and (folder / "progress").exists():
        print((folder / "progress").read_text(), file=sys.stderr)
    while not (folder / "finish").exists():
        time.sleep(0.05)
    print("finished", file=sys.stderr)


if __name__ == "__main__":
    main()
