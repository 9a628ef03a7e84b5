"""Uploads an export to the Hugging Face hub, in one commit."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

from pert_jax.errors import InputError, Interrupted
from pert_jax.formats.model import MANIFEST_KEY
from pert_jax.runtime import folders, storage
from pert_jax.runtime.console import say, waiting
from pert_jax.runtime.run_layout import CONFIG_FILE
from pert_jax.tokenization.hub import REFUSED, status_of

_READ_BY_LOADERS = re.compile(
    r"(\d+_\w+/|onnx/)?((pytorch_|tf_|flax_)?model(_quantized)?(-\d+-of-\d+)?"
    r"\.(safetensors|bin|onnx|onnx_data|h5|msgpack)(\.index\.json)?"
    r"|((tokenizer_|sentence_bert_)?config|special_tokens_map|added_tokens|modules|vocab"
    r"|config_sentence_transformers)\.json"
    r"|(vocab|merges)\.txt|(sentencepiece(\.bpe)?|spiece|tokenizer)\.model)"
)


@dataclasses.dataclass(frozen=True)
class Destination:
    repository: str  # USER/NAME
    is_public: bool
    overwrite: bool

    def check(self) -> set[str]:
        """Refuses a push that would publish or replace too much. Returns the files it has now."""
        with contextlib.suppress(hub_errors.HFValidationError):
            validate_repo_id(self.repository)
            if "/" in self.repository:
                return self._existing_files()
        raise InputError(f"--push is {self.repository!r}. Give it as USER/NAME.")

    def push(self, folder: storage.Path) -> None:
        """`folder` is local, and holds the export alone."""
        hub, names = huggingface_hub.HfApi(), folders.file_names(folder)
        with self._explaining_failures(), waiting("Uploading"):
            hub.create_repo(self.repository, private=not self.is_public, exist_ok=True)
            stale = self._earlier_export(self._existing_files()) - set(names)
            changes: list[huggingface_hub.CommitOperation] = [
                *(huggingface_hub.CommitOperationDelete(name) for name in sorted(stale)),
                *(huggingface_hub.CommitOperationAdd(x, str(folder / x)) for x in names),
            ]
            hub.create_commit(self.repository, changes, commit_message="Export with pert_jax")
            is_private = hub.model_info(self.repository).private
        say(f"Pushed it to {self.repository}, which is {'private' if is_private else 'public'}.")

    def _existing_files(self) -> set[str]:
        if not huggingface_hub.get_token():
            raise InputError("--push needs a token. Run `hf auth login`, or set HF_TOKEN.")
        with self._explaining_failures():
            try:
                found = huggingface_hub.HfApi().model_info(self.repository)
            except hub_errors.RepositoryNotFoundError:
                return set()
        if not found.private and not self.is_public:
            raise InputError(
                f"{self.repository} exists and is public. Add --public to push there, or name "
                "another repository."
            )
        files = {each.rfilename for each in found.siblings or ()} - {".gitattributes"}
        if files and not self.overwrite:
            raise InputError(
                f"{self.repository} already holds files. Add --overwrite, or name another "
                "repository."
            )
        return files

    def _earlier_export(self, files: Collection[str]) -> set[str]:
        """Returns those of an earlier model, which must not stay under the new one's card."""
        listed: Collection[str] = ()
        if CONFIG_FILE in files:
            file = huggingface_hub.hf_hub_download(self.repository, CONFIG_FILE)
            listed = storage.read_json(storage.path(file)).get(MANIFEST_KEY, {}).get("files", ())
        return {name for name in files if name in listed or _READ_BY_LOADERS.fullmatch(name)}

    @contextlib.contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except hub_errors.OfflineModeIsEnabled:
            raise InputError("HF_HUB_OFFLINE is set, so nothing can be pushed. Unset it.") from None
        except hub_errors.HTTPError as error:
            if (status := status_of(error)) in REFUSED:
                raise InputError(
                    f"The Hugging Face hub refused the push to {self.repository} (HTTP {status}). "
                    "Check the name, and that your token may write there."
                ) from None
            raise Interrupted(
                f"The push to {self.repository} failed ({status or type(error).__name__}). Check "
                "the connection, and run the same command again."
            ) from None
