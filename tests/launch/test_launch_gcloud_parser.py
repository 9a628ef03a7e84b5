"""The real gcloud, with no account and no network, parses what the launcher and its manual emit."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from stand_in_cloud import JOB, ROOT, TPU

pytest_plugins = ["stand_in_cloud"]

MANUAL = ROOT / "docs/tpu.md"
# gcloud asks for credentials only after it has accepted the command line.
PARSED = "You do not currently have an active account"


@pytest.fixture(scope="module")
def offline_gcloud(tmp_path_factory):
    if not shutil.which("gcloud"):
        pytest.skip("gcloud is not installed")
    for isolate in (["unshare", "-n"], ["unshare", "-rn"]) if shutil.which("unshare") else ():
        if subprocess.run([*isolate, "true"], capture_output=True).returncode == 0:
            break
    else:
        pytest.skip("no network namespace is available to keep gcloud offline")

    homes = tmp_path_factory.mktemp("gcloud")

    def run(arguments):
        home = tempfile.mkdtemp(dir=homes)
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "CLOUDSDK_CONFIG": home,
            "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
            "CLOUDSDK_CORE_PROJECT": "my-project",
        }
        return subprocess.run(
            [*isolate, "gcloud", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


def assert_parsed(result):
    assert result.returncode == 0 or PARSED in result.stderr, (result.args, result.stderr)


def assert_all_parsed(gcloud, commands):
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(gcloud, commands):
            assert_parsed(result)


def manual_commands(program):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", MANUAL.read_text(), re.S))
    variables = {}
    for line in blocks.replace("\\\n", " ").splitlines():
        line = re.sub(r"\$(\w+)", lambda match: variables[match[1]], line)
        words = shlex.split(line, comments=True)
        if len(words) == 1 and "=" in words[0]:
            variables.update([words[0].split("=", 1)])
        elif words[:1] == [program]:
            yield words[1:]


def test_a_wrong_flag_is_caught(offline_gcloud):
    result = offline_gcloud(["compute", "tpus", "queued-resources", "delete", "a", "--forse"])
    assert "unrecognized arguments" in result.stderr
    with pytest.raises(AssertionError):
        assert_parsed(result)


def test_every_command_of_the_launcher_parses(cloud, offline_gcloud):
    cloud.set(plan=[[75, 75], [0, 0]])
    options = ["--spot", "--service-account=a@b.iam.gserviceaccount.com"]
    cloud.set(
        grants=[["organizations/1/roles/janitor", "serviceAccount:a@b.iam.gserviceaccount.com"]]
    )
    job = [*JOB, "--config.note=it's $5,\n^:^ --zone", "--config.data.source=gs://bucket/a.txt"]
    cloud.set(objects=["a.txt"], worker_version=400)
    assert cloud.train(*options, "--create-flag=--network=mine", job=job).returncode == 0
    commands = {call["kind"]: call["arguments"] for call in cloud.get("calls")}
    kinds = "version config storage ls describe create count scp guard install start report stop"
    assert set(commands) == {*kinds.split(), "delete", "probe", "policy", "iam"}
    assert commands.pop("probe")[0] == "alpha"  # A component that may not be installed here

    guard = next(word for word in commands["guard"] if word.startswith("--command="))
    on_workers = [
        shlex.split(script.partition("; gcloud ")[2].partition(" || ")[0])
        for script in shlex.split(guard)[-2:]
    ]
    assert [words[3] for words in on_workers] == ["delete", "delete"]
    number = ["projects", "describe", "p", "--format=value(projectNumber)", "--project=p"]
    info = ["info", "--format=value(basic.python_location)"]
    cloud.run("create", TPU)
    on_demand = [call["arguments"] for call in cloud.get("calls") if call["kind"] == "create"][-1]
    assert_all_parsed(offline_gcloud, [*commands.values(), *on_workers, on_demand, info, number])


def test_every_gcloud_command_of_the_manual_parses(offline_gcloud):
    commands = list(manual_commands("gcloud"))
    assert len(commands) > 5
    # `auth` needs no account and would start a login.
    commands = [[*words, "--help"] if words[0] == "auth" else words for words in commands]
    assert_all_parsed(offline_gcloud, commands)


def test_every_launcher_command_of_the_manual_is_accepted(cloud):
    commands = list(manual_commands("launch/tpu.sh"))
    assert {command[0] for command in commands} >= {"train", "create", "delete"}
    for verb, *arguments in commands:
        result = cloud.run(verb, "--dry-run", *arguments)
        assert result.returncode == 0, result.stderr
        assert "gcloud compute tpus" in result.stdout
