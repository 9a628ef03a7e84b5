"""Three objectives and no pretraining, with 2 x 128 models. docs/pretraining.md has the method.

python -m pert_jax.study --config=configs/study.py --config.data.source=corpus/ \\
    --config.ner.data.train=train.conll --config.ner.data.eval=dev.conll

`study:adapt` continues `init_from` with two objectives, and compares them with it.
"""

from ml_collections import ConfigDict

from pert_jax.config import REQUIRED, pretraining_config, study_config
from pert_jax.errors import InputError


def get_config(variant: str = "") -> ConfigDict:
    config = study_config()
    config.update(objectives="perlm+mlm,mlm,perlm", equal_time=True, rate_widenings=3)
    config.length_exponent = -0.24  # From the ladder in docs/measurements.md
    config.data.update(seq_len=64, eval_fraction=0.02)
    config.model.update(init="neighbour", dropout=0.0)
    config.train.update(steps=5000, batch_size=32, optimizer="muon", learning_rate=1e-3)
    config.train.update(warmup=0.05, eval_every=1000)
    for task in (config.classify, config.ner, config.qa, config.word_order):
        task.dropout = 0.0  # Few examples are seen twice.
        task.train.update(optimizer="muon", learning_rate=1e-3, microbatch_size=64)
    # Only as many examples are tokenised as the steps will use.
    config.classify.data.update(seq_len=128, max_train_examples=8000, max_eval_examples=2000)
    config.classify.train.update(steps=250)
    config.ner.data.update(seq_len=64, max_train_examples=12_800, max_eval_examples=2000)
    config.ner.train.update(steps=400)
    config.qa.data.update(seq_len=128, stride=80, max_question_tokens=32, max_answer_tokens=30)
    config.qa.data.update(max_train_examples=2400, max_eval_examples=600)
    config.qa.train.update(steps=800, batch_size=16)
    config.word_order.data.update(seq_len=64, max_train_examples=32_000, max_eval_examples=3000)
    config.word_order.train.update(steps=1000)
    config.classify.update(few_labels=200, few_steps=40)
    config.ner.update(few_labels=500, few_steps=100)
    if variant == "adapt":
        _continue_a_published_model(config)
    elif variant:
        raise InputError(f"study has no variant :{variant}. Leave :{variant} out, or use :adapt.")
    else:
        config.data.vocab_size = 4096
        config.model.update(layers=2, hidden=128, heads=4)
    return config


def _continue_a_published_model(config: ConfigDict) -> None:
    """The searches start from rates that suit a base model, and widen for a smaller one."""
    adapt = pretraining_config(like="adapt")
    config.update(init_from=REQUIRED, objectives="perlm+mlm,mlm", length_exponent=0.0)
    config.update({name: adapt[name].to_dict() for name in ("perlm", "mlm", "perlm_mlm", "train")})
    config.data.seq_len = adapt.data.seq_len
    config.train.update(steps=0, epochs=adapt.max_epochs, learning_rate=1e-4)
    for task in (config.classify, config.ner, config.qa, config.word_order):
        task.dropout = 0.1
        task.train.update(optimizer="adamw", learning_rate=5e-5)
