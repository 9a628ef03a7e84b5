"""An encoder for about four hours of one CPU core, with fewer parameters than BERT-Tiny.

python -m pert_jax.train --config=configs/laptop.py --config.data.source=corpus/
"""

from ml_collections import ConfigDict

from pert_jax.config import apply_variant, pretraining_config


def get_config() -> ConfigDict:
    config = apply_variant(pretraining_config(), "modern")
    config.objective = "perlm+mlm"
    config.mlm.rate = 0.3  # As in ModernBERT's recipe
    # On a CPU, a larger vocabulary's logits would cost more than the layers do.
    config.data.update(vocab_size=8192, seq_len=128, lowercase=True)
    config.model.update(layers=4, hidden=192, heads=6)
    config.train.update(steps=10_000, batch_size=32, warmup=0.02)
    config.train.update(eval_every=2000, checkpoint_every=500)
    return config
