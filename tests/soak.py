"""One run on two hosts takes random faults, and must end with the weights of an undisturbed run.

  make soak

The run is in a stand-in bucket. This script takes the launcher's part: when a host exits, it ends
the other and starts both again. The seed fixes the faults and their order, and the machine's speed
decides the exact moments. It needs Linux.
"""

import argparse
import itertools
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from compiler_flags import QUICK_COMPILATION
from stand_in_bucket import Bucket
from toy_runs import ROOT, Toy, metrics, weights

PATIENCE_SECONDS = 10  # For a failing bucket, in place of ten minutes
CHECKPOINT_EVERY, STEPS_PER_FAULT = 20, 60
HOST = """
import time
from pert_jax.__main__ import main
from pert_jax.runtime import locks
from pert_jax.training import loop
locks.RENEW_SECONDS = 0.5  # So that a start after a kill waits 3 seconds, and not 30
start_step = loop._start_step
loop._start_step = lambda *arguments: time.sleep({pause}) or start_step(*arguments)
main()
"""
# Seconds before each step, so that even a fast machine meets every fault before the run ends
PAUSES = {"disturbed": 0.1, "undisturbed": 0}


class Soak:
    def __init__(self, bucket, home, steps, seed):
        self.bucket, self.home, self.rng = bucket, home, random.Random(seed)
        self.toy, self.steps, self.hosts, self.readers = Toy(home), steps, [], []
        self.output = []  # Of the present start

    def start(self, name):
        keys = {"train__steps": self.steps, "train__checkpoint_every": CHECKPOINT_EVERY}
        keys |= {"train__log_every": 5, "train__eval_every": 200, "train__fsdp": True}
        command = [sys.executable, "-c", HOST.format(pause=PAUSES[name])]
        command += self.toy.train(f"gs://bucket/{name}", model__layers=1, **keys)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        environment = os.environ | self.bucket.environment()
        environment |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
        environment |= {"PERT_JAX_BUCKET_SECONDS": str(PATIENCE_SECONDS), "JAX_PLATFORMS": "cpu"}
        environment |= {"PYTHONPATH": str(ROOT), "TMPDIR": str(self.home)}
        environment |= {"XLA_FLAGS": QUICK_COMPILATION}
        self.name, self.output = name, []
        self.hosts = [
            subprocess.Popen(
                command,
                env=environment | {"JAX_PROCESS_ID": str(index)},
                stdout=subprocess.PIPE,  # A file would be subject to the full disk.
                stderr=subprocess.STDOUT,
                text=True,
            )
            for index in range(2)
        ]
        self.readers = [
            threading.Thread(target=self.output.extend, args=[x.stdout]) for x in self.hosts
        ]
        for reader in self.readers:
            reader.start()

    def end(self, grace=120):
        """The exit codes. A host that outlives the other by `grace` seconds is killed."""
        self.wait_until(lambda: False, may_exit=True)
        deadline = time.monotonic() + grace
        while any(host.poll() is None for host in self.hosts) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.kill_all()
        return [host.returncode for host in self.hosts]

    def kill_all(self):
        for host, reader in zip(self.hosts, self.readers, strict=True):
            host.kill()
            host.wait()
            reader.join()

    def check(self, condition, what):
        if not condition:
            self.kill_all()
            sys.exit("".join([*self.output, f"\nFAILED: {what}"]))

    def wait_until(self, condition, may_exit=False):
        last, since = self.saved(), time.monotonic()
        while not condition():
            if any(host.poll() is not None for host in self.hosts):
                return self.check(may_exit, f"a host exited: {[x.poll() for x in self.hosts]}")
            if self.saved() != last:
                last, since = self.saved(), time.monotonic()
            self.check(time.monotonic() < since + 300, "the run hangs")
            time.sleep(0.02)
        return None

    def saved(self):
        names = self.bucket.contents(f"{self.name}/checkpoints/")
        steps = (name.split("/")[2] for name in names if name.endswith("commit_success.txt"))
        return sorted(int(step) for step in steps if step.isdecimal())

    def await_a_checkpoint(self):
        before = set(self.saved())
        self.wait_until(lambda: set(self.saved()) - before and len(self.saved()) > 1)

    def restart(self, is_expected, grace=120):
        codes = self.end(grace)
        self.check(is_expected(codes), f"the exit codes are {codes}")
        self.bucket.fails = self.bucket.loses_answer = lambda *_: False
        self.start(self.name)
        return f"exits {codes}"

    def kill(self, index):
        self.hosts[index].kill()
        return self.restart(all, grace=3)

    def sigterm(self):
        self.rng.choice(self.hosts).send_signal(signal.SIGTERM)
        return self.restart(lambda codes: codes == [75, 75])

    def full_disk(self):
        """A limit on file size fails writes as a full disk does, and needs no privileges."""
        for host in self.hosts:
            resource.prlimit(host.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        return self.restart(lambda codes: codes == [1, 1])

    def damaged_checkpoint(self):
        self.kill_all()
        files = self.bucket.contents(f"{self.name}/checkpoints/{self.saved()[-1]}/")
        name = max(files, key=lambda name: len(files[name]))
        content = bytearray(files[name])
        content[int(self.rng.random() * len(content))] ^= 1 << self.rng.randrange(8)
        self.bucket.put(name, content)
        self.start(self.name)
        self.wait_until(lambda: any("is set aside" in line for line in self.output))
        return "set aside"

    def passing_trouble(self, kind):
        until, count = time.monotonic() + self.rng.uniform(1, 3), itertools.count()

        def is_on(*_):
            return time.monotonic() < until

        if kind == "errors":
            self.bucket.fails = is_on
        elif kind == "stall":
            self.bucket.fails = lambda *_: time.sleep(max(until - time.monotonic(), 0))
        else:
            self.bucket.loses_answer = lambda *_: is_on() and next(count) % 2
        self.wait_until(lambda: not is_on())
        return "went on"

    def long_outage(self, is_stall):
        self.bucket.fails = lambda *_: time.sleep(2 * PATIENCE_SECONDS * is_stall) or not is_stall
        return self.restart(lambda codes: 75 in codes)


FAULTS = {
    "kill -9 of host 0": lambda soak: soak.kill(0),
    "kill -9 of host 1": lambda soak: soak.kill(1),
    "SIGTERM": Soak.sigterm,
    "full disk": Soak.full_disk,
    "damaged checkpoint": Soak.damaged_checkpoint,
    "brief bucket errors": lambda soak: soak.passing_trouble("errors"),
    "brief bucket stall": lambda soak: soak.passing_trouble("stall"),
    "lost bucket answers": lambda soak: soak.passing_trouble("lost answers"),
    "lasting bucket errors": lambda soak: soak.long_outage(False),
    "lasting bucket stall": lambda soak: soak.long_outage(True),
}


def outcome(soak):
    soak.check(soak.end() == [0, 0], "the run did not finish")
    for name, content in soak.bucket.contents(f"{soak.name}/").items():
        (soak.home / name).parent.mkdir(parents=True, exist_ok=True)
        (soak.home / name).write_bytes(content)
    return weights(soak.home / soak.name, soak.steps).tobytes(), metrics(soak.home / soak.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with Bucket() as bucket, tempfile.TemporaryDirectory() as home:
        soak = Soak(bucket, Path(home), STEPS_PER_FAULT * (arguments.faults + 1), arguments.seed)
        faults = list(itertools.islice(itertools.cycle(FAULTS), arguments.faults))
        soak.rng.shuffle(faults)
        try:
            soak.start("disturbed")
            for number, fault in enumerate(faults, 1):
                soak.await_a_checkpoint()
                time.sleep(soak.rng.random())
                step = soak.saved()[-1]
                print(
                    f"{number:3}. After step {step:,}, {fault}: {FAULTS[fault](soak)}", flush=True
                )
            disturbed = outcome(soak)
            soak.start("undisturbed")
            undisturbed = outcome(soak)
        finally:
            soak.kill_all()
    soak.check(disturbed[0] == undisturbed[0], "the weights differ")
    print(f"After {len(faults)} faults and {soak.steps:,} steps, the weights are bit-identical.")
    differing = [row["step"] for row in disturbed[1] if row not in undisturbed[1]]
    soak.check(not differing, f"the metrics differ at steps {differing}")
    print(f"So are the metrics: {len(disturbed[1]):,} lines of {len(undisturbed[1]):,}.")


if __name__ == "__main__":
    main()
