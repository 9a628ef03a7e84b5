"""An encoder with heads, and the plain tree of weights that stands for it in a step."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx, struct, traverse_util
from jax.typing import DTypeLike

from pert_jax.errors import InputError
from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.encoder import Encoder, Graph
from pert_jax.model.families import family_of
from pert_jax.model.family import Path
from pert_jax.model.layers import Role

Params = dict[str, Any]  # Nested dicts of arrays, under "encoder" and each head's name
Batch = Mapping[str, Any]
Heads = dict[str, nnx.Module]
MakeHeads = Callable[[Architecture, DTypeLike, nnx.Rngs], Heads]

ENCODER_INPUTS = ("input_ids", "segment_ids", "type_ids", "position_ids")
_STORED_NAMES = {"mlp_in": "expand", "mlp_out": "contract"}  # In checkpoints and Orbax exports


class Model(nnx.Module):
    """Each head is an attribute, under the name that its objective or task gave it."""

    teacher_encoder: Encoder  # Only a student has one.

    def __init__(self, encoder: Encoder, heads: Heads) -> None:
        self.encoder = encoder
        for name, head in heads.items():
            if hasattr(self, name):
                raise InputError(f"A head cannot be called {name!r}. Rename it.")
            setattr(self, name, head)

    def encode(self, batch: Batch, dropout: Dropout = NO_DROPOUT) -> jax.Array:
        """Returns [batch, tokens, hidden]. It uses `dropout.fork(0)`, so heads fork from 1 on."""
        inputs = {name: batch[name] for name in ENCODER_INPUTS}
        return self.encoder(**inputs, dropout=dropout.fork(0))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@struct.dataclass
class Teacher:
    """A second encoder, which a loss calls as `model.teacher_encoder`. It is never trained."""

    config: Architecture = struct.field(pytree_node=False)
    params: Params


def shapes_of(params: Params) -> dict[Path, tuple[int, ...]]:
    return {path: x.shape for path, x in traverse_util.flatten_dict(params).items()}


def no_heads(config: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
    return {}


class ModelDef:
    """A model without its weights. `shapes` describes them, and `bind` puts them in."""

    def __init__(
        self,
        config: Architecture,
        make_heads: MakeHeads = no_heads,
        dtype: DTypeLike = jnp.float32,
        remat: bool = False,
        graph: Graph | None = None,
    ) -> None:
        def build() -> Model:
            rngs = nnx.Rngs(0)
            return Model(self.family.encoder(dtype, remat, rngs), make_heads(config, dtype, rngs))

        self.config, self.family, self.dtype = config, family_of(config), dtype
        self._make_heads, self._graph = make_heads, graph
        self.abstract = nnx.eval_shape(build)
        self._structure, state = nnx.split(self.abstract)
        params, others = nnx.split_state(state, nnx.Param, ...)
        for path in traverse_util.flatten_dict(nnx.to_pure_dict(others)):
            raise InputError(
                f"The head's {'.'.join(map(str, path))} is not an nnx.Param. A head can hold no "
                "other state: for dropout, use the `dropout` argument of the loss."
            )
        weights = dict(nnx.to_flat_state(params))
        self._paths = list(weights)
        self.declared = {_stored(path): x.get_metadata() for path, x in weights.items()}
        self.shapes: Params = traverse_util.unflatten_dict(
            {_stored(path): jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in weights.items()}
        )

    def bind(self, params: Params, teacher: Teacher | None = None, is_fused: bool = False) -> Model:
        stored = traverse_util.flatten_dict(params)
        weights = {path: stored[_stored(path)] for path in self._paths}
        model = nnx.merge(self._structure, traverse_util.unflatten_dict(weights))
        model.encoder.graph = self._graph
        for layer in model.encoder.layers.values() if is_fused else ():
            layer.is_fused = True
        if teacher:
            structure = ModelDef(teacher.config, dtype=self.dtype)
            model.teacher_encoder = structure.bind(teacher.params, None, is_fused).encoder
        return model

    def constructed_heads(self, seed: int) -> dict[Path, jax.Array]:
        """Returns the heads' weights, as their own constructors initialise them."""
        heads = nnx.Dict(self._make_heads(self.config, self.dtype, nnx.Rngs(seed)))
        return {_stored(path): x[...] for path, x in nnx.to_flat_state(nnx.state(heads))}

    def role(self, path: Path, ndim: int) -> Role:
        return self.declared[path].get("role", Role.MATRIX if ndim > 1 else Role.NO_DECAY)

    def depth(self, path: Path) -> int:
        """0 for the embeddings, 1 for the first layer, and one past the last for what follows."""
        if path[:2] == ("encoder", "layers"):
            return int(path[2]) + 1
        is_embedding = path[0] == "encoder" and path[1] in self.abstract.encoder.embedding_modules
        return 0 if is_embedding else self.config.layers + 1


def _stored(path: tuple[Any, ...]) -> Path:
    return tuple(_STORED_NAMES.get(part, str(part)) for part in path)
