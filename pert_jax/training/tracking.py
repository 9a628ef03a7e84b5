"""Sends a run's logged lines to a tracker, which has a process of its own.

So a tracker that crashes, hangs or prints can neither stop training nor reach the run's output.
"""

import collections
import contextlib
import importlib.util
import json
import os
import pathlib
import re
import subprocess
import sys
import threading
from typing import Any

from pert_jax.errors import InputError
from pert_jax.runtime import storage
from pert_jax.runtime.console import say
from pert_jax.settings import keys
from pert_jax.training import hosts
from pert_jax.training.hooks import Hook
from pert_jax.training.run import Run

_PROGRAM = pathlib.Path(__file__).with_name("trackers.py")
RETRY_SECONDS, CLOSING_SECONDS = 60.0, 60.0
_SECRET_NAME = re.compile(r"KEY|TOKEN|PASSWORD|SECRET|WEBHOOK")
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=[?&])[^\s'\"]*")


def check_installed(settings: Any) -> None:
    """A tracker that a resumed run has only kept must not stop it, so that one fails later."""
    tracker = settings.train.tracker if "train.tracker" in settings.origin.own_keys else ""
    if tracker and not importlib.util.find_spec(tracker):
        raise InputError(
            f"train.tracker is {tracker}, which is not installed. Run `pip install "
            f"'pert-jax[{tracker}]'`, or add --config.train.tracker=''."
        )


def without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) > 5:
            text = text.replace(value, "***")
    return _SECRET_IN_URL.sub("***", text)


class Tracking(Hook):
    """It comes after the logging. Each connection sends every line that the tracker lacks."""

    def __init__(self, settings: Any, folder: storage.Path, run_id: str) -> None:
        self._tracker = settings.train.tracker if hosts.is_leader() else ""
        self._run = {
            "id": run_id,
            "name": f"{folder.parent.name}/{folder.name}",
            "folder": "" if storage.is_remote(folder) else str(folder),
            "settings": keys.to_json(settings, settings.origin),
        }
        self._sender: threading.Thread | None = None
        self._process: subprocess.Popen[str] | None = None

    def start(self, run: Run) -> None:
        self._has_news, self._is_closing = threading.Event(), threading.Event()
        if self._tracker:
            self._sender = threading.Thread(target=self._keep_sending, args=[run], daemon=True)
            self._sender.start()

    def is_due(self, run: Run) -> bool:
        return bool(run.log.rows) and run.log.rows[-1]["step"] == run.step

    def __call__(self, run: Run) -> None:
        self._has_news.set()

    def close(self) -> None:
        if sender := self._sender:
            self._sender = None
            self._is_closing.set()
            self._has_news.set()
            sender.join(CLOSING_SECONDS)
            if sender.is_alive() and self._process:
                say(f"{self._tracker} did not answer in time. metrics.jsonl has every line.")
                self._process.kill()

    def _keep_sending(self, run: Run) -> None:
        has_failed = False
        while cause := self._connect_and_send(run):
            if not has_failed:
                say(f"{self._tracker} failed, so training goes on without it for now: {cause}")
            has_failed = True
            if self._is_closing.is_set():
                return
            self._is_closing.wait(RETRY_SECONDS)

    def _connect_and_send(self, run: Run) -> str:
        """Returns the cause, if it failed."""
        is_closing, rows, sent = self._is_closing, run.log.rows, 0
        # In a session of its own it gets no Ctrl-C, and so can send the last lines.
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", str(_PROGRAM), self._tracker],
            **dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),  # type: ignore[call-overload]
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        last_line = collections.deque[str](["it gave no cause"], maxlen=1)
        reader = threading.Thread(target=self._listen, args=[process, last_line], daemon=True)
        reader.start()
        with contextlib.suppress(OSError), process.stdin as pipe:  # It may have ended.
            print(json.dumps(self._run), file=pipe, flush=True)
            while process.poll() is None:
                is_last, new = is_closing.is_set(), rows[sent:]
                pipe.writelines(json.dumps(row) + "\n" for row in new)
                pipe.flush()
                sent += len(new)
                if is_last:
                    break
                self._has_news.wait(1)
                self._has_news.clear()
        code = process.wait()
        reader.join(1)  # A helper process of the tracker may hold the pipe open.
        return without_secrets(last_line[0])[:300] if code else ""

    def _listen(self, process: Any, last_line: collections.deque[str]) -> None:
        for line in filter(None, map(str.strip, process.stdout)):
            if line.startswith("Tracked in "):
                say(without_secrets(line))
            else:
                last_line.append(line)
