"""The one training step. It takes its mesh as an argument, so `plan` compiles what `train` runs."""

import functools
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.model import Batch, Model, ModelDef, Params
from pert_jax.runtime.console import say
from pert_jax.settings.common import TrainSettings
from pert_jax.training import mesh as meshes
from pert_jax.training import metrics
from pert_jax.training.criterion import (
    Criterion,
    FrozenWeights,
    Totals,
    WholeBatchLoss,
    frozen_weights_of,
    with_frozen,
)
from pert_jax.training.optimizer import Schedule, make_optimizer

HostBatch = dict[str, np.ndarray]  # This host's rows of a batch
_MICROBATCH_TOKENS = 4096  # On a CPU more is no faster, and base would outgrow a laptop.


class State(NamedTuple):
    step: jax.Array
    params: Params
    optimizer: optax.OptState
    seed: jax.Array  # Of dropout. As a constant, it would make each seed compile anew.
    schedule: Schedule


class Outcome(NamedTuple):
    totals: Totals
    gradient_norm: jax.Array
    is_finite: jax.Array  # If not, the update was skipped
    tokens: jax.Array
    stop: jax.Array  # Whether any host's part of the batch carries a request to stop


class Trainer:
    """The jitted functions of one model, loss and optimiser on one mesh.

    With a `full_length`, a microbatch of shorter sequences holds proportionally more of them.
    """

    def __init__(
        self,
        config: Architecture,
        criterion: Criterion,
        settings: TrainSettings,
        mesh: meshes.AnyMesh,
        *,
        steps: int,
        dropout: float,
        seed: int,
        full_length: int = 0,
    ) -> None:
        self.criterion, self.settings, self.steps, self.mesh = criterion, settings, steps, mesh
        self._dropout, self._seed, self._full_length = dropout, seed, full_length
        self._on_cpu = meshes.is_cpu(mesh)
        automatic = "bfloat16" if meshes.has_bfloat16(mesh) else "float32"
        self.dtype = automatic if settings.dtype == "auto" else settings.dtype
        self.model = ModelDef(config, criterion.heads, jnp.dtype(self.dtype), settings.remat)
        self.schedule = Schedule.of(settings, steps)

        shapes = jax.eval_shape(self._first_state, self.model.shapes)
        self._shardings = jax.tree.map(
            lambda x: meshes.weight_sharding(mesh, x.shape, settings.fsdp), shapes
        )
        self.abstract_state: State = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            self._shardings,
        )
        self.abstract_frozen: Params = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=meshes.replicated(mesh)),
            frozen_weights_of(self.criterion),
        )
        self.jitted_step = jax.jit(
            self._step,
            in_shardings=(self._shardings, meshes.batch_sharding(mesh), meshes.replicated(mesh)),
            out_shardings=(self._shardings, meshes.replicated(mesh)),
            donate_argnums=0,
        )
        self._compiled: dict[tuple[int, ...], futures.Future[Any]] = {}  # By [batch size, length]
        self._totals = self.jit(lambda model, batch: criterion.loss(model, batch, NO_DROPOUT))

    @functools.cached_property
    def frozen(self) -> Params:
        """The loss's weights that are not trained, whole on every device."""
        shardings = jax.tree.map(lambda x: x.sharding, self.abstract_frozen)
        return meshes.shard_whole(frozen_weights_of(self.criterion), shardings)

    def step(self, state: State, batch: Batch) -> tuple[State, Outcome]:
        return self.jitted_step(state, batch, self.frozen)

    def abstract_arguments(self, batch: Batch) -> tuple[State, Batch, Params]:
        """Of `jitted_step`."""
        return self.abstract_state, batch, self.abstract_frozen

    def flops(self, batch_size: int, length: int) -> float:
        """Of one step."""
        flops = self.model.family.training_flops(batch_size, length)
        if isinstance(self.criterion, FrozenWeights):
            flops += self.criterion.frozen_flops(batch_size, length)
        return flops

    def compile(self, batch: Batch) -> futures.Future[Any]:
        """The step for batches of this shape. It compiles in the background, beside any others."""
        batch_size, length = shape = batch["input_ids"].shape
        if shape not in self._compiled:
            say(f"Compiling the training step for {batch_size} x {length} tokens.")
            compiler = futures.ThreadPoolExecutor(1)
            self._compiled[shape] = compiler.submit(
                self.jitted_step.lower(*self.abstract_arguments(batch)).compile
            )
            compiler.shutdown(wait=False)
        return self._compiled[shape]

    def initial_state(self, params: Params) -> State:
        # The optimiser's state starts as zeros. One small program for each shape makes them.
        zeros = jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self.abstract_state.optimizer
        )
        return self._state(0, params, zeros)

    def shard(self, params: Params) -> Params:
        return meshes.shard_whole(params, self._shardings.params)

    def restored_state(self, step: int, params: Params, optimizer: optax.OptState) -> State:
        """From NumPy arrays, whichever mesh saved them."""
        return self._state(step, params, meshes.shard_whole(optimizer, self._shardings.optimizer))

    def _state(self, step: int, params: Params, optimizer: optax.OptState) -> State:
        numbers = np.int32(step), np.int32(self._seed), self.schedule
        count, seed, schedule = jax.tree.map(
            lambda x: meshes.shard_whole(np.asarray(x), self._shardings.step), numbers
        )
        return State(count, self.shard(params), optimizer, seed, schedule)

    def unshard(self, params: Params) -> Params:
        """NumPy arrays, whole on every host."""
        gather = jax.jit(self._all_gather, out_shardings=meshes.replicated(self.mesh))
        return jax.tree.map(np.array, gather(params))

    def jit(self, function: Callable[[Model, Batch], Any]) -> Callable[[Params, Batch], Any]:
        """`function` on sharded weights and a sharded batch. Every host gets the whole result."""

        def apply(params: Params, batch: Batch, frozen: Params) -> Any:
            model = self.model.bind(self._all_gather(params))
            with meshes.in_use(self.mesh):
                return function(model, with_frozen(batch, frozen))

        jitted = jax.jit(apply, out_shardings=meshes.replicated(self.mesh))
        return lambda params, batch: jitted(params, batch, self.frozen)

    def mean_scores(self, params: Params, batches: Iterable[HostBatch]) -> dict[str, float]:
        """The loss's scores, without dropout."""
        sums: metrics.Sums = {}
        for batch in batches:
            totals = self._totals(params, meshes.shard_batch(batch, self.mesh))
            metrics.add_totals(sums, jax.device_get(totals))
        return metrics.means(sums)

    def microbatch_size(self, length: int) -> int:
        size = self.settings.microbatch_size * max(self._full_length // length, 1)
        usual = max(_MICROBATCH_TOKENS // length, 1)
        return min(size or usual, usual) if self._on_cpu else size or usual

    def accumulation_steps(self, batch_size: int, length: int) -> int:
        return -(-batch_size // (self.mesh.size * self.microbatch_size(length)))

    def _first_state(self, params: Params) -> State:
        zero = jnp.zeros((), jnp.int32)
        return State(zero, params, self._optimizer(self.schedule).init(params), zero, self.schedule)

    def _optimizer(self, schedule: Schedule) -> optax.GradientTransformation:
        dtype = jnp.dtype(self.dtype)
        return make_optimizer(self.settings, self.model.family, schedule, self.mesh, dtype)

    def _step(self, state: State, batch: Batch, frozen: Params) -> tuple[State, Outcome]:
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        seeds = jax.random.bits(key, batch["input_ids"].shape[:1], jnp.uint32)
        gradients, totals = self._gradients(state.params, {**batch, "seeds": seeds}, frozen)
        loss_sum, weight = totals["loss"]
        gradients = jax.tree.map(lambda x: x / jnp.maximum(weight, 1), gradients)

        update = self._optimizer(state.schedule).update
        updates, optimizer = update(gradients, state.optimizer, state.params)
        norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(loss_sum) & jnp.isfinite(norm)
        params, optimizer = jax.tree.map(
            lambda new, old: jnp.where(is_finite, new, old),
            (optax.apply_updates(state.params, updates), optimizer),
            (state.params, state.optimizer),
        )
        tokens = jnp.sum(batch["segment_ids"] > 0)
        outcome = Outcome(totals, norm, is_finite, tokens, jnp.any(batch["stop"]))
        return state._replace(step=state.step + 1, params=params, optimizer=optimizer), outcome

    def _all_gather(self, params: Params) -> Params:
        # Without this the compiler may shard the activations to suit FSDP's weights.
        return jax.lax.with_sharding_constraint(params, meshes.replicated(self.mesh))

    def _gradients(self, params: Params, batch: Batch, frozen: Params) -> tuple[Params, Totals]:
        """Of the summed loss, which is divided once, afterwards.

        Each device works through its own sequences alone. So the weights are gathered once and the
        gradients are reduced once, however many microbatches there are.
        """
        count = self.accumulation_steps(*batch["input_ids"].shape)
        specs = jax.tree.map(lambda each: each.spec, self._shardings.params)

        def on_device(params: Params, batch: Batch, frozen: Params) -> tuple[Params, Totals]:
            whole = jax.tree.map(meshes.gather, params, specs)
            add_up = functools.partial(jax.lax.psum, axis_name=meshes.AXIS)
            gradients, totals = self._own_gradients(whole, batch, frozen, count, add_up)
            return jax.tree.map(meshes.reduce, gradients, specs), totals

        if self.mesh.size == 1:
            with meshes.in_use(self.mesh):
                return self._own_gradients(params, batch, frozen, count, lambda sums: sums)
        return jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(specs, PartitionSpec(meshes.AXIS), PartitionSpec()),
            out_specs=(specs, PartitionSpec()),
            check_vma=False,  # Or JAX would reduce each microbatch's gradient by itself.
        )(params, batch, frozen)

    def _own_gradients(
        self, params: Params, batch: Batch, frozen: Params, count: int, add_up: Callable[[Any], Any]
    ) -> tuple[Params, Totals]:
        """This device's gradients, and all devices' totals. `add_up` sums over the devices."""

        def applied(method: Callable[..., Any], params: Params, microbatch: Batch) -> Any:
            dropout = Dropout(self._dropout, microbatch["seeds"])
            return method(self.model.bind(params), with_frozen(microbatch, frozen), dropout)

        criterion = self.criterion
        if not isinstance(criterion, WholeBatchLoss):
            gradient = _gradient_of(functools.partial(applied, criterion.loss))
            gradients, totals = _summed(functools.partial(gradient, params), params, batch, count)
            return gradients, add_up(totals)

        def forward(microbatch: Batch) -> tuple[Any, Callable[[Any], tuple[Params]]]:
            return jax.vjp(lambda x: applied(criterion.share, x, microbatch), params)

        if count == 1:
            shares, backward = forward(batch)
            pulls, totals = _gradient_of(criterion.whole_loss)(add_up(shares))
            return backward(pulls)[0], totals
        # Gradient caching: each microbatch runs once for the loss, and again for its gradient.
        share = functools.partial(applied, criterion.share, params)
        shapes = jax.eval_shape(share, batch)
        shares, _ = _summed(lambda microbatch: (share(microbatch), {}), shapes, batch, count)
        pulls, totals = _gradient_of(criterion.whole_loss)(add_up(shares))
        gradients, _ = _summed(lambda x: (forward(x)[1](pulls)[0], {}), params, batch, count)
        return gradients, totals


def _gradient_of(loss: Callable[..., Totals]) -> Callable[..., tuple[Any, Totals]]:
    def summed(*arguments: Any) -> tuple[jax.Array, Totals]:
        totals = loss(*arguments)
        return totals["loss"][0], totals

    return jax.grad(summed, has_aux=True)


def _summed(
    function: Callable[[Batch], tuple[Any, Totals]], like: Any, batch: Batch, count: int
) -> tuple[Any, Totals]:
    """Over `count` microbatches, one after another. The first result has the shapes of `like`."""
    if count == 1:
        return function(batch)

    def add(sums: Any, microbatch: Batch) -> tuple[Any, Totals]:
        values, totals = function(microbatch)
        return jax.tree.map(jnp.add, sums, values), totals

    microbatches = jax.tree.map(lambda x: _split(x, count), batch)
    sums, totals = jax.lax.scan(add, optax.tree.zeros_like(like), microbatches)
    return sums, jax.tree.map(jnp.sum, totals)


def _split(values: jax.Array, count: int) -> jax.Array:
    """[batch, ...] to [count, microbatch, ...]. Zeros pad the last."""
    padded = jnp.pad(values, [(0, -len(values) % count), *[(0, 0)] * (values.ndim - 1)])
    return padded.reshape(count, -1, *values.shape[1:])
