"""Text embeddings, from pairs, triplets, scored pairs or a BEIR folder.

python -m pert_jax.finetune --config=configs/finetune/embed.py --config.init_from=MODEL \\
    --config.data.train=pairs.jsonl
"""

from ml_collections import ConfigDict

from pert_jax.config import finetuning_config


def get_config() -> ConfigDict:
    return finetuning_config("embed")
