"""A step's memory and time by arithmetic, for GPUs and for machines without the TPU compiler."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp

from pert_jax.model.dropout import NO_DROPOUT
from pert_jax.model.model import Batch, ModelDef
from pert_jax.tools.plan.tpu_compiler import Estimate, bytes_per_chip
from pert_jax.training.hardware import Slice
from pert_jax.training.step import Trainer


def estimate(trainer: Trainer, batch: Batch, hardware: Slice) -> Estimate:
    """The time is at the utilisation that the compiler estimated for base on this chip."""
    memory, chip = _memory_bytes(trainer, batch), hardware.chip
    if memory > chip.memory_bytes:
        return Estimate(memory)
    flops = trainer.flops(*batch["input_ids"].shape)
    return Estimate(memory, flops / (hardware.chips * chip.peak_flops * chip.base_utilisation))


def _memory_bytes(trainer: Trainer, batch: Batch) -> int:
    """Per chip: the state, what a step makes of the weights, and one microbatch's activations."""
    config, state = trainer.model.config, trainer.abstract_state
    batch_size, length = batch["input_ids"].shape
    accumulation_steps = trainer.accumulation_steps(batch_size, length)
    microbatch_size = -(-batch_size // (trainer.mesh.size * accumulation_steps))
    item_bytes = jnp.dtype(trainer.dtype).itemsize

    # Whole on every chip: the weights in the compute type, a gradient, and what FSDP gathers.
    parameters = sum(x.size for x in jax.tree.leaves(state.params))
    weights = parameters * (item_bytes + 4 + 4 * trainer.settings.fsdp)
    accumulated = 4 * parameters if accumulation_steps > 1 else 0

    layers = trainer.model.family.activations(length)
    kept = max(layers) + config.layers * config.hidden if trainer.settings.remat else sum(layers)
    logits = 2 * 4 * _logits_per_sequence(trainer, batch)  # In float32, with their gradients
    activations = microbatch_size * (length * kept * item_bytes + logits)
    return bytes_per_chip(trainer.abstract_arguments(batch)) + weights + accumulated + activations


def _logits_per_sequence(trainer: Trainer, batch: Batch) -> int:
    """The outputs of the loss's float32 matmuls, in a model with no layers: they are the heads'."""
    criterion, teacher = trainer.criterion, trainer.criterion.teacher_weights
    layers = 1 if teacher else 0  # A student's loss reads its last layer.
    config = dataclasses.replace(trainer.model.config, layers=layers)
    model = ModelDef(config, criterion.heads, jnp.bfloat16)
    one = {name: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype) for name, x in batch.items()}
    loss = jax.jit(
        lambda params, teacher, x: criterion.loss(model.bind(params, teacher), x, NO_DROPOUT)
    )
    shapes = re.findall(
        r"dot_general.* -> tensor<([\dx]+)xf32>", loss.lower(model.shapes, teacher, one).as_text()
    )
    return sum(math.prod(map(int, shape.split("x"))) for shape in shapes)
