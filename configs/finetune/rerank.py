"""A cross-encoder that orders a query's documents, from the files that `embed` reads.

python -m pert_jax.finetune --config=configs/finetune/rerank.py --config.init_from=MODEL \\
    --config.data.train=pairs.jsonl
"""

from ml_collections import ConfigDict

from pert_jax.config import finetuning_config


def get_config() -> ConfigDict:
    config = finetuning_config("rerank")
    config.train.batch_size = 8  # Each row is a right document and several wrong ones.
    return config
