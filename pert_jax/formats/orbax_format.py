"""An export that plain Orbax restores: parameters, config and tokenizer."""

import orbax.checkpoint as ocp

from pert_jax import legacy
from pert_jax.formats.model import ModelSpec, SavedModel
from pert_jax.runtime import folders, storage
from pert_jax.runtime.run_layout import CONFIG_FILE, FORMAT_VERSION
from pert_jax.tokenization.tokenizer import FOLDER
from pert_jax.tokenization.tokenizer_files import load_tokenizer
from pert_jax.training.checkpoint_files import read_tree, reading


def write(model: SavedModel, folder: storage.Path) -> None:
    # NumPy arrays carry no sharding, so any machine restores them without a target.
    with folders.plainly_named(folder) as plain, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(plain / "params", model.params)
    # Orbax writes the folder's path there, and only looks for the file.
    (folder / "params/commit_success.txt").write_text("")
    model.save_tokenizer(folder / FOLDER)
    storage.write_json(folder / CONFIG_FILE, model.manifest("orbax"))


def read(folder: storage.Path) -> SavedModel:
    manifest = legacy.export_manifest(storage.read_versioned(folder / CONFIG_FILE, FORMAT_VERSION))
    spec = ModelSpec.from_json(manifest["spec"])
    with folders.on_disk(folder, ["params"]) as local, reading(folder / "params"):
        params = read_tree(local / "params")
    return SavedModel(
        str(folder), spec, load_tokenizer(folder / FOLDER), params, manifest["history"]
    )
