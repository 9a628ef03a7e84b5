"""Named entities.

python -m pert_jax.finetune --config=configs/finetune/ner.py --config.init_from=MODEL \\
    --config.data.train=train.conll --config.data.eval=dev.conll
"""

from ml_collections import ConfigDict

from pert_jax.config import finetuning_config


def get_config() -> ConfigDict:
    return finetuning_config("ner")
