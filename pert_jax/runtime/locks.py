"""Keeps two writers out of one folder: with a file lock on a disk, and a lease in a bucket."""

import contextlib
import fcntl
import threading
import time
import uuid
from collections.abc import Iterator

from pert_jax.errors import InputError, PertError
from pert_jax.runtime import storage
from pert_jax.runtime.console import say

RENEW_SECONDS = 5.0
_TRUSTED_RENEWALS = 4  # The holder stops writing when it has missed this many.
_MISSED_RENEWALS = 6  # A newcomer takes over after this many.
_IN_USE = "Another process is writing to {}. Stop it, or use another folder."
_leases: list["_Lease"] = []


def exclusive(folder: storage.Path) -> contextlib.AbstractContextManager[None]:
    """Holds `folder` until the block ends or the process dies."""
    return _Lease(folder) if storage.is_remote(folder) else _file_lock(folder)


def may_write() -> bool:
    """It is false while a lease of this process is in doubt, and raises if one is lost."""
    return all(lease.is_held() for lease in tuple(_leases))


def is_any_lost() -> bool:
    return any(lease.is_lost for lease in _leases)


@contextlib.contextmanager
def _file_lock(folder: storage.Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(_IN_USE.format(folder)) from None
        except OSError as error:
            say(f"{folder} cannot be locked ({error.strerror}): run only one job on it.")
        yield


class _Lease:
    """The holder keeps rewriting a file in the bucket's folder, and a newcomer watches it.

    Every write of the file is conditional, so one job at most holds it. The holder writes elsewhere
    only while its last renewal is too recent for a newcomer to have given up on it.
    """

    def __init__(self, folder: storage.Path) -> None:
        self._folder, self._file = folder, storage.in_bucket(folder) / ".lease"
        self._holder = uuid.uuid4().hex
        self._generation, self._renewed_at = 0, 0.0
        self.is_lost = False
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> None:
        self._generation = self._file.generation()
        if self._generation:
            say(f"Checking that the last job on {self._folder} has ended.")
        deadline = time.monotonic() + _MISSED_RENEWALS * RENEW_SECONDS
        while self._generation and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 5)
            if (now := self._file.generation()) not in (0, self._generation):
                raise InputError(_IN_USE.format(self._folder))
            self._generation = now
        self._renew()
        if self.is_lost:
            raise InputError(_IN_USE.format(self._folder))
        _leases.append(self)
        self._renewer.start()

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        _leases.remove(self)
        with contextlib.suppress(OSError, PertError), storage.briefly():  # It expires anyway.
            self._file.unlink_if(self._generation)

    def is_held(self) -> bool:
        if self.is_lost:
            raise PertError(
                f"Another job has taken {self._folder} over, so this one stops without writing. "
                "Run only one job on a folder."
            )
        # The monotonic clock would stand still while a machine sleeps.
        return time.time() < self._renewed_at + _TRUSTED_RENEWALS * RENEW_SECONDS

    def _keep_renewing(self) -> None:
        while not self.is_lost and not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(Exception), storage.briefly():  # The next may get through.
                self._renew()

    def _renew(self) -> None:
        text = f"{self._holder} {time.time()}"
        generation = self._file.write_if(self._generation, text)
        if not generation:  # A write of ours may have arrived although its answer did not.
            generation = self._file.generation()
            text = self._file.read_bytes().decode(errors="replace") if generation else ""
        holder, _, sent_at = text.partition(" ")
        if holder == self._holder:
            self._generation, self._renewed_at = generation, float(sent_at)
        else:
            self.is_lost = True
