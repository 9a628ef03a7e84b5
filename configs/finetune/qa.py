"""Extractive reading comprehension.

python -m pert_jax.finetune --config=configs/finetune/qa.py --config.init_from=MODEL \\
    --config.data.train=train.json --config.data.eval=dev.json
"""

from ml_collections import ConfigDict

from pert_jax.config import finetuning_config


def get_config() -> ConfigDict:
    return finetuning_config("qa")
