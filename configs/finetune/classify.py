"""Classification of texts or pairs.

python -m pert_jax.finetune --config=configs/finetune/classify.py --config.init_from=MODEL \\
    --config.data.train=train.tsv --config.data.eval=dev.tsv
"""

from ml_collections import ConfigDict

from pert_jax.config import finetuning_config


def get_config() -> ConfigDict:
    return finetuning_config("classify")
