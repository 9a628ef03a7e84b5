"""The one training step. It takes its mesh as an argument, so `plan` compiles what `train` runs."""

import functools
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import Dropout
from pert_jax.model.families import family_of
from pert_jax.model.model import Batch, Model, ModelDef, Params, Teacher
from pert_jax.runtime.console import say
from pert_jax.settings.common import TrainSettings
from pert_jax.training import hosts, inference, kernels
from pert_jax.training import mesh as meshes
from pert_jax.training.accumulation import AllSum, accumulated_gradients, cached_gradients
from pert_jax.training.criterion import Criterion, Totals
from pert_jax.training.flops import head_matmuls
from pert_jax.training.optimizer import make_optimizer, merge, split_trainable
from pert_jax.training.schedule import Schedule

HostBatch = dict[str, np.ndarray]  # This host's rows of a batch
_MICROBATCH_TOKENS = 4096  # On a CPU more is no faster, and base would outgrow a laptop.
# These are the kept activations. On a CPU, the step's whole memory is up to four times as much.
_WHOLE_BATCH_BYTES, _WHOLE_CPU_BATCH_BYTES = 6 << 30, 2 << 30
_LONGEST_UNCUT = 256  # Such rows are packed too tightly to repay more compilations.


class TrainState(NamedTuple):
    """What lives on the devices. Each step takes it, and returns the next one in its memory."""

    step: jax.Array
    params: Params  # Every weight, frozen or not
    optimizer: optax.OptState  # Only the trainable weights have any.
    seed: jax.Array  # Dropout's. As a constant, it would make each seed compile anew.
    schedule: Schedule


class StepOutput(NamedTuple):
    totals: Totals
    gradient_norm: jax.Array
    is_finite: jax.Array  # If not, the update was skipped.
    tokens: jax.Array
    stop: jax.Array  # Whether any host's part of the batch carries a request to stop


class Trainer:
    """The jitted step of one model, loss and optimiser on one mesh. It holds no changing state.

    The `criterion` is the objective or the task, which supplies the heads and the loss.
    With a `full_length`, a microbatch of shorter sequences holds proportionally more of them.
    `attention` is `model.attention`, and the length at which `auto` compares the kernels.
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
        attention: tuple[str, int] = ("plain", 0),
    ) -> None:
        self.criterion, self.settings, self.steps, self.mesh = criterion, settings, steps, mesh
        self._dropout, self._seed, self._full_length = dropout, seed, full_length
        automatic = "bfloat16" if meshes.has_bfloat16(mesh) else "float32"
        self.dtype = automatic if settings.dtype == "auto" else settings.dtype
        self.model = ModelDef(config, criterion.heads, jnp.dtype(self.dtype), settings.remat)
        self.is_fused = kernels.use_fused(*attention, self.model, mesh, dropout)
        self.schedule = Schedule.of(settings, steps)  # A resumed run puts its own here.

        self.abstract_state: TrainState = meshes.abstract(
            jax.eval_shape(self._first_state, self.model.shapes), mesh, settings.fsdp
        )
        self._shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state)
        self.jitted_step = jax.jit(
            self._step,
            in_shardings=(self._shardings, meshes.batch_sharding(mesh), meshes.replicated(mesh)),
            out_shardings=(self._shardings, meshes.replicated(mesh)),
            donate_argnums=0,
        )
        self._compiled: dict[object, futures.Future[Any]] = {}  # By the shapes of a batch

    @property
    def description(self) -> str:
        fused = " with fused attention" * self.is_fused
        return f"Model: {self.model.family}; {self.dtype}{fused} on {hosts.describe()}."

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, StepOutput]:
        """Starts `_step` on the devices, and returns without waiting for it."""
        return self.compile(batch).result()(state, batch, self._teacher)

    def _step(
        self, state: TrainState, batch: Batch, teacher: Teacher | None
    ) -> tuple[TrainState, StepOutput]:
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        seeds = jax.random.bits(key, batch["input_ids"].shape[:1], jnp.uint32)  # For dropout
        with meshes.precision(self.mesh, self.dtype):
            gradients, totals = self._gradients(state.params, {**batch, "seeds": seeds}, teacher)
        loss_sum, targets = totals["loss"]
        gradients = jax.tree.map(lambda x: x / jnp.maximum(targets, 1), gradients)

        trainable, frozen = split_trainable(self.settings, self.model, state.params)
        optimizer = make_optimizer(self.settings, self.model, state.schedule, self.mesh)
        with meshes.precision(self.mesh, self.dtype):
            updates, moments = optimizer.update(gradients, state.optimizer, trainable)
        norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(loss_sum) & jnp.isfinite(norm)
        trainable, moments = jax.tree.map(
            lambda new, old: jnp.where(is_finite, new, old),
            (optax.apply_updates(trainable, updates), moments),
            (trainable, state.optimizer),
        )
        tokens = jnp.sum(batch["segment_ids"] > 0)
        output = StepOutput(totals, norm, is_finite, tokens, jnp.any(batch["stop"]))
        params = merge(trainable, frozen)
        return state._replace(step=state.step + 1, params=params, optimizer=moments), output

    def _gradients(
        self, params: Params, batch: Batch, teacher: Teacher | None
    ) -> tuple[Params, Totals]:
        """Returns the gradient of the summed loss, for the trainable weights only.

        Each device works through its own sequences alone. So the weights are gathered once and the
        gradients are reduced once, however many microbatches there are.
        """
        count = self.accumulation_steps(*batch["input_ids"].shape)
        own_gradients = functools.partial(self._own_gradients, count, self.is_fused)
        if self.mesh.size == 1:
            with meshes.in_use(self.mesh):
                return own_gradients(params, batch, teacher)

        specs = jax.tree.map(lambda each: each.spec, self._shardings.params)
        trainable_specs, _ = split_trainable(self.settings, self.model, specs)

        def on_device(shards: Params, batch: Batch, teacher: Teacher | None) -> tuple[Any, Totals]:
            all_sum = functools.partial(jax.lax.psum, axis_name=meshes.AXIS)
            params = jax.tree.map(functools.partial(meshes.gather, dtype=self.dtype), shards, specs)
            gradients, totals = own_gradients(params, batch, teacher, all_sum)
            return jax.tree.map(meshes.reduce, gradients, trainable_specs), totals

        return jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(specs, PartitionSpec(meshes.AXIS), PartitionSpec()),
            out_specs=(trainable_specs, PartitionSpec()),
            check_vma=False,  # With it, JAX would reduce each microbatch's gradient by itself.
        )(params, batch, teacher)

    def _own_gradients(
        self,
        microbatches: int,
        is_fused: bool,
        params: Params,
        batch: Batch,
        teacher: Teacher | None,
        all_sum: AllSum = lambda sums: sums,
    ) -> tuple[Params, Totals]:
        criterion = self.criterion
        trainable, frozen = split_trainable(self.settings, self.model, params)

        def call(method: Callable[..., Any], trainable: Params, microbatch: Batch) -> Any:
            model = self.model.bind(merge(trainable, frozen), teacher, is_fused)
            return method(model, microbatch, Dropout(self._dropout, microbatch["seeds"]))

        if criterion.needs_whole_batch:
            embed = functools.partial(call, criterion.microbatch_embeddings)
            is_cut = self._cuts_padding(batch["input_ids"].shape[1])
            loss, cut = criterion.whole_batch_loss, criterion.token_arrays if is_cut else ()
            return cached_gradients(embed, loss, trainable, batch, microbatches, all_sum, cut)
        own_loss = functools.partial(call, criterion.loss)
        return accumulated_gradients(
            own_loss, criterion.minimised, trainable, batch, microbatches, all_sum
        )

    def compile(self, batch: Batch) -> futures.Future[Any]:
        """Returns the step for batches of this shape. It compiles in the background."""
        batch_size, length = batch["input_ids"].shape
        shape = frozenset((name, x.shape) for name, x in batch.items())
        if shape not in self._compiled:
            say(f"Compiling the training step for {batch_size} x {length} tokens.")
            compiler = futures.ThreadPoolExecutor(1)
            self._compiled[shape] = compiler.submit(
                self.jitted_step.lower(*self.abstract_arguments(batch)).compile
            )
            compiler.shutdown(wait=False)
        return self._compiled[shape]

    def abstract_arguments(self, batch: Batch) -> tuple[TrainState, Batch, Teacher | None]:
        """Returns the shapes and shardings that `jitted_step` takes."""
        return (
            self.abstract_state,
            batch,
            meshes.abstract(self.criterion.teacher_weights, self.mesh),
        )

    def jit(self, function: Callable[[Model, Batch], Any]) -> Callable[[Params, Batch], Any]:
        """Compiles `function` for the sharded weights of a state, as evaluation needs."""
        jitted = inference.jit(self.model, function, self.mesh, self.is_fused)
        return lambda params, batch: jitted(params, batch, self._teacher)

    def initial_state(self, params: Params) -> TrainState:
        # The optimiser's state starts as zeros. One small program for each shape makes them.
        zeros = jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self.abstract_state.optimizer
        )
        return self._state(0, params, zeros)

    def restored_state(self, step: int, params: Params, optimizer: optax.OptState) -> TrainState:
        """Takes NumPy arrays, whichever mesh saved them."""
        return self._state(step, params, meshes.shard_whole(optimizer, self._shardings.optimizer))

    def shard(self, params: Params) -> Params:
        return meshes.shard_whole(params, self._shardings.params)

    def unshard(self, params: Params) -> Params:
        """Returns NumPy arrays, whole on every host."""
        gather = jax.jit(lambda x: x, out_shardings=meshes.replicated(self.mesh))
        return jax.tree.map(np.array, gather(params))

    def microbatch_size(self, length: int) -> int:
        size = self.settings.microbatch_size * max(self._full_length // length, 1)
        # The fewer rows a microbatch has, the more of their padding can be cut.
        usual = max(_MICROBATCH_TOKENS // (2 if self._cuts_padding(length) else 1) // length, 1)
        return min(size or usual, usual) if meshes.is_cpu(self.mesh) else size or usual

    def _cuts_padding(self, length: int) -> bool:
        is_allowed = bool(self.criterion.token_arrays)
        return is_allowed and meshes.is_cpu(self.mesh) and length > _LONGEST_UNCUT

    def accumulation_steps(self, batch_size: int, length: int) -> int:
        if self.criterion.needs_whole_batch and not self.settings.microbatch_size:
            # In microbatches such a loss takes two forward passes, so one is worth more memory.
            values = self.model.family.activations(length, False, self.settings.remat)
            most = _WHOLE_CPU_BATCH_BYTES if meshes.is_cpu(self.mesh) else _WHOLE_BATCH_BYTES
            if 4 * values * length * batch_size / self.mesh.size <= most:
                return 1
        return -(-batch_size // (self.mesh.size * self.microbatch_size(length)))

    def flops(self, batch: Batch) -> float:
        """Counts the model's matmuls in one step: the layers' by formula, and the heads' as traced.

        A layer's forward pass and its two gradients each cost a third.
        """
        batch_size, length = batch["input_ids"].shape
        trained = 1 - self.settings.freeze_layers / self.model.config.layers
        backpropagated = trained if self.settings.freeze_embeddings else 1
        flops = self.model.family.training_flops(batch_size, length)
        flops *= (1 + backpropagated + trained) / 3
        if teacher := self.criterion.teacher_weights:
            flops += family_of(teacher.config).training_flops(batch_size, length) / 3
        shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in batch.items()}
        shapes["seeds"] = jax.ShapeDtypeStruct((batch_size,), jnp.uint32)
        trace = jax.make_jaxpr(functools.partial(self._own_gradients, 1, False))
        traced = trace(self.model.shapes, shapes, teacher)
        return flops + sum(each.flops for each in head_matmuls(traced))

    @functools.cached_property
    def _teacher(self) -> Teacher | None:
        """It is whole on every device."""
        teacher = self.criterion.teacher_weights
        shardings = jax.tree.map(lambda _: meshes.replicated(self.mesh), teacher)
        return meshes.shard_whole(teacher, shardings)

    def _first_state(self, params: Params) -> TrainState:
        trainable, _ = split_trainable(self.settings, self.model, params)
        optimizer = make_optimizer(self.settings, self.model, self.schedule, self.mesh)
        zero = jnp.zeros((), jnp.int32)
        return TrainState(zero, params, optimizer.init(trainable), zero, self.schedule.as_arrays())

    def _state(self, step: int, params: Params, optimizer: optax.OptState) -> TrainState:
        numbers = np.int32(step), np.int32(self._seed), self.schedule.as_arrays()
        count, seed, schedule = jax.tree.map(
            lambda x: meshes.shard_whole(np.asarray(x), self._shardings.step), numbers
        )
        return TrainState(count, self.shard(params), optimizer, seed, schedule)
