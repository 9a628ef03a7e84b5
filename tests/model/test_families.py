"""Every family against transformers: its ids, its states, its heads, and its way in and out."""

import dataclasses
import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import transformers
from published_models import FAMILIES, TEXTS, edit_config, publish, pytorch_outputs
from toy_runs import corpus_text, run, weights

import pert_jax
from pert_jax.errors import InputError
from pert_jax.formats.opening import open_model
from pert_jax.model import families
from pert_jax.model.initialisation import initial_params
from pert_jax.model.model import ModelDef
from pert_jax.objectives.mlm import Mlm, token_logits
from pert_jax.settings.objectives import MlmSettings

every_family = pytest.mark.parametrize("family", FAMILIES)
HEADS = (
    "",
    "ForMaskedLM",
    *(f"For{x}" for x in ("SequenceClassification", "TokenClassification", "QuestionAnswering")),
)
MODERN_OPTIONS = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True),
    "decoder_bias": False,
    "hidden_activation": "silu",
    "classifier_activation": "relu",
    "norm_eps": 1e-2,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 50.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 7.0},
    },
}


def assert_same_ids_and_states(ours, theirs, texts):
    model = pert_jax.load(ours)
    for text, hidden in zip(texts, model.encode(texts), strict=True):
        ids, outputs = pytorch_outputs(theirs, text)
        assert model.tokenizer.encode(*[text] if isinstance(text, str) else text) == ids
        expected = outputs.last_hidden_state[0].numpy()
        assert np.abs(hidden - expected).max() < 1e-4 * np.abs(expected).max()


def assert_same_tensors(before, out):
    """Only a pooler, which nothing here has trained, may be missing from the export."""
    before, after = map(safetensors.numpy.load_file, (before, out / "model.safetensors"))
    assert all("pooler" in name or "position_ids" in name for name in before.keys() ^ after.keys())
    assert all(before[x].tobytes() == after[x].tobytes() for x in before.keys() & after.keys())


@every_family
def test_ids_and_states_match_pytorch_before_and_after_an_export(tmp_path, family):
    folder = publish(tmp_path / "model", family)
    mask = transformers.AutoTokenizer.from_pretrained(folder).mask_token
    texts = [*TEXTS, f"The {mask} sees.", ""]
    run("export", folder, tmp_path / "out")
    for each in (folder, tmp_path / "out"):
        assert_same_ids_and_states(folder, each, texts)


def test_a_modernbert_matches_pytorch_at_2000_tokens(tmp_path):
    folder, text = publish(tmp_path, "modernbert", local_attention=128), corpus_text(60)
    assert 2000 < len(pert_jax.load(folder).tokenizer.encode(text)) < 4096
    assert_same_ids_and_states(folder, folder, [text, text[:900]])


@every_family
@pytest.mark.parametrize("head", HEADS)
def test_import_then_export_is_bit_identical_and_keeps_the_class(tmp_path, family, head):
    folder = publish(tmp_path / "model", family, head)
    run("export", folder, tmp_path / "out")
    assert_same_tensors(folder / "model.safetensors", tmp_path / "out")
    before, after = (
        json.loads((x / "config.json").read_text()) for x in (folder, tmp_path / "out")
    )
    assert after["architectures"] == before["architectures"]
    assert all(after[key] == before[key] for key in after.keys() & before.keys() if before[key])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        *((family, {"tie_word_embeddings": False}) for family in FAMILIES),
        ("roberta", {"hidden_act": "relu"}),
        ("modernbert", MODERN_OPTIONS),
    ],
)
def test_the_published_masked_token_head_gives_pytorchs_logits(tmp_path, family, options):
    folder = publish(tmp_path / "model", family, **options)
    run("export", folder, tmp_path / "out")
    saved = open_model(str(folder), with_mlm_head=True)
    ids = np.array([saved.tokenizer.encode(TEXTS[0] * 2)])
    structure = ModelDef(saved.spec.architecture, Mlm(MlmSettings()).heads)
    model = structure.bind(initial_params(structure, 0, saved.params))
    ours = token_logits(model, model.encoder(ids), np.arange(ids.size)[None])
    for each in (folder, tmp_path / "out"):
        expected = pytorch_outputs(each, TEXTS[0] * 2, "ForMaskedLM")[1].logits
        np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_a_modernbert_with_only_global_layers_stays_so_in_transformers(toy, tmp_path):
    keys = toy.keys(train__steps=2, model__global_every=1)
    pert_jax.run("tiny:modern", tmp_path / "run", keys)
    run("export", tmp_path / "run", tmp_path / "out")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert config.layer_types == ["full_attention"] * 2
    assert_same_ids_and_states(tmp_path / "run", tmp_path / "out", [corpus_text()[:1500]])
    keys = toy.keys(init_from=tmp_path / "run", model__global_every=2)
    with pytest.raises(InputError, match=r"global_every is 2, and \S+ has 1"):
        pert_jax.run("tiny:modern", tmp_path / "other", keys)


def test_both_spellings_of_a_modernbert_config_mean_the_same(tmp_path):
    older = {"global_attn_every_n_layers": 2, "global_rope_theta": 50.0, "local_rope_theta": 7.0}
    folder = publish(tmp_path / "model", "modernbert")
    edit_config(folder, layer_types=None, rope_parameters=None, **older)
    assert_same_ids_and_states(folder, folder, TEXTS[:1])
    run("export", folder, tmp_path / "out")
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written.items() >= older.items()
    assert written["layer_types"] == ["full_attention", "sliding_attention", "full_attention"]


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("bert", "model_type", "deberta-v2"),
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "pruned_heads", {"0": [1]}),
        ("roberta", "is_decoder", True),
        ("xlm-roberta", "add_cross_attention", True),
        ("xlm-roberta", "auto_map", {"AutoModel": "own.Model"}),
        ("distilbert", "activation", "mish"),
        ("distilbert", "dim", "32"),
        ("modernbert", "rope_scaling", {"rope_type": "yarn", "factor": 2}),
        ("modernbert", "rope_parameters", {"full_attention": {"rope_type": "linear"}}),
        ("modernbert", "layer_types", ["chunked_attention"] * 3),
        ("modernbert", "classifier_pooling", "max"),
        ("modernbert", "head_dim", 8),
        ("modernbert", "quantization_config", {"bits": 4}),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, key, value):
    edit_config(publish(tmp_path, family), **{key: value})
    with pytest.raises(InputError, match=value if key == "model_type" else f"sets {key} to"):
        pert_jax.load(tmp_path)


@every_family
def test_every_option_of_transformers_is_read_or_refused_or_changes_no_output(family):
    """It fails when transformers gains an option, until someone decides which of these it is."""
    ours = families.FAMILIES[family]
    known = {theirs for theirs, _ in ours.config_keys.values()} | set(ours.fixed_options)
    known |= {"layer_types", "rope_parameters"}
    harmless = ("dropout", "initializer", "_token_id", "use_cache", "sparse_pred", "deterministic")
    harmless += ("sinusoidal_pos_embds",)  # How a new table starts. A saved one is in the file.
    harmless += ("summary_",)  # Only the class for multiple choice reads these.
    theirs, base = (
        {field.name for field in dataclasses.fields(each)}
        for each in (transformers.CONFIG_MAPPING[family], transformers.PreTrainedConfig)
    )
    assert "vocab_size" in theirs - base
    assert not [x for x in theirs - base - known if not any(part in x for part in harmless)]
    defaults = transformers.CONFIG_MAPPING[family]()
    for key, default in ours.config_keys.values():
        assert getattr(defaults, key, default) == default, key


def test_an_mpnets_far_distances_and_an_electra_with_no_projection(tmp_path):
    for family, options in (("mpnet", {}), ("electra", {"embedding_size": 32})):
        folder = publish(tmp_path / family, family, "", **options)
        assert_same_ids_and_states(folder, folder, [TEXTS[0] * 30])


def test_a_roberta_with_only_its_vocabulary_and_merges_loads(tmp_path):
    folder = publish(tmp_path / "model", "roberta")
    old = shutil.copytree(folder, tmp_path / "old", ignore=shutil.ignore_patterns("tokenizer*"))
    transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.model.save(str(old))
    assert_same_ids_and_states(old, folder, TEXTS)
    assert np.array_equal(weights(old), weights(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"),
        *("distilbert/distilbert-base-uncased", "answerdotai/ModernBERT-base"),
    ],
)
def test_published_models_match_pytorch_and_export_bit_identical(hub_model, tmp_path, name):
    texts = [*TEXTS, "Paris is the <mask> or [MASK] of 👩‍👩‍👧."]
    assert_same_ids_and_states(hub_model(name), name, texts)
    if "Modern" in name:
        # In float32, PyTorch's own rounding takes a third of the tolerance at this length.
        text, exact = corpus_text(60)[:6000], transformers.AutoModel.from_pretrained(name).double()
        inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
        expected = exact.requires_grad_(False)(**inputs).last_hidden_state[0].numpy()
        (hidden,) = pert_jax.load(name).encode([text])
        assert len(hidden) > 2000
        assert np.abs(hidden - expected).max() < 1e-4 * np.abs(expected).max()
    run("export", name, tmp_path / "out")
    assert_same_tensors(
        huggingface_hub.hf_hub_download(name, "model.safetensors"), tmp_path / "out"
    )
    assert_same_ids_and_states(name, tmp_path / "out", texts)
    shutil.rmtree(tmp_path / "out")
