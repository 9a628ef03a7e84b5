"""The same step on transformers' encoder. On a GPU it is compiled, and computes in bfloat16."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.our_step import made_up_batch
from pert_jax.formats import transformers_names
from pert_jax.formats.model import ModelSpec
from pert_jax.model.families import new_architecture
from pert_jax.settings.pretraining import PretrainSettings


def pytorch_step(
    settings: PretrainSettings, vocab_size: int, repeats: int = 1, device: str = "cpu"
) -> Callable[[], None]:
    """Each call takes `repeats` steps, and waits."""
    length, dropout, on_gpu = settings.data.seq_len, settings.model.dropout, device != "cpu"
    size = new_architecture(settings.model, vocab_size, length)
    config = transformers_names.to_config(ModelSpec(size, "", length))
    config |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config |= dict.fromkeys((f"{x}_token_id" for x in ("pad", "bos", "eos", "cls", "sep")), None)
    bert = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config))
    bert.pooler = None
    types = ["token_type_ids"] * bool(size.type_vocab_size)
    head = torch.nn.Sequential(
        torch.nn.Linear(size.hidden, size.hidden),
        torch.nn.GELU(),
        torch.nn.Dropout(dropout),
        torch.nn.LayerNorm(size.hidden, 1e-12),
    )
    heads = torch.nn.ModuleList([head, copy.deepcopy(head)]).to(device)
    bias = torch.nn.Parameter(torch.zeros(length, device=device))
    weights = [*bert.to(device).train().parameters(), *heads.parameters(), bias]
    optimizer = torch.optim.AdamW(weights, 1e-4, eps=1e-6, fused=True)
    arrays = made_up_batch(settings, vocab_size)
    batch = {name: torch.tensor(x, device=device).long() for name, x in arrays.items()}

    def loss(batch: dict[str, Any]) -> Any:
        # There is no mask, so that PyTorch is free to use its fastest attention kernel.
        hidden = bert(
            batch["input_ids"], **dict.fromkeys(types, batch["type_ids"])
        ).last_hidden_state
        slots = hidden.take_along_dim(batch["positions"][..., None], 1)
        logits = head(slots) @ hidden.mT + bias
        pointed = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), batch["targets"].flatten()
        )
        if (masked := batch.get("masked_positions")) is None:
            return pointed
        logits = (
            heads[1](hidden.take_along_dim(masked[..., None], 1))
            @ bert.get_input_embeddings().weight.T
        )
        answers = batch["original_ids"].take_along_dim(masked, 1)
        return pointed + torch.nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten())

    forward = torch.compile(loss) if on_gpu else loss

    def take_steps() -> None:
        for _ in range(repeats):
            with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
                value = forward(batch)
            value.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        bias[0].item()

    return take_steps
