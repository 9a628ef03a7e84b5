"""Continues a published encoder on text of your own domain, and keeps its masked-token head.

python -m pert_jax.train --config=configs/adapt.py \\
    --config.init_from=google-bert/bert-base-chinese --config.data.source=corpus/

`adapt:mlm` leaves out the shuffling and the pointer head.
"""

from ml_collections import ConfigDict

from pert_jax.config import REQUIRED, pretraining_config, wants_latest_recipe
from pert_jax.errors import InputError


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "mlm"):
        raise InputError(f"adapt has no variant :{variant}. Leave :{variant} out, or use :mlm.")
    config = pretraining_config()
    config.update(init_from=REQUIRED, objective=variant or "perlm+mlm", eval_at_start=True)
    config.mlm.selection = "token"  # As most BERTs were taught. Whole words cost more accuracy.
    config.model.dropout = 0.0
    config.train.update(warmup=0.06, eval_every=1000, checkpoint_every=1000)
    if not wants_latest_recipe():
        config.data.seq_len = 256
        config.train.update(steps=10_000, batch_size=64, learning_rate=1e-4)
        return config
    config.update(recipe_version=2, rate_times_hidden=0.096)
    config.data.seq_len = 128
    config.perlm_mlm.pointer_weight = 0.1
    config.probe.repeats = 3
    config.train.update(batch_size=32, learning_rate=0.0)
    # Computed when it is read, so that it is 0 in a config file that sets train.steps.
    config.train.epochs = (5 * (1 // (config.train.get_ref("steps") + 1))).to_float()
    return config
