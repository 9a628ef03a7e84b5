"""Tests that would trace the same toy program, or corrupt the same batches, share the result.

Tracing takes far longer than running a toy model. Each key holds everything that its work depends
on, so every distinct program is still traced, compiled and run. A user's own class is never shared.
"""

import dataclasses
import functools
import itertools
import types

import jax
import numpy as np

from pert_jax.data import pipeline
from pert_jax.model.model import ModelDef
from pert_jax.settings.keys import declared_keys
from pert_jax.tokenization.tokenizer import Tokenizer
from pert_jax.training import inference
from pert_jax.training.criterion import Criterion
from pert_jax.training.step import Trainer

# These keys of `train` reach the step only as arguments, or not at all.
NOT_TRACED = {"steps", "epochs", "learning_rate", "warmup", "max_minutes", "profile_steps"}
NOT_TRACED |= {"log_every", "eval_every", "checkpoint_every", "keep_checkpoints", "keep_every"}
NOT_TRACED |= {"schedule", "warmup_steps", "decay", "tracker"}


class Unshareable(Exception):
    pass


def key_of(x):
    if x is None or isinstance(x, str | int | float | type | np.dtype | jax.sharding.Mesh):
        return x
    if isinstance(x, tuple | list):
        return tuple(map(key_of, x))
    if isinstance(x, dict):
        return key_of(sorted(x.items()))
    if isinstance(x, np.ndarray):
        return x.shape, x.dtype, x.tobytes()
    if isinstance(x, Tokenizer):
        return x.fingerprint
    if isinstance(x, functools.partial):
        return key_of((x.func, x.args, x.keywords))
    if isinstance(x, types.MethodType):
        return key_of((x.__func__, x.__self__))
    if isinstance(x, Trainer):
        settings = [value for name, _, value in declared_keys(x.settings) if name not in NOT_TRACED]
        return key_of(
            (x.model, x.criterion, settings, x.mesh, x._dropout, x._full_length, x.is_fused)
        )
    if isinstance(x, ModelDef):
        return key_of((x.config, x._make_heads, x.dtype, x.abstract.encoder.remat, x._graph))
    if not getattr(x, "__module__", "").startswith("pert_jax."):
        raise Unshareable
    if isinstance(x, types.FunctionType):
        return x.__code__, key_of([cell.cell_contents for cell in x.__closure__ or ()])
    if dataclasses.is_dataclass(x) or isinstance(x, Criterion):
        if getattr(x, "name", None) in ("distill", "mac"):  # They read files.
            raise Unshareable
        is_cached = lambda name: isinstance(getattr(type(x), name, 0), functools.cached_property)  # noqa: E731
        return type(x), key_of({k: v for k, v in vars(x).items() if not is_cached(k)})
    raise Unshareable


def shared(store, parts, make):
    try:
        key = key_of(parts)
    except Unshareable:
        return make()
    if key not in store:
        store[key] = make()
    return store[key]


def share(patch):
    """Applies to this process, until `patch` is undone."""
    build, compile_step, jit, corrupted = ORIGINALS

    def build_shared(self, config, *rest, **named):
        def built():
            build(self, config, *rest, **named)
            return dict(vars(self))

        vars(self).update(shared(MODELS, (config, rest, named), built))

    def compile_shared(self, batch):
        shape = frozenset((name, x.shape) for name, x in batch.items())
        if shape not in self._compiled:
            arrays = {name: (x.shape, x.dtype) for name, x in batch.items()}
            self._compiled[shape] = shared(STEPS, (self, arrays), lambda: compile_step(self, batch))
        return self._compiled[shape]

    def corrupted_shared(numbered, *rest):
        """The sequences are still read. A stream is shared only from the same first batch."""
        numbered = iter(numbered)
        first = next(numbered)
        known = shared(BATCHES, (first, rest), dict)
        numbered = itertools.chain([first], numbered)
        for each in numbered:
            if key_of(each) not in known:
                theirs, ours = itertools.tee(itertools.chain([each], numbered))
                for batch in corrupted(theirs, *rest):
                    known[key_of(next(ours))] = {name: x.copy() for name, x in batch.items()}
                    yield batch
                return
            yield {name: x.copy() for name, x in known[key_of(each)].items()}

    patch.setattr(ModelDef, "__init__", build_shared)
    patch.setattr(Trainer, "compile", compile_shared)
    patch.setattr(inference, "jit", lambda *all: shared(FORWARDS, all, lambda: jit(*all)))
    patch.setattr(pipeline, "_corrupted", corrupted_shared)


ORIGINALS = ModelDef.__init__, Trainer.compile, inference.jit, pipeline._corrupted
MODELS, STEPS, FORWARDS, BATCHES = {}, {}, {}, {}
