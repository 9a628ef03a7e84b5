"""Named entities.

python -m pert_jax.finetune --config=configs/finetune/ner.py --config.init_from=MODEL \\
    --config.data.train=train.conll --config.data.eval=dev.conll
"""

from ml_collections import ConfigDict

from pert_jax.config import finetuning_config


def get_config() -> ConfigDict:
    config = finetuning_config("ner")
    config.data.update(seq_len=256)
    config.train.update(epochs=5, batch_size=32, microbatch_size=16, learning_rate=3e-5)
    return config
