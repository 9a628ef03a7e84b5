"""A small student follows a teacher of any family on unlabelled text, and takes its tokenizer.

python -m pert_jax.train --config=configs/distill.py \\
    --config.teacher=google-bert/bert-base-chinese --config.data.source=corpus/
"""

from ml_collections import ConfigDict

from pert_jax.config import MAX_EPOCHS, REQUIRED, pretraining_config


def get_config() -> ConfigDict:
    config = pretraining_config()
    config.update(objective="distill", teacher=REQUIRED, max_epochs=MAX_EPOCHS)
    config.data.update(seq_len=128)
    config.model.update(layers=6, hidden=384, heads=6, init="neighbour", dropout=0.0)
    config.train.update(steps=50_000, batch_size=256, optimizer="muon", learning_rate=None)
    config.train.update(warmup=0.05, eval_every=1000)
    return config
