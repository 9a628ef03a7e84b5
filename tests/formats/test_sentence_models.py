"""Each key of a sentence-transformers model is honoured and exported, or else refused."""

import json

import numpy as np
import pytest
import torch
from published_models import add_pooling, publish
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from toy_runs import flags, run

import pert_jax
from pert_jax.errors import InputError

TEXTS = ["The old cat sees my house. " * 4, "A dog follows your river.", "One bird."]
PROMPTS = {"query": "one ", "document": "that ", "clustering": "my "}


def loaded(folder):
    return SentenceTransformer(str(folder), device="cpu")


def published(home, dense=(), normalize=True, **options):
    torch.manual_seed(0)
    encoder = modules.Transformer(str(publish(home / "encoder", "bert", "")), max_seq_length=16)
    later = [modules.Dense(*each) for each in dense] + [modules.Normalize()] * normalize
    every = [encoder, modules.Pooling(32, "cls"), *later]
    SentenceTransformer(modules=every, device="cpu", **options).save(str(home / "model"))
    return home / "model"


def assert_same_vectors(ours, theirs):
    ours, theirs = pert_jax.load(ours), loaded(theirs)
    for role in ("", "query", "document"):
        expected = getattr(theirs, f"encode_{role}".strip("_"))(TEXTS)
        np.testing.assert_allclose(ours.embed(TEXTS, role), expected, atol=1e-5)
    expected = theirs.similarity(theirs.encode_query(TEXTS[1]), theirs.encode_document(TEXTS))[0]
    scores = [each["score"] for each in ours.rank(TEXTS[1], TEXTS)]
    np.testing.assert_allclose(scores, sorted(expected, reverse=True), rtol=1e-4)


def pairs(home):
    (home / "pairs.tsv").write_text(
        "query\tdocument\n" + "".join(f"cat {n}\tdog {n}\n" for n in range(9))
    )
    return {"data.train": home / "pairs.tsv", "data.eval": home / "pairs.tsv", "train.steps": 1}


@pytest.mark.parametrize(
    "options",
    [
        {"normalize": False, "similarity_fn_name": "dot", "truncate_dim": 8},
        {"prompts": PROMPTS, "default_prompt_name": "clustering", "truncate_dim": 8},
        {"dense": [(32, 24), (24, 12, False, None)]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_its_vectors_survive_import_fine_tuning_and_export(tmp_path, options):
    model = published(tmp_path, **options)
    assert_same_vectors(model, model)
    pert_jax.run(
        "embed", tmp_path / "run", pairs(tmp_path) | {"init_from": model, "train.learning_rate": 0}
    )
    for number, source in enumerate((model, tmp_path / "run")):
        run("export", source, out := tmp_path / str(number))
        assert_same_vectors(model, out)
        assert_same_vectors(out, model)
        assert loaded(out).prompts == loaded(model).prompts


def test_a_width_that_was_trained_is_the_only_width(tmp_path):
    pert_jax.run(
        "embed",
        tmp_path / "run",
        pairs(tmp_path) | {"init_from": published(tmp_path, truncate_dim=16), "data.width": 8},
    )
    run("export", tmp_path / "run", tmp_path / "out")
    assert_same_vectors(tmp_path / "run", tmp_path / "out")
    vectors = pert_jax.load(tmp_path / "out").embed(TEXTS)
    assert vectors.shape == (3, 8) and np.linalg.norm(vectors, axis=1) == pytest.approx(1)
    assert "as 8 numbers" in (tmp_path / "out/README.md").read_text()


def test_adapting_keeps_the_pooling_and_the_prompts(toy, tmp_path):
    model = published(tmp_path, prompts=PROMPTS)
    keys = flags(
        init_from=model,
        data__source=toy.corpus,
        data__seq_len=32,
        train__steps=1,
        train__learning_rate=0,
    )
    run("train", "--config=adapt", f"--workdir={tmp_path}/adapted", *keys)
    run("export", tmp_path / "adapted", tmp_path / "out")
    assert_same_vectors(tmp_path / "adapted", model)
    assert_same_vectors(model, tmp_path / "out")
    keys = pairs(tmp_path) | {"init_from": tmp_path / "out", "train.learning_rate": 0}
    pert_jax.run("embed", tmp_path / "run", keys)
    assert_same_vectors(tmp_path / "run", model)


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("config_sentence_transformers.json", {"similarity_fn_name": "manhattan"}, "manhattan"),
        ("config_sentence_transformers.json", {"invented": 1}, "invented=1"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length=8"),
        ("pool/config.json", {"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
        ("pool/config.json", {"pooling_mode_max_tokens": True}, "pooling_mode_max_tokens"),
        ("modules.json", [{"type": "own_code.Transformer"}], "the module own_code.Transformer"),
    ],
)
def test_what_we_lack_is_refused_by_name_but_the_encoder_is_usable(tmp_path, file, content, named):
    add_pooling(publish(tmp_path, "distilbert", ""))
    (tmp_path / file).write_text(json.dumps(content))
    model = pert_jax.load(tmp_path)
    with pytest.raises(InputError, match=named):
        model.embed(["a"])
    assert model.encode(["a"])[0].ndim == 2


@pytest.mark.slow
def test_all_mpnet_base_v2_gives_sentence_transformers_vectors(hub_model):
    name, texts = hub_model("sentence-transformers/all-mpnet-base-v2"), [TEXTS[0] * 20, *TEXTS]
    np.testing.assert_allclose(
        pert_jax.load(name).embed(texts), loaded(name).encode(texts), atol=1e-4
    )
