"""Cloud Storage through gcsfs. Every request passes one place, which waits out an outage."""

import asyncio
import contextlib
import functools
import os
import random
import time
from collections.abc import Iterator
from typing import Any, Self

import aiohttp
import google.auth.exceptions
from etils.epath import gpath, stat_utils
from gcsfs import core, credentials, retry

from pert_jax.errors import InputError, Interrupted
from pert_jax.runtime import locks, storage
from pert_jax.runtime.console import duration, say

_RETRY_VARIABLE, _DEFAULT_RETRY_SECONDS = "PERT_JAX_BUCKET_SECONDS", "600"
BRIEF_SECONDS = 8.0
_LONGEST_PAUSE_SECONDS = 15.0
_QUIET_SECONDS = 30.0  # Two notices of an outage are at least this far apart.
_STALL_SECONDS = 30.0  # A try that hears nothing for this long is made again.
_UPLOAD_BYTES_PER_SECOND = 500e3  # The first try's slowest upload. Each further try allows half.
_CLEAN_UP_SECONDS = 60.0  # For this long after giving up, every request is brief.


class RetryMiddleware:
    """An aiohttp middleware. It signs each try itself, since a login has outages too."""

    _gave_up_at = _complained_at = float("-inf")

    def __init__(self, login: credentials.GoogleCredentials) -> None:
        self._login = login

    async def __call__(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        started, pause, cause = time.monotonic(), 0.25, "no answer"
        is_brief = storage.is_brief.get() or started < self._gave_up_at + _CLEAN_UP_SECONDS
        seconds = min(_retry_seconds(), BRIEF_SECONDS) if is_brief else _retry_seconds()
        # A write that names a generation is safe whoever holds the folder.
        is_guarded = request.method != "GET" and "ifGenerationMatch" not in request.url.query
        # aiohttp drops the session's empty login when it is redirected to another server.
        is_signed = request.headers.pop("Authorization", None) is not None
        stall = min(_STALL_SECONDS, _retry_seconds() / 4)
        upload = (getattr(request.body, "size", 0) or 0) / _UPLOAD_BYTES_PER_SECOND
        deadline = None  # The time runs from the first failure, so a slow transfer uses none.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds if is_brief else None):
                while not deadline or time.monotonic() < deadline:
                    if not is_guarded or locks.may_write():
                        try:
                            if is_signed:
                                self._login.apply(request.headers)
                            response = await asyncio.wait_for(send(request), stall + upload)
                            return await _read_checked(response, stall)
                        except TimeoutError:
                            cause, upload = "no answer", 2 * upload
                        except Exception as error:
                            cause = _transient_cause(error)
                    deadline = deadline or time.monotonic() + seconds
                    if not is_brief:
                        self._complain(started, deadline, cause)
                    await asyncio.sleep(pause * random.uniform(0.5, 1))
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if not is_brief:
            self._gave_up_at = time.monotonic()
        raise Interrupted(
            f"The bucket kept failing for {duration(seconds)} ({cause}). What was saved is kept: "
            "run the same command to continue."
        )

    def _complain(self, started: float, deadline: float, cause: str) -> None:
        now = time.monotonic()
        if now - started > BRIEF_SECONDS and now - self._complained_at > _QUIET_SECONDS:
            self._complained_at = now
            say(f"The bucket is failing ({cause}). Trying for {duration(max(deadline - now, 0))}.")


async def _read_checked(response: aiohttp.ClientResponse, stall: float) -> aiohttp.ClientResponse:
    """Waits for as long as bytes keep coming."""
    reading, received = asyncio.ensure_future(response.read()), 0
    try:
        while not (await asyncio.wait([reading], timeout=stall))[0]:
            if received == response.content.total_bytes:
                raise TimeoutError
            received = response.content.total_bytes
    finally:
        reading.cancel()
    content = reading.result()
    if response.status not in (403, 404, 412):  # gcsfs makes those the usual errors of a file.
        retry.validate_response(response.status, content, response.url.path)
    return response


def _retry_seconds() -> int:
    seconds = os.environ.get(_RETRY_VARIABLE, _DEFAULT_RETRY_SECONDS)
    if not seconds.isdecimal() or not int(seconds):
        raise InputError(f"{_RETRY_VARIABLE} is {seconds!r}. Set it to whole seconds, above 0.")
    return int(seconds)


def _transient_cause(error: Exception) -> str:
    """Describes a failure that may pass, and raises any other."""
    refresh = error if isinstance(error, google.auth.exceptions.RefreshError) else error.__cause__
    if isinstance(refresh, google.auth.exceptions.RefreshError) and not _is_transient(refresh):
        raise InputError(
            f"Your Google login has expired or was refused ({str(refresh.args[0])[:200]}). Run "
            "`gcloud auth application-default login`, and then the same command."
        ) from None
    if retry.is_retriable(error) or isinstance(error, google.auth.exceptions.TransportError):
        return str(error).partition("\n")[0][:200] or type(error).__name__
    if isinstance(error, retry.HttpError) and error.code == 416:  # The range is past the end.
        raise EOFError from None
    if isinstance(error, retry.HttpError):
        raise InputError(
            f"The bucket refused the request: {error}. Check the path and your login."
        ) from None
    raise error


def _is_transient(error: google.auth.exceptions.RefreshError) -> bool:
    """A VM's metadata server that does not answer is reported as a failed refresh too."""
    return error.retryable or isinstance(error.__cause__, google.auth.exceptions.TransportError)


@functools.cache
def _files() -> core.GCSFileSystem:
    return _client(core.GCSFileSystem().credentials, consistency="md5")


def _client(login: credentials.GoogleCredentials, **options: Any) -> core.GCSFileSystem:
    # Other hosts write to the bucket too, so a remembered listing would go stale.
    options |= {"use_listings_cache": False, "skip_instance_cache": True}
    session = {"middlewares": (RetryMiddleware(login),), "headers": {"Authorization": ""}}
    return core.GCSFileSystem(token="anon", session_kwargs=session, **options)


def _stat(info: dict[str, Any]) -> stat_utils.StatResult:
    modified = int(info["mtime"].timestamp()) if "mtime" in info else 0
    return stat_utils.StatResult(info["type"] == "directory", info["size"], modified)


class BucketPath(gpath.PosixGPath):
    """Unlike epath's own, it never takes a name for a glob pattern."""

    def exists(self) -> bool:
        return bool(self._info())

    def is_dir(self) -> bool:
        return self._info().get("type") == "directory"

    def stat(self) -> stat_utils.StatResult:
        return _stat(_files().info(str(self)))

    def iterdir(self) -> Iterator[Self]:
        # The console's "Create folder" stores an empty object, which lists as the folder itself.
        paths = (type(self)(f"gs://{name}") for name in _files().ls(str(self)))
        return (path for path in paths if path != self)

    def files(self) -> dict[Self, stat_utils.StatResult]:
        """Returns the files at any depth, from one listing."""
        found = _files().find(str(self), detail=True)
        files = {
            type(self)(f"gs://{name}"): found[name] for name in found if not name.endswith("/")
        }
        return {file: _stat(info) for file, info in files.items() if file != self}

    def open(self, mode: str = "r", **options: Any) -> Any:
        return _files().open(str(self), mode, **options)

    def read_bytes(self) -> bytes:
        return _files().cat_file(str(self))

    def read_range(self, start: int, length: int) -> bytes:
        try:
            return _files().cat_file(str(self), start, start + length)
        except EOFError:
            return b""

    def write_bytes(self, data: bytes) -> int:
        try:
            _files().pipe_file(str(self), data)
        except retry.ChecksumError:
            raise Interrupted(f"{self} was damaged on its way. Run the command again.") from None
        return len(data)

    def copy_to(self, target: os.PathLike[str]) -> None:
        _files().cp_file(str(self), str(target))

    def unlink(self, missing_ok: bool = True) -> None:
        # A retry finds nothing if only the first answer was lost.
        with contextlib.suppress(FileNotFoundError):
            _files().rm_file(str(self))

    def rmtree(self, missing_ok: bool = True) -> None:
        for file in self.files():
            file.unlink()

    def generation(self) -> int:
        """Returns a number that changes with every write. It is 0 if there is no such object."""
        return int(self._info().get("generation", 0))

    def write_if(self, generation: int, text: str) -> int | None:
        """Returns the new generation, or None if the object's was not `generation`."""
        try:
            written = _files().pipe_file(str(self), text.encode(), if_generation_match=generation)
        except (FileExistsError, retry.GenerationMismatchError):
            return None
        return int(written["generation"])

    def unlink_if(self, generation: int) -> None:
        bucket, name, _ = _files().split_path(str(self))
        _files().call("DELETE", "b/{}/o/{}", bucket, name, ifGenerationMatch=str(generation))

    def _info(self) -> dict[str, Any]:
        try:
            return _files().info(str(self))
        except FileNotFoundError:
            return {}
