"""An encoder for about four hours of one CPU core, with fewer parameters than BERT-Tiny.

python -m pert_jax.train --config=configs/laptop.py --config.data.source=corpus/
"""

from ml_collections import ConfigDict

from pert_jax.config import apply_variant, pretraining_config


def get_config() -> ConfigDict:
    config = apply_variant(pretraining_config(), "modern")
    # At this length the model learns without short stages, and those hold few pairs of texts.
    config.update(objective="perlm+mlm", stages="")
    # On a CPU, the whole vocabulary's logits would cost more than the layers do.
    config.mlm.update(rate=0.3, sampled_tokens=512)
    config.matching.weight = 1.0
    config.data.update(vocab_size=16_000, seq_len=128, lowercase=True)
    # Wide heads in global layers have more dimensions that rotate slowly, and so can match tokens.
    config.model.update(layers=4, hidden=192, heads=3, global_every=1, init="counts")
    config.train.update(steps=19_000, batch_size=32, warmup=0.02, vector_rate_factor=8.0)
    config.train.update(eval_every=2000, checkpoint_every=500)
    return config
