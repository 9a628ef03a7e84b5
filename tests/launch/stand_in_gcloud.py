"""A gcloud whose cloud is the folder $STAND_IN_CLOUD and whose workers are folders in it.

cloud.json holds:
  lives      for each request in turn, the states that successive describes report
  slice      the present queued resource, or null
  faults     for a kind of call, how many times it fails before it works
  lost_replies   the same, for calls that take effect and then fail
  unreachable    workers that ssh cannot reach
  repeat     how many times ssh runs each command, as gcloud does after a dropped connection
"""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path


@contextlib.contextmanager
def editing(folder):
    with open(folder / "cloud.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cloud = json.loads((folder / "cloud.json").read_text())
        try:
            yield cloud
        finally:
            (folder / "cloud.new").write_text(json.dumps(cloud))
            (folder / "cloud.new").replace(folder / "cloud.json")


def kill_processes(home):
    """Ends the process groups that the worker's stand-in setsid recorded."""
    record = home / "groups"
    groups = set(map(int, record.read_text().split())) if record.exists() else set()
    for group in groups - {os.getpgrp()}:  # the caller may be a worker deleting its own slice
        with contextlib.suppress(OSError):
            if Path(f"/proc/{group}/cwd").readlink().is_relative_to(home):  # not a reused id
                os.killpg(group, signal.SIGKILL)


def destroy_workers(folder):
    for home in folder.glob("workers/*"):
        kill_processes(home)
    shutil.rmtree(folder / "workers", ignore_errors=True)


def flag(arguments, name):
    prefix = f"--{name}="
    return next(word.removeprefix(prefix) for word in arguments if word.startswith(prefix))


def kind_of(arguments):
    if arguments[0] != "compute":
        return arguments[0]
    if arguments[3] == "ssh":
        return flag(arguments, "command").split()[2]
    return "count" if arguments[2:4] == ["tpu-vm", "describe"] else arguments[3]


def spend(counts, kind):
    if not counts.get(kind):
        return False
    counts[kind] -= 1
    return True


def call_api(folder, cloud, kind, arguments):
    resource = cloud["slice"]
    if kind == "config":
        print(cloud["project"])
    elif kind == "storage":
        if arguments[3] != "gs://bucket":
            sys.exit(f"ERROR: (gcloud.storage.buckets.describe) {arguments[3]} not found: 404.")
    elif kind == "create":
        if resource:
            sys.exit("ERROR: ALREADY_EXISTS")
        states = cloud["lives"].pop(0) if cloud["lives"] else ["ACTIVE"]
        label = flag(arguments, "labels").removeprefix("pert_jax=")
        cloud.update(slice={"states": states, "label": label, "by": "SERVICE"}, unreachable=[])
    elif not resource:
        sys.exit("ERROR: NOT_FOUND: Resource was not found")
    elif kind == "describe":
        if resource.get("described") and len(resource["states"]) > 1:
            resource["states"].pop(0)
        resource["described"] = True
        state = resource["states"][0]
        failure = "There is no more capacity" if state == "FAILED" else ""
        print(state, resource["by"], resource["label"], failure, sep="|")
    elif kind == "delete":
        if resource["states"][0] in ("PROVISIONING", "SUSPENDING") or "--force" not in arguments:
            sys.exit("ERROR: FAILED_PRECONDITION: cannot be deleted in this state")
        cloud["slice"] = None
        destroy_workers(folder)
    elif resource["states"][0] != "ACTIVE":
        sys.exit("ERROR: NOT_FOUND: the node does not exist")
    elif kind == "count":
        print(cloud["workers"])


def worker_environment(home, environment):
    return environment | {
        "HOME": str(home),
        "TMPDIR": str(home),
        "HOSTNAME": f"t1v-n-0a1b2c3d-w-{home.name}",
        "PATH": f"{environment['STAND_IN_CLOUD']}/worker_bin:{environment['PATH']}",
    }


def reach_workers(folder, cloud, arguments):
    workers = range(cloud["workers"] if "--worker=all" in arguments else 1)
    status = 255 if cloud["unreachable"] else 0
    running = []
    for worker in (worker for worker in workers if worker not in cloud["unreachable"]):
        home = folder / "workers" / str(worker)
        home.mkdir(parents=True, exist_ok=True)
        if arguments[3] == "scp":
            for source in [word for word in arguments[4:] if not word.startswith("--")][:-1]:
                shutil.copy(source, home)
            continue
        environment = worker_environment(home, os.environ)
        command = ["sh", "-c", flag(arguments, "command")]
        running += [
            subprocess.Popen(command, cwd=home, env=environment, stdout=subprocess.PIPE)
            for _ in range(cloud["repeat"])
        ]
    for process in running:
        sys.stdout.buffer.write(process.communicate()[0])
        status = status or process.returncode
    return status


def main(arguments):
    folder = Path(os.environ["STAND_IN_CLOUD"])
    kind = kind_of(arguments)
    with editing(folder) as cloud:
        cloud["calls"].append({"kind": kind, "arguments": arguments})
        if spend(cloud["faults"], kind):
            sys.exit(f"ERROR: {cloud['fault_message']}")
        call_api(folder, cloud, kind, arguments)
        if spend(cloud["lost_replies"], kind):
            sys.exit("ERROR: the connection was reset")
    if arguments[3:4] in (["ssh"], ["scp"]):
        sys.exit(reach_workers(folder, cloud, arguments))


if __name__ == "__main__":
    main(sys.argv[1:])
