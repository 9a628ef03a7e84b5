"""A run in three phases, whose decay has long sequences of better text, as ModernBERT's did.

pert-jax train --config=examples/long_decay.py --workdir=runs/long

Put general text in corpus/, and long documents of high quality in books/.
"""

from ml_collections import ConfigDict

from pert_jax.config import pretraining_config


def get_config() -> ConfigDict:
    config = pretraining_config(like="base:modern")
    # data.seq_len is the longest of the phases, and a batch has this many sequences of it.
    config.data.update(source="corpus/", seq_len=8192)
    config.train.update(batch_size=32, microbatch_size=1, decay=0.15)
    config.phases = [
        {"steps": 2000, "data.seq_len": 16},  # Short sequences get the model away from chance.
        {
            "data.seq_len": 1024,
            "mlm.rate": 0.3,
        },  # It takes the steps that are left.
        {"share": config.train.decay, "data.mixture": [("books/", 3), ("corpus/", 1)]},
    ]
    return config
