"""Finds a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import pathlib

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

from pert_jax.errors import InputError, Interrupted, PertError
from pert_jax.runtime import storage
from pert_jax.runtime.run_layout import split_step

REFUSED = (400, 401, 403, 404)  # Asking again gets the same answer.


class ModelFiles:
    """The files of `name`: a folder if one exists, else a hub model, fetched on demand.

    `NAME@REVISION` is a branch, a tag or a commit of a hub model. `RUN@STEP` is a run's folder.
    """

    def __init__(self, name: storage.PathLike) -> None:
        self.name = str(name)
        place, self.step = split_step(self.name)
        folder = storage.path(place)
        self.folder = folder if folder.exists() else None
        self._repository, _, revision = self.name.partition("@")
        self._revision = revision or "main"
        if self.folder is None and not _could_be_hub_name(self._repository):
            raise InputError(f"{name} does not exist. Check the path.")
        if self.folder is not None and not folder.is_dir():
            raise InputError(f"{name} is a file. Name the folder that holds the model.")

    @property
    def commit(self) -> str:
        """It is empty for a folder, and for a hub model whose config has not been fetched."""
        snapshot = None if self.folder else self._snapshot()
        return snapshot.name if snapshot else ""

    def find(self, filename: str) -> storage.Path | None:
        """Returns None only if the model is known to lack the file, as most are optional."""
        if self.folder is not None:
            return self.folder / filename if (self.folder / filename).exists() else None
        try:
            return storage.path(
                huggingface_hub.hf_hub_download(self._repository, filename, revision=self._revision)
            )
        except hub_errors.LocalEntryNotFoundError as error:
            cause = error.__cause__ or error
        except hub_errors.HTTPError as error:
            cause = error
        # A mirror answers with a bare 404, which means the file only if it has the model.
        is_bare_404 = type(cause) is hub_errors.HfHubHTTPError and status_of(cause) == 404
        if isinstance(cause, hub_errors.RemoteEntryNotFoundError) or (is_bare_404 and self.commit):
            self._record_absence(filename)
        elif not self._is_known_absent(filename):
            raise self._failure(filename, cause)
        return None

    def _snapshot(self) -> pathlib.Path | None:
        """Returns the cache's folder for this model, which is named after its commit."""
        config = self._cached("config.json")
        return pathlib.Path(config).parent if isinstance(config, str) else None

    def _cached(self, name: str) -> object:
        return huggingface_hub.try_to_load_from_cache(
            self._repository, name, revision=self._revision
        )

    def _record_absence(self, filename: str) -> None:
        """Offline loading needs this mark. The library writes it too, but not for a mirror."""
        if snapshot := self._snapshot():
            mark = snapshot.parents[1] / ".no_exist" / snapshot.name / filename
            with contextlib.suppress(OSError):  # A shared cache may be read-only.
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    def _is_known_absent(self, filename: str) -> bool:
        """The hub said so earlier, of this file or in the listing that `hf download` keeps."""
        if self._cached(filename) is not None:
            return True
        try:
            listing = huggingface_hub.get_cached_repo_tree(
                self._repository, revision=self._revision
            )
            return all(entry.path != filename for entry in listing)
        except hub_errors.CachedRepoTreeNotFoundError:
            return False

    def _failure(self, filename: str, error: BaseException) -> PertError:
        status = status_of(error)
        if status in REFUSED:
            return InputError(
                f"{self.name} is not a path here, and the Hugging Face hub did not supply it "
                f"(HTTP {status}). Check the name, and any revision after an @. If the model is "
                "private or gated, get access on its page and run `hf auth login`, or set HF_TOKEN."
            )
        if isinstance(error, hub_errors.OfflineModeIsEnabled):
            snapshot = self._snapshot()
            return InputError(
                f"HF_HUB_OFFLINE is set, and the cache has no record of {filename} of {self.name}. "
                "Run the command once without it, or name a folder"
                + (f". If the cached model is whole, that is {snapshot}." if snapshot else ".")
            )
        return Interrupted(
            f"{self.name} is not a path here, and the Hugging Face hub gave no answer for its "
            f"{filename} ({f'HTTP {status}' if status else type(error).__name__}). Check the "
            "connection, and run the same command again."
        )


def is_from_hub(name: str) -> bool:
    """Says whether this machine has fetched such a model. `runs/tiny` looks like a name too."""
    is_possible = _could_be_hub_name(name.partition("@")[0]) and not storage.path(name).exists()
    return is_possible and bool(ModelFiles(name).commit)


def status_of(error: BaseException) -> int:
    return error.response.status_code if isinstance(error, hub_errors.HfHubHTTPError) else 0


def _could_be_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError:
        return False
    parent, _, _ = name.rpartition("/")
    in_local_folder = bool(parent) and storage.path(parent).exists()
    return not in_local_folder and not name.endswith((".txt", ".model", ".json", ".onnx"))
