"""The keys that text-embeddings-inference's config structs require, and that vLLM reads."""

import json

import pytest
from published_models import FAMILIES, publish
from toy_runs import run

EVERY = "model_type architectures max_position_embeddings pad_token_id vocab_size num_labels "
LAYERS = "hidden_size num_hidden_layers num_attention_heads intermediate_size initializer_range "
BERT = LAYERS + (
    "hidden_act hidden_dropout_prob attention_probs_dropout_prob type_vocab_size layer_norm_eps"
)
OTHERS = {
    "mpnet": BERT.replace("type_vocab_size", "relative_attention_num_buckets"),
    "distilbert": "dim n_layers n_heads hidden_dim activation",
    "modernbert": LAYERS
    + "hidden_activation initializer_cutoff_factor norm_eps layer_norm_eps norm_bias eos_token_id "
    "bos_token_id cls_token_id sep_token_id global_rope_theta local_rope_theta attention_bias "
    "attention_dropout global_attn_every_n_layers local_attention classifier_activation",
}


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_has_every_key_that_the_servers_need(tmp_path, family):
    run("export", publish(tmp_path / "in", family, "ForSequenceClassification"), tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert not set((EVERY + OTHERS.get(family, BERT)).split()) - config.keys()
