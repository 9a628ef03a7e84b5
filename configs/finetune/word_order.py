"""Word order recovery. It makes its own examples from plain text.

python -m pert_jax.finetune --config=configs/finetune/word_order.py --config.init_from=MODEL
"""

from ml_collections import ConfigDict

from pert_jax.config import finetuning_config


def get_config() -> ConfigDict:
    config = finetuning_config("word_order")
    config.data.train = "builtin"
    return config
