"""Logs on a disk or in a bucket. Failing to write one never ends or holds up the job."""

import contextlib
import datetime
import os
import socket
import threading
from collections.abc import Iterator

from pert_jax.errors import Interrupted, PertError
from pert_jax.runtime import console, storage

_UPLOAD_SECONDS = 30.0
_host_logs: list["GrowingFile"] = []


class GrowingFile:
    """Replaces `file`. A bucket cannot append, so there a thread uploads it whole, now and then."""

    def __init__(self, file: storage.Path, content: bytes, is_deferred: bool = False) -> None:
        """If it `is_deferred`, the content stays in memory until `open` is called."""
        self._file, self._content = file, bytearray(content)
        self._stored: int | None = None  # The file is known to hold this many bytes.
        self._is_open = self.is_failing = False
        self._writing, self._closed = threading.Lock(), threading.Event()
        if not is_deferred:
            self.open()

    def open(self) -> None:
        was_open, self._is_open = self._is_open, True
        if not storage.is_remote(self._file):
            self.flush()
        elif not was_open:
            threading.Thread(target=self._keep_uploading, daemon=True).start()

    def append(self, content: bytes) -> None:
        self._content += content
        if not storage.is_remote(self._file):
            self.flush()

    def flush(self) -> None:
        was_failing = self.is_failing
        try:
            with self._writing:
                if self._is_open and self._stored != len(self._content):
                    self._store()
            self.is_failing = False
        except (OSError, PertError) as error:
            self.is_failing = True
            if not was_failing:
                cause = str(error).partition(". ")[0]
                console.say(f"Could not write {self._file}, so it lags until that works: {cause}.")

    def close(self) -> None:
        self.flush()
        with self._writing:
            self._is_open = False
        self._closed.set()

    def _store(self) -> None:
        size = len(self._content)  # Another thread may be appending.
        stored, self._stored = self._stored, None
        if stored is None or storage.is_remote(self._file) or not os.path.exists(self._file):
            with storage.briefly():
                storage.write_bytes(self._file, bytes(self._content[:size]))
        else:
            with open(self._file, "ab") as file:
                file.write(self._content[stored:size])
        self._stored = size

    def _keep_uploading(self) -> None:
        self.flush()
        while not self._closed.wait(_UPLOAD_SECONDS):
            self.flush()


@contextlib.contextmanager
def host_log(folder: storage.Path, host: int) -> Iterator[None]:
    """Logs all that this host says, muted or not, and the traceback of what stops it.

    The log stays in memory until `open_host_logs`, so a command that is refused writes nothing.
    """
    name = f"{datetime.datetime.now(datetime.UTC):%Y%m%d-%H%M%S-%f}-host-{host}.log"
    log = GrowingFile(folder / "logs" / name, b"", is_deferred=True)

    def write(message: str) -> None:
        now = datetime.datetime.now(datetime.UTC)
        lines = (f"{now:%Y-%m-%d %H:%M:%S} {line}\n" for line in message.strip().splitlines())
        log.append("".join(lines).encode(errors="replace"))

    write(f"Host {host} is {socket.gethostname()}. Times are UTC.")
    _host_logs.append(log)
    console.listeners.append(write)
    try:
        yield
    except BaseException as error:
        write(str(error) if isinstance(error, Interrupted) else console.full_traceback(error))
        raise
    finally:
        console.listeners.remove(write)
        _host_logs.remove(log)
        log.close()


def open_host_logs() -> None:
    for log in _host_logs:
        log.open()
