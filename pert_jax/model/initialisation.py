"""Starting weights. Ours are drawn on the host, so that they are the same on any hardware."""

import zlib
from concurrent import futures

import numpy as np
from flax import traverse_util

from pert_jax.model.family import Path
from pert_jax.model.heads import TransformHead, VocabularyHead
from pert_jax.model.layers import INITIAL_SCALE, TRUNCATED_NORMAL
from pert_jax.model.model import ModelDef, Params, shapes_of

_COUNTED_SHARE, _COUNTED_GAIN = 0.95, 10  # The share is of the embeddings' variance.


def initial_params(model: ModelDef, seed: int, given: Params | None = None) -> Params:
    """Every weight that `given` lacks starts as its module declares."""
    known, shapes = traverse_util.flatten_dict(given or {}), shapes_of(model.shapes)
    # A user's module declares nothing to us, so its constructor's own initialisers are run.
    if own := [x for x in shapes.keys() - known.keys() if "initial" not in model.declared[x]]:
        constructed = model.constructed_heads(seed)
        known |= {path: np.array(constructed[path]) for path in own}

    def weight(path: Path) -> np.ndarray:
        if path in known:
            return known[path]
        if (initial := model.declared[path]["initial"]) == TRUNCATED_NORMAL:
            return _truncated_normal(path, shapes[path], seed)
        return np.full(shapes[path], initial, np.float32)

    with futures.ThreadPoolExecutor() as threads:
        weights = dict(zip(shapes, threads.map(weight, shapes), strict=True))
    return traverse_util.unflatten_dict(weights)


def fresh_params(
    model: ModelDef,
    seed: int,
    init: str,
    seq_len: int,
    given: Params | None = None,
    supervised_layer: int | None = None,
) -> Params:
    """Returns the weights of a model from scratch. `init` is the value of `model.init`.

    The last head of a `supervised_layer` is taught where to attend. If it began at a neighbour,
    unlearning that would wreck the positions that the other heads rely on.
    """
    params = initial_params(model, seed, given)
    if init != "bert":
        layer = params["encoder"]["layers"].get(str(supervised_layer))
        last = np.s_[:, -(model.config.hidden // model.config.heads) :]
        random = {name: layer[name]["kernel"][last].copy() for name in ("query", "key") if layer}
        model.family.attend_to_neighbours(params["encoder"], seq_len)
        for name, columns in random.items():
            layer[name]["kernel"][last] = columns
    return params


def counted_params(
    model: ModelDef,
    seed: int,
    seq_len: int,
    counts_v: np.ndarray,
    vectors_vw: np.ndarray,
    supervised_layer: int | None = None,
) -> Params:
    """`model.init=counts`: the embeddings are the tokens' unit context vectors, with some noise.

    They are ten times the usual size, because Adam's first steps would otherwise drown them. The
    norm after them undoes that for the layers, and the head's norm for the logits.
    """
    given = initial_params(model, seed)
    table_vd = given["encoder"]["token_table"]["embedding"]
    width, is_seen_v = table_vd.shape[1], vectors_vw.any(1)
    # A rotation spreads the largest components over all dimensions.
    rotation_dd = np.linalg.qr(np.random.default_rng(seed).standard_normal((width, width)))[0]
    counted_vd = vectors_vw @ rotation_dd[: vectors_vw.shape[1]] * table_vd.std() * width**0.5
    mixed_vd = (1 - _COUNTED_SHARE) ** 0.5 * table_vd + _COUNTED_SHARE**0.5 * counted_vd
    table_vd[is_seen_v] = mixed_vd[is_seen_v]

    params = fresh_params(model, seed, "neighbour", seq_len, given, supervised_layer)
    for name in model.abstract.encoder.embedding_modules:
        if "embedding" in params["encoder"][name]:
            params["encoder"][name]["embedding"] *= _COUNTED_GAIN
    if isinstance(getattr(model.abstract, "vocabulary_head", None), VocabularyHead):
        head = params["vocabulary_head"]
        head["norm"]["scale"] /= _COUNTED_GAIN
        head["bias"][:] = np.log((counts_v + 1) / (counts_v + 1).mean())
    return params


def inherited_params(model: ModelDef, trained: Params) -> Params:
    """What a model with new heads takes from a `trained` one: the encoder, and in some families
    the first layers of a head, as it does in transformers."""
    given = {"encoder": trained["encoder"]}
    classifier = trained.get("head", {})
    source = trained.get("vocabulary_head") or (classifier if "classifier" in classifier else {})
    if model.family.head_layout.shares_transform and {"dense", "norm"} <= source.keys():
        for name in model.shapes:
            if isinstance(getattr(model.abstract, name), TransformHead):
                given[name] = {part: source[part] for part in ("dense", "norm")}
    return given


def _truncated_normal(path: Path, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Each weight has its own stream, so adding a head changes no other weight."""
    generator = np.random.default_rng([seed, zlib.crc32("/".join(path).encode())])
    values = generator.standard_normal(shape, np.float32).reshape(-1)
    outside = np.flatnonzero(np.abs(values) > 2)
    while len(outside):
        values[outside] = generator.standard_normal(len(outside), np.float32)
        outside = outside[np.abs(values[outside]) > 2]
    values *= INITIAL_SCALE
    return values.reshape(shape)
