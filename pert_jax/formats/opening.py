"""Opens any MODEL: a run folder or RUN@STEP, an export, or a Hugging Face name or folder."""

import dataclasses

from pert_jax.errors import InputError
from pert_jax.formats import onnx_running, orbax_format, run_folder, transformers_format
from pert_jax.formats.model import SavedModel
from pert_jax.runtime import storage
from pert_jax.runtime.run_layout import CONFIG_FILE, RESULTS_FILE, holder_of, is_run
from pert_jax.tokenization.hub import ModelFiles

INCOMING = ".incoming"  # In a bucket, a new export lies here until it has replaced the old one.


def open_model(name: str, step: int | None = None, with_mlm_head: bool = False) -> SavedModel:
    """`with_mlm_head` also reads a published model's masked-token head."""
    if storage.is_remote(name) and (storage.path(name) / INCOMING / CONFIG_FILE).exists():
        name = str(storage.path(name) / INCOMING)
    files = ModelFiles(name)
    if None not in (step, files.step) and step != files.step:
        raise InputError(f"{name} names a step already. Leave the other step out.")
    step = files.step if step is None else step
    config_file = files.find(CONFIG_FILE) or files.find("bert_config.json")
    if config_file is None:
        if files.folder and (results := files.find(RESULTS_FILE)):  # It holds several runs.
            best = files.folder / storage.read_json(results)["best_run"]
            return _with_test_scores(open_model(str(best), step), files, step)
        raise InputError(
            f"{name} has no {CONFIG_FILE}. Name a run folder, an export or a Hugging Face model."
        )
    config = storage.read_json(config_file)
    if not isinstance(config, dict):
        raise InputError(f"{config_file} is not a model's config. Name another folder.")
    if is_run(config):
        run = run_folder.RunFolder(holder_of(config_file.parent, step))
        return _with_test_scores(run.model(step), files, step)
    if step is not None:
        raise InputError(f"{name} is not a run folder, so it has no steps. Leave the step out.")
    if config.get("format") == "orbax":
        return orbax_format.read(config_file.parent)
    return transformers_format.read(files, config, with_mlm_head)


def open_to_run(name: str, step: int | None, dtype: str) -> SavedModel:
    """Opens the MODEL of `evaluate` and `predict`, which may also be an export's ONNX file."""
    if not name.endswith(".onnx") or storage.path(name).is_dir():
        return open_model(name, step, with_mlm_head=True).computing_in(dtype)
    file = storage.path(name)
    if not file.exists():
        raise InputError(f"{name} does not exist. Check the path.")
    if dtype != "float32":
        raise InputError("An ONNX file computes in the types that it has. Leave --dtype out.")
    homes = (x for x in (file.parent, file.parent.parent) if (x / CONFIG_FILE).exists())
    if (home := next(homes, None)) is None:
        raise InputError(
            f"{name} has no {CONFIG_FILE} beside it or one folder up. Name the file inside its "
            "export, which has the tokenizer and the labels."
        )
    model = open_model(str(home), step, with_mlm_head=True)
    return dataclasses.replace(model, graph=onnx_running.OnnxGraph(file, model.spec))


def _with_test_scores(model: SavedModel, files: ModelFiles, step: int | None) -> SavedModel:
    """Test scores belong only to the checkpoint that the dev scores chose."""
    file = files.find(RESULTS_FILE) if step is None else None
    results = storage.read_json(file) if file else {}
    if "test" not in results or results["step"] != model.history["step"]:
        return model
    return dataclasses.replace(model, history=model.history | {"test_scores": results["test"]})
