"""Files on a disk or in a bucket. Nothing here needs a bucket to append, rename or lock."""

import contextlib
import contextvars
import io
import json
import os
import uuid
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from etils import epath

from pert_jax.errors import InputError

if TYPE_CHECKING:
    from pert_jax.runtime.bucket import BucketPath

Path: TypeAlias = epath.Path
PathLike = str | os.PathLike[str]
is_brief = contextvars.ContextVar("is_brief", default=False)


def is_remote(name: PathLike) -> bool:
    return "://" in os.fspath(name)


def path(name: PathLike) -> Path:
    """Returns an absolute path, or one in a bucket."""
    os.environ.setdefault("EPATH_USE_TF", "0")  # TFDS makes epath's own paths.
    name = os.fspath(name)
    if not is_remote(name):
        return Path(os.path.abspath(os.path.expanduser(name)))
    if not name.startswith("gs://"):
        raise InputError(f"Cannot open {name}: use a local path or a gs:// one.")
    return in_bucket(name)


def in_bucket(name: PathLike) -> "BucketPath":
    from pert_jax.runtime.bucket import BucketPath  # gcsfs is slow to import.

    return BucketPath(name)


@contextlib.contextmanager
def briefly() -> Iterator[None]:
    """Retries a bucket for seconds and not minutes. It is for requests that are repeated anyway."""
    before = is_brief.set(True)
    try:
        yield
    finally:
        is_brief.reset(before)


@contextlib.contextmanager
def writing(target: Path) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all, even if two processes write it at once."""
    if is_remote(target):
        content = io.BytesIO()
        yield content
        target.write_bytes(content.getvalue())  # An object appears only when its upload ends.
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(target: Path, content: bytes) -> None:
    with writing(target) as file:
        file.write(content)


def read_range(source: Path, start: int, length: int) -> bytes:
    """Fewer bytes come back if the file ends first."""
    if is_remote(source):
        return in_bucket(source).read_range(start, length)
    with open(source, "rb") as file:
        file.seek(start)
        return file.read(length)


def remove_folder(folder: Path) -> None:
    if folder.exists():
        folder.rmtree()


def write_text(target: Path, text: str) -> None:
    write_bytes(target, text.encode("utf-8"))


def write_json(target: Path, value: Any) -> None:
    write_text(target, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(source: Path) -> Any:
    try:
        return json.loads(source.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{source} is missing. Copy the whole folder again.") from None
    except ValueError as error:
        raise InputError(f"{source} is not valid JSON ({error}). Restore it from a copy.") from None


def remembered(file: Path, work: Callable[[], Any], made_from: Any = None) -> Any:
    """Returns `work`'s JSON result, and does the work only once for the same `made_from`."""
    if file.exists():
        record = read_json(file)
        if made_from is None:
            return record
        if record["made_from"] == made_from:
            return record["result"]
        file.unlink(missing_ok=True)
    result = work()
    record = result if made_from is None else {"made_from": made_from, "result": result}
    write_text(file, json.dumps(record))
    return result


def read_versioned(source: Path, newest: int) -> dict[str, Any]:
    return check_version(read_json(source), newest, str(source))


def check_version(manifest: Any, newest: int, source: str) -> dict[str, Any]:
    """Refuses a manifest that is not ours, or that a later release wrote."""
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{source} was not written by pert_jax. Name another folder.")
    if version > newest:
        raise InputError(
            f"{source} has format version {version} and this release reads up to {newest}. "
            "Upgrade pert_jax."
        )
    return manifest


def visible_entries(folder: Path) -> list[Path]:
    """Lists a folder without its hidden files. One that does not exist is empty."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise InputError(f"{folder} is a file, and a folder is needed. Name another path.")
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
