"""PERT-large. docs/pretraining.md says which of these values its authors confirm.

python -m pert_jax.train --config=configs/large.py --config.data.source=corpus/
"""

from ml_collections import ConfigDict

from pert_jax.config import apply_variant, pretraining_config


def get_config(variant: str = "") -> ConfigDict:
    config = pretraining_config()
    config.model.update(layers=24, hidden=1024, heads=16)
    # A warm-up of 10,000 steps. The microbatch fits the smallest TPU chip, v5e.
    config.train.update(steps=2_000_000, batch_size=128, microbatch_size=16, fsdp=True)
    config.train.update(learning_rate=1e-4, warmup=0.005)
    config.train.update(eval_every=10_000, checkpoint_every=2000, keep_every=250_000)
    config = apply_variant(config, variant)
    if variant:  # docs/measurements.md has the evidence for these.
        config.model.heads = 8
        config.train.update(steps=560_000, warmup=0.05, decay=0.2)
    if variant == "modern":  # ModernBERT-large's published size, with the same token budget
        config.model.update(layers=28, heads=16, intermediate=2624)
        config.data.update(vocab_size=50_368, seq_len=1024)
        config.train.update(steps=280_000, microbatch_size=4)
    return config
