"""The demo: a few minutes on a laptop, offline, on the built-in corpus.

python -m pert_jax.train --config=configs/tiny.py
"""

from ml_collections import ConfigDict

from pert_jax.config import MATCHING_WEIGHT, MAX_EPOCHS, apply_variant, pretraining_config


def get_config(variant: str = "") -> ConfigDict:
    config = pretraining_config()
    config.update(objective="perlm+mlm", max_epochs=MAX_EPOCHS)
    config.matching.weight = MATCHING_WEIGHT
    config.data.update(source="builtin", vocab_size=4096, seq_len=64, eval_fraction=0.02)
    config.model.update(layers=2, hidden=128, heads=4, init="neighbour", dropout=0.0)
    config.train.update(steps=1500, batch_size=32, learning_rate=2e-3, warmup=0.05)
    config.train.update(eval_every=500, checkpoint_every=500)
    config = apply_variant(config, variant)
    if variant == "fast":  # docs/measurements.md has the evidence for these.
        config.model.init = "counts"
        config.train.vector_rate_factor = 8.0
    return config
