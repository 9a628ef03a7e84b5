"""Checks the trainer's config, corpus and starting model, before anything is billed.

What the user's account may not read is left unchecked: the workers may be allowed to.
"""

from __future__ import annotations

import functools
import glob
import json
import os
import re
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from launch import limits, tracker
from launch.console import MISTAKE, Exit, say
from launch.gcloud import Gcloud
from launch.options import ROOT, Options

_DATA_KEYS = (
    "data.source",
    "data.train",
    "data.eval",
    "data.test",
    "data.mixture",
    "data.exclude",
    "probe.data.train",
    "probe.data.eval",
    "mac.synonyms",
)
_STARTS = ("init_from", "teacher", "mac.embeddings")  # Each names a model whose weights are read.
_MODEL_KEYS = ("data.tokenizer", "branch_from", *_STARTS)  # Most may also be names on the hub.
_SAFETENSORS = {"model.safetensors", "model.safetensors.index.json"}
_PICKLES = {"pytorch_model.bin", "pytorch_model.bin.index.json"}
_CONFIGS = {"config.json", "bert_config.json", "results.json"}


def check_arguments(options: Options) -> None:
    """What needs neither gcloud nor pert_jax."""
    config, workdir = options.trainer_flag("--config"), options.trainer_flag("--workdir")
    if not config:
        example = "-- --config=base --workdir=gs://BUCKET/run"
        raise Exit(MISTAKE, f"The trainer has no config. End the command with `{example}`.")
    name = config.partition(":")[0]
    if not any(map(_is_copied, (name, f"configs/{name}.py", f"configs/finetune/{name}.py"))):
        raise Exit(
            MISTAKE,
            f"The workers will not find --config={name}. Put the file under configs/ and name it "
            "from the repository root: configs/NAME.py.",
        )
    if not re.match("gs://[a-z0-9]", workdir):
        raise Exit(
            MISTAKE,
            "The run must be in a bucket, or its checkpoints are lost with the slice. Give the "
            f"trainer --workdir=gs://BUCKET/run{workdir and f' instead of {workdir}'}.",
        )


def check_job(gcloud: Gcloud) -> str:
    """Returns the name of the run's tracker, if it has one."""
    options, notes = gcloud.options, []
    workdir = options.trainer_flag("--workdir").rstrip("/")
    notes.append(_check_bucket(gcloud, f"gs://{workdir.split('/')[2]}"))
    settings = _read_config(options)
    if not settings:
        notes.append("pert_jax is not installed here, so only the config's paths were checked.")
    elif options.tpu and options.trainer == "train":
        notes.append(_check_batch(settings["train"]["batch_size"], options))
    for key in (*_DATA_KEYS, *_MODEL_KEYS):
        for name in _paths(options, settings, key):
            # A run with a checkpoint does without its start, which may be gone by now.
            if not key.endswith("_from") or not _listing(gcloud, f"{workdir}/checkpoints/"):
                notes.append(_check_path(gcloud, key, name))
    for note in filter(None, notes):
        say(note)
    flag = options.trainer_flag("--config.train.tracker")
    tracker.check(name := settings["train"].get("tracker", "") if settings else flag)
    return name


def _check_bucket(gcloud: Gcloud, bucket: str) -> str:
    answer = gcloud.call("storage", "buckets", "describe", bucket, "--format=value(location)")
    if "not found: 404" in answer.errors:
        advice = "Correct --workdir, or create it (docs/tpu.md)."
        raise Exit(MISTAKE, f"The bucket {bucket} does not exist. {advice}")
    location, region = answer.output.strip().lower(), gcloud.options.zone.rpartition("-")[0]
    if answer and location not in ("", region):
        return f"Warning: {bucket} is in {location}, not {region}, so its traffic may be billed."
    return "" if answer else f"{bucket} could not be checked. {answer.complaint}"


def _check_batch(size: int, options: Options) -> str:
    extra = -size % options.devices
    if not extra:
        return ""
    return (
        f"Warning: the {options.devices} devices of a {options.tpu} cannot share a batch of {size} "
        f"evenly, so padding wastes {extra / (size + extra):.0%} of a step. A train.batch_size of "
        f"{size + extra} wastes none."
    )


def _read_config(options: Options) -> dict[str, Any]:
    """By the trainer's own code. It is empty if no Python here can run that."""
    arguments = ["-Bm", "launch.read_config", options.trainer, *options.trainer_arguments]
    for python in filter(os.path.exists, (str(ROOT / ".venv/bin/python"), sys.executable)):
        result = subprocess.run(
            [python, *arguments],
            cwd=ROOT,
            env={**os.environ, "JAX_PLATFORMS": "cpu"},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=60 * limits.QUERY,
        )
        if result.returncode == MISTAKE:
            raise Exit(MISTAKE, result.stderr.strip().rpartition("Error: ")[2])
        if result.returncode == 0 and result.stdout:
            return json.loads(result.stdout.splitlines()[-1])
    return {}


def _paths(options: Options, settings: dict[str, Any], key: str) -> list[str]:
    if not settings:
        flag = options.trainer_flag(f"--config.{key}")
        names = re.findall(r"""['"]([^'"]*)['"]""", flag) if key == "data.mixture" else [flag]
        names = flag.split(",") if key == "data.exclude" and flag[:1] not in "([" else names
        return list(filter(None, names))
    value: Any = functools.reduce(lambda group, part: group.get(part, {}), key.split("."), settings)
    if key == "data.mixture":
        later = (pair for phase in settings.get("phases", ()) for pair in phase.get(key, ()))
        return list(dict.fromkeys(name for name, _ in (*value, *later)))
    return value if isinstance(value, list) else [value] if value else []


def _check_path(gcloud: Gcloud, key: str, name: str) -> str:
    """Returns a note, or nothing."""
    entries: set[str] | None = None
    if key in _MODEL_KEYS and name.startswith(("gs://", "/", "~", "configs/")):
        name = re.sub(r"@\d+$", "", name)  # A run's step
    is_new_slice = gcloud.options.verb == "train"  # On one made by hand, the user may put files.
    if name.startswith("gs://"):
        entries = _listing(gcloud, name)
        if entries == set():
            raise Exit(MISTAKE, f"{key} names {name}, and nothing is there. Check the path.")
    elif _is_copied(name):
        entries = {entry.name for entry in (ROOT / name).glob("*")}
    elif glob.glob(os.path.expanduser(name)) or glob.glob(str(ROOT / name)):
        raise Exit(
            MISTAKE,
            f"In {key}, {name} is on this machine, which the workers cannot read. Copy it to a "
            "bucket and give its gs:// path.",
        )
    elif key in _STARTS and not name.startswith(("/", "~")) and not gcloud.options.dry_run:
        entries = _hub_files(name)
    elif key not in _MODEL_KEYS and is_new_slice and not re.match("builtin$|tfds:|[/~]", name):
        raise Exit(MISTAKE, f"{key} names {name}, which the workers lack. Give a gs:// path.")
    if entries is None:
        is_unknown = key in _STARTS or name.startswith("gs://")
        return f"{name} could not be checked." if is_unknown and not gcloud.options.dry_run else ""
    return _check_model(key, name, entries) if key in _STARTS else _check_corpus(key, name, entries)


def _check_corpus(key: str, name: str, entries: set[str]) -> str:
    if "corpus.json" in entries:
        return ""
    if "preparing.json" in entries:
        raise Exit(MISTAKE, f"The preparation of {name} did not finish. Run `prepare` again.")
    if key in ("data.source", "data.mixture"):
        return (
            f"{name} is raw text, so the slice waits while it is prepared. See `pert-jax prepare`."
        )
    return ""


def _check_model(key: str, name: str, entries: set[str]) -> str:
    if not entries & _CONFIGS:
        raise Exit(
            MISTAKE,
            f"{key} names {name}, where the workers find no config.json. Name a run, an export "
            "or a public model.",
        )
    if entries & _PICKLES and not entries & _SAFETENSORS:
        raise Exit(
            MISTAKE,
            f"{name} has only PyTorch's .bin weights, and the workers have no PyTorch. Convert it "
            f"here with `pert-jax export {name} gs://BUCKET/model`, and give that as {key}.",
        )
    return ""


def _listing(gcloud: Gcloud, path: str) -> set[str] | None:
    """The names in a folder, or those that a file or a pattern matches. None if it is not known."""
    if "[" in path:  # gcloud cannot be told that it is no pattern.
        return None
    answer = gcloud.call("storage", "ls", path)
    if re.search("matched no objects|not found: 404", answer.errors):
        return set()
    names = {line.rstrip("/").rpartition("/")[2] for line in answer.output.splitlines()}
    return names if answer and names else None


def _hub_files(model: str) -> set[str] | None:
    """Those that matter here. It sends no token, since the workers have none."""
    model, _, revision = model.partition("@")
    revision = urllib.parse.quote(revision or "main", safe="")
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", model, re.ASCII):
        return set()
    hub, found = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/"), set()
    for name in ("config.json", *sorted(_SAFETENSORS), *sorted(_PICKLES)):
        request = urllib.request.Request(f"{hub}/{model}/resolve/{revision}/{name}", method="HEAD")
        try:
            urllib.request.urlopen(request, timeout=12 * limits.QUERY).close()
            found.add(name)
        except OSError as error:
            if not isinstance(error, urllib.error.HTTPError) or error.code not in (401, 404):
                return None
    return found


def _is_copied(name: str) -> bool:
    is_inside = name.removeprefix("./").startswith("configs/") and ".." not in name
    return is_inside and (ROOT / name).exists()
