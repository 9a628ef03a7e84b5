"""What a new student takes from its teacher's weights."""

import numpy as np

from pert_jax.errors import InputError
from pert_jax.formats.model import SavedModel
from pert_jax.model.architecture import Architecture
from pert_jax.model.families import family_of, new_architecture
from pert_jax.model.initialisation import fresh_params, initial_params
from pert_jax.model.layers import INITIAL_SCALE
from pert_jax.model.model import ModelDef, Params
from pert_jax.runtime.console import say
from pert_jax.settings.common import ModelSettings
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.tokenization.tokenizer_files import casings


def check_student(teacher: SavedModel, tokenizer: Tokenizer | None, seq_len: int) -> None:
    if tokenizer and tokenizer.fingerprint not in casings(teacher.tokenizer):
        raise InputError(
            f"The student's tokenizer ({tokenizer.description}) is not that of the teacher "
            f"{teacher.name} ({teacher.tokenizer.description}). Leave data.tokenizer out, and "
            "with init_from add --config.model.transfer_vocabulary=True."
        )
    if seq_len > (positions := teacher.spec.architecture.max_positions):
        raise InputError(
            f"data.seq_len is {seq_len} and the teacher has {positions} positions. "
            f"Use {positions} or less."
        )


def student_architecture(teacher: SavedModel, model: ModelSettings, seq_len: int) -> Architecture:
    config = teacher.spec.architecture
    if _is_lower_part(config, model):
        return family_of(config).lowest_layers(model.layers)
    return new_architecture(model, teacher.tokenizer.size, seq_len)


def student_params(
    teacher: SavedModel, settings: ModelSettings, model: ModelDef, seed: int, seq_len: int
) -> Params:
    encoder, config = teacher.params["encoder"], model.config
    if _is_lower_part(teacher.spec.architecture, settings):
        say(f"Starting from the lowest {config.layers} layers of {teacher.name}.")
        return initial_params(model, seed, {"encoder": encoder})
    table_vd = encoder["token_table"]["embedding"][: config.vocab_size]
    if config.hidden > min(table_vd.shape):
        return fresh_params(model, seed, settings.init, seq_len)
    say(f"Starting from the principal components of the token embeddings of {teacher.name}.")
    given = {"encoder": {"token_table": {"embedding": _components(table_vd, config.hidden)}}}
    return fresh_params(model, seed, settings.init, seq_len, given)


def _is_lower_part(teacher: Architecture, model: ModelSettings) -> bool:
    """The default family gives way to the teacher's, which `model.family` may be unable to name."""
    return (
        (model.hidden, model.heads) == (teacher.hidden, teacher.heads)
        and model.intermediate in (0, teacher.intermediate)
        and model.family in (ModelSettings.family, teacher.family)
        and model.layers <= teacher.layers
    )


def _components(table_vd: np.ndarray, width: int) -> np.ndarray:
    """Returns [v, width]. The largest come last, since `init=neighbour` overwrites the first."""
    centred_vd = table_vd - table_vd.mean(0, dtype=np.float64)
    axes_dw = np.linalg.eigh(centred_vd.T @ centred_vd).eigenvectors[:, -width:]
    axes_dw *= np.sign(axes_dw.sum(0))  # Libraries differ in an eigenvector's sign.
    table_vw = centred_vd @ axes_dw
    return (table_vw * (INITIAL_SCALE / table_vw.std())).astype(np.float32)
