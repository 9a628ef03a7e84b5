"""Extractive reading comprehension.

python -m pert_jax.finetune --config=configs/finetune/qa.py --config.init_from=MODEL \\
    --config.data.train=train.json --config.data.eval=dev.json
"""

from ml_collections import ConfigDict

from pert_jax.config import finetuning_config


def get_config() -> ConfigDict:
    config = finetuning_config("qa")
    config.data.update(seq_len=512, stride=128)
    config.train.update(epochs=2, batch_size=32, microbatch_size=8, learning_rate=3e-5)
    return config
