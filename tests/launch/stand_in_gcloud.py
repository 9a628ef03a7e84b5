"""A gcloud whose cloud is the folder $STAND_IN_CLOUD and whose workers are folders in it.

cloud.json holds:
  lives      for each request in turn, the states that successive describes report
  slice      the present queued resource, or null
  faults     for a kind of call, how many times it fails before it works
  lost_replies   the same, for calls that take effect and then fail
  hangs      the same, for calls that never answer
  grants     the project's IAM policy, as pairs of a role and a member
  objects    the names in gs://bucket
  version, worker_version    of gcloud on the user's machine, and on the workers
  unreachable    workers that ssh cannot reach
  repeat     how many times ssh runs each command, as gcloud does after a dropped connection
"""

import contextlib
import fcntl
import fnmatch
import json
import os
import shutil
import signal
import subprocess
import sys
import time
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
    """Ends the processes of a worker, which are those that run in its folder."""
    for _ in range(2):  # One may have started another in the meantime.
        for number in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
            with contextlib.suppress(OSError):
                is_there = Path(f"/proc/{number}/cwd").readlink().is_relative_to(home)
                # The caller may be a worker that is deleting its own slice.
                if is_there and os.getpgid(number) != os.getpgrp():
                    os.kill(number, signal.SIGKILL)


def destroy_workers(folder):
    for home in folder.glob("workers/*"):
        kill_processes(home)
    shutil.rmtree(folder / "workers", ignore_errors=True)


def flag(arguments, name):
    prefix = f"--{name}="
    return next(word.removeprefix(prefix) for word in arguments if word.startswith(prefix))


def kind_of(arguments):
    if "HOSTNAME" in os.environ and arguments[4].startswith("absent-"):
        return "probe"
    if arguments[0] == "projects":
        return "number" if arguments[1] == "describe" else "policy"
    if arguments[:2] == ["storage", "ls"]:
        return "ls"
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


def list_objects(objects, path):
    folder, urls = path.rstrip("/") + "/", [f"gs://bucket/{name}" for name in objects]
    below = {folder + url[len(folder) :].split("/")[0] for url in urls if url.startswith(folder)}
    if not (found := below or fnmatch.filter(urls, path)):
        sys.exit("ERROR: (gcloud.storage.ls) One or more URLs matched no objects.")
    print(*found, sep="\n")


def verify_key_in_agent():
    """As gcloud does before it copies to several workers, with the real ssh tools."""
    key = Path.home() / ".ssh/google_compute_engine"
    if "SSH_AUTH_SOCK" in os.environ:
        ours = subprocess.check_output(["ssh-keygen", "-lf", key], text=True).split()[1]
        held = subprocess.run(["ssh-add", "-l"], capture_output=True, text=True)
        if held.returncode == 0 and ours not in held.stdout:
            sys.exit("ERROR: SSH Key is not present in the SSH agent.")


def call_api(folder, cloud, kind, arguments):
    resource = cloud["slice"]
    if kind == "config":
        print(cloud["project"])
    elif kind == "version":
        print(f"Google Cloud SDK {cloud['version']}.0.0\nbq 2.1.19")
    elif kind == "number":
        print(123)
    elif kind == "policy":
        print(*map("\t".join, cloud["grants"]), sep="\n")
    elif kind == "iam":
        print("tpu.nodes.get" + ";tpu.nodes.delete" * (arguments[3] == "janitor"))
    elif kind == "ls":
        list_objects(cloud["objects"], arguments[2])
    elif kind == "storage":
        if arguments[3] != "gs://bucket":
            sys.exit(f"ERROR: (gcloud.storage.buckets.describe) {arguments[3]} not found: 404.")
        print("US-WEST4")
    elif kind == "create":
        if resource:
            sys.exit("ERROR: ALREADY_EXISTS")
        states = cloud["lives"].pop(0) if cloud["lives"] else ["ACTIVE"]
        label = flag(arguments, "labels").removeprefix("pert_jax=")
        cloud.update(slice={"states": states, "label": label, "by": "SERVICE"}, unreachable=[])
    elif not resource or kind == "probe":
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
    own = {name: x for name, x in environment.items() if not name.startswith("WANDB_")}
    return own | {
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
            verify_key_in_agent()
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
    given, is_alpha = arguments, arguments[0] == "alpha"
    arguments = arguments[is_alpha:]
    kind = kind_of(arguments)
    with editing(folder) as cloud:
        cloud["calls"].append({"kind": kind, "arguments": given})
        is_hanging = spend(cloud["hangs"], kind)
    time.sleep(600 * is_hanging)
    with editing(folder) as cloud:
        if "HOSTNAME" in os.environ and cloud["worker_version"] < 467 and not is_alpha:
            sys.exit("ERROR: (gcloud.compute.tpus) Invalid choice: 'queued-resources'.")
        if spend(cloud["faults"], kind):
            sys.exit(f"ERROR: {cloud['fault_message']}")
        call_api(folder, cloud, kind, arguments)
        if spend(cloud["lost_replies"], kind):
            sys.exit("ERROR: the connection was reset")
    if arguments[3:4] in (["ssh"], ["scp"]):
        sys.exit(reach_workers(folder, cloud, arguments))


if __name__ == "__main__":
    main(sys.argv[1:])
