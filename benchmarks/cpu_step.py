"""A float32 training step with dropout 0.1 on the CPU, beside transformers' BertModel."""

from collections.abc import Callable, Iterator

import torch
import transformers

from benchmarks.measuring import Folders, Row, alternate, pretraining
from benchmarks.our_step import made_up_batch, our_step
from pert_jax.data.workers import core_count
from pert_jax.model import huggingface
from pert_jax.model.spec import Architecture, ModelSpec
from pert_jax.settings import PretrainSettings

_SIZES = {"tiny": (32, 30), "mini": (16, 9), "base": (2, 5)}  # Rows a step, and rounds


def rows(_: Folders) -> Iterator[Row]:
    torch.set_num_threads(core_count())
    for name, (batch_size, rounds) in _SIZES.items():
        settings = pretraining(name, {"train.batch_size": batch_size, "model.dropout": 0.1})
        steps = our_step(settings, settings.data.vocab_size), _pytorch_step(settings)
        ours, theirs = alternate(rounds, *steps)
        measure = f"CPU step, {name}, {batch_size} x {settings.data.seq_len}"
        yield Row(measure, "ms", 1000 * ours, 1000 * theirs)


def _pytorch_step(settings: PretrainSettings) -> Callable[[], None]:
    length = settings.data.seq_len
    size = Architecture.of(settings.model, settings.data.vocab_size, length)
    config = transformers.BertConfig(**huggingface.to_config(ModelSpec(size, "", length), 0))
    bert = transformers.BertModel(config, add_pooling_layer=False).train()
    head = torch.nn.Sequential(
        torch.nn.Linear(size.hidden, size.hidden),
        torch.nn.GELU(),
        torch.nn.Dropout(settings.model.dropout),
        torch.nn.LayerNorm(size.hidden, 1e-12),
    )
    bias = torch.nn.Parameter(torch.zeros(length))
    weights = [*bert.parameters(), *head.parameters(), bias]
    optimizer = torch.optim.AdamW(weights, 1e-4, eps=1e-6, fused=True)
    batch = {k: torch.tensor(x).long() for k, x in made_up_batch(settings, size.vocab_size).items()}

    def step() -> None:
        hidden = bert(batch["input_ids"], batch["segment_ids"], batch["type_ids"]).last_hidden_state
        slots = hidden.take_along_dim(batch["positions"][..., None], 1)
        logits = head(slots) @ hidden.mT + bias
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step
