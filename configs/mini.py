"""A 4 x 256 model, for one accelerator or a night on a workstation.

python -m pert_jax.train --config=configs/mini.py --config.data.source=corpus/
"""

from ml_collections import ConfigDict

from pert_jax.config import MATCHING_WEIGHT, MAX_EPOCHS, apply_variant, pretraining_config


def get_config(variant: str = "") -> ConfigDict:
    config = pretraining_config()
    config.update(objective="perlm+mlm", max_epochs=MAX_EPOCHS)
    config.matching.weight = MATCHING_WEIGHT
    config.data.update(vocab_size=16_000, seq_len=128)
    config.model.update(layers=4, hidden=256, heads=4, init="neighbour")
    config.train.update(steps=50_000, batch_size=128, microbatch_size=128)
    config.train.update(learning_rate=5e-4, warmup=0.02, eval_every=1000, checkpoint_every=1000)
    config = apply_variant(config, variant)
    if variant:
        config.train.update(steps=10_000, warmup=0.05)
    if variant == "fast":  # docs/measurements.md has the evidence for these.
        config.model.init = "counts"
        config.train.vector_rate_factor = 8.0
    return config
