"""What a user would do without pert_jax: masked language modelling with transformers' `Trainer`.

It gets our architecture and our tokenised corpus, and is not charged for preparing them.
"""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.training_runs import tuned_rate
from pert_jax.data import store
from pert_jax.data.corpus import PackedCorpus
from pert_jax.data.sequences import Sequences
from pert_jax.data.workers import core_count
from pert_jax.runtime import storage

_BATCH, _HELD_OUT = 32, 512
_FIRST_RATE, _SEARCH_STEPS = 2e-3, 400
_LENGTH_EXPONENT = -0.24  # The best rate falls with the steps, as in our own rule.


def pretrained(
    like: Path, corpus: PackedCorpus, seconds: float, home: Path
) -> tuple[Path, dict[str, float]]:
    """Returns the model's folder and its scores, after about so many `seconds` of CPU time.

    `like` is an export, which gives the architecture and the tokenizer, but no weights.
    """
    torch.set_num_threads(core_count())

    def run(rate: float, steps: int) -> tuple[Path, dict[str, float]]:
        folder = home / f"{steps}-{rate:g}"
        return folder, storage.remembered(
            storage.path(f"{folder}.json"), lambda: _train(like, corpus, rate, steps, folder)
        )

    rate = tuned_rate(lambda rate: run(rate, _SEARCH_STEPS)[1]["loss"], _FIRST_RATE)
    length = seconds / run(rate, _SEARCH_STEPS)[1]["seconds"]  # In runs of the search
    return run(float(f"{rate * length**_LENGTH_EXPONENT:.2g}"), round(length * _SEARCH_STEPS))


class _Rows(torch.utils.data.Dataset):
    def __init__(self, sequences: Sequences, count: int) -> None:
        self._ids = next(sequences.batches(0, min(count, len(sequences)))) & store.ID_MASK

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        return {"input_ids": self._ids[index].tolist()}


class _Clock(transformers.TrainerCallback):
    """Each step's CPU time goes into the log, which a checkpoint keeps."""

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.process_time()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        state.log_history.append({"seconds": time.process_time() - self._started})


def _train(
    like: Path, corpus: PackedCorpus, rate: float, steps: int, folder: Path
) -> dict[str, float]:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(like)
    # Only the masked tokens get logits, and there is no dropout. Both help the peer.
    config = transformers.AutoConfig.from_pretrained(
        like, sparse_prediction=True, embedding_dropout=0.0, mlp_dropout=0.0
    )
    arguments = transformers.TrainingArguments(
        str(folder / "checkpoints"),
        max_steps=steps,
        per_device_train_batch_size=_BATCH,
        learning_rate=rate,
        warmup_steps=0.06,
        weight_decay=0.01,
        adam_beta2=0.98,
        save_steps=100,
        save_total_limit=2,
        prediction_loss_only=True,
        report_to="none",
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForMaskedLM.from_config(config),
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer),
        _Rows(corpus.full_length, steps * _BATCH),
        _Rows(corpus.held_out, _HELD_OUT),
        processing_class=tokenizer,
        callbacks=[_Clock()],
    )
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoints/checkpoint-*")))
    trainer.save_model(str(folder))
    seconds = sum(each.get("seconds", 0) for each in trainer.state.log_history)
    transformers.set_seed(0)  # Every rate is scored on the same masks.
    loss = float(np.nan_to_num(trainer.evaluate()["eval_loss"], nan=math.inf))
    return {"loss": loss, "seconds": seconds, "steps": steps, "learning_rate": rate}
