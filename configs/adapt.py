"""Continues a published encoder on text of your own domain, and keeps its masked-token head.

python -m pert_jax.train --config=configs/adapt.py \\
    --config.init_from=google-bert/bert-base-chinese --config.data.source=corpus/

`adapt:mlm` leaves out the shuffling and the pointer head.
"""

from ml_collections import ConfigDict

from pert_jax.config import REQUIRED, pretraining_config
from pert_jax.errors import InputError


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "mlm"):
        raise InputError(f"adapt has no variant :{variant}. Leave :{variant} out, or use :mlm.")
    config = pretraining_config()
    config.update(init_from=REQUIRED, objective=variant or "perlm+mlm", eval_at_start=True)
    config.mlm.selection = "token"  # As most BERTs were taught. Whole words cost more accuracy.
    config.model.dropout = 0.0
    config.train.update(warmup=0.06, eval_every=1000, checkpoint_every=1000)
    config.update(rate_times_hidden=0.096, max_epochs=5)
    config.data.seq_len = 128
    config.perlm_mlm.pointer_weight = 0.1
    config.probe.repeats = 3
    config.train.update(steps=100_000, batch_size=32, learning_rate=None)
    return config
