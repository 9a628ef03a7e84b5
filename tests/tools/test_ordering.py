"""A pretrained model at work: `evaluate`, and `predict` for word order."""

import collections
import json
import random

import numpy as np
import pytest
import scipy.special
import torch
import transformers
from published_models import publish
from safetensors.torch import load_file
from toy_runs import corpus_text, run, sentence

import pert_jax
from pert_jax.errors import InputError
from pert_jax.tools import order_repair


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordering")
    (folder / "text.txt").write_text(corpus_text(400), encoding="utf-8")
    keys = {"train__steps": 400, "train__eval_every": 0, "train__checkpoint_every": 200}
    keys |= {"data__source": folder / "text.txt", "train__log_every": 200, "perlm__rate": 0.3}
    run(*toy.train(folder / "run", model__dropout=0, train__learning_rate=0.005, **keys))
    return folder / "run"


def test_evaluate_is_seeded_and_sees_the_progress(trained, toy, tmp_path):
    run("export", trained, tmp_path / "hf")
    last, exported, early, untrained = (
        json.loads(run("evaluate", model, toy.corpus, "--config.perlm.rate=0.3", *step))
        for model, *step in ([trained], [tmp_path / "hf"], [trained, "--step=200"], [toy.run])
    )
    assert last == exported
    assert last["loss"] < early["loss"] < untrained["loss"]
    assert last["chance_accuracy"] == untrained["chance_accuracy"]  # The same examples
    with pytest.raises(InputError, match="lacks a head of mlm"):
        run("evaluate", trained, toy.corpus, "--config.objective=mlm")


def test_the_order_score_equals_a_pytorch_reference(trained, tmp_path):
    run("export", trained, tmp_path)
    text = "The cat old sees my house."
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(text, return_tensors="pt")
    hidden = (
        transformers.AutoModel.from_pretrained(tmp_path)(**inputs).last_hidden_state[0].detach()
    )
    head = {
        k.split(".", 1)[1]: v for k, v in load_file(tmp_path / "pointer_head.safetensors").items()
    }
    dense = torch.nn.functional.gelu(hidden @ head["dense.weight"].T + head["dense.bias"])
    norm = head["LayerNorm.weight"], head["LayerNorm.bias"]
    queries = torch.nn.functional.layer_norm(dense, dense.shape[-1:], *norm, 1e-12)
    logits = queries @ hidden.T + head["position_bias"][: len(hidden)]
    expected = np.diag(scipy.special.log_softmax(logits.numpy(), -1))[1:-1].mean()
    (found,) = pert_jax.load(tmp_path).predict([text])
    assert found["order_score"] == pytest.approx(expected, abs=1e-4)


def test_it_ranks_and_repairs_swaps_and_leaves_correct_text(trained, tmp_path, capsys):
    rng = random.Random(0)
    right = [sentence(rng) for _ in range(30)]
    wrong = [" ".join([a, c, b, *rest]) for a, b, c, *rest in map(str.split, right)]
    pairs = [*zip(wrong, right, strict=True), *zip(right, right, strict=True)]
    (tmp_path / "pairs.tsv").write_text("wrong\tcorrected\n" + "\n".join(map("\t".join, pairs)))
    printed = run("predict", trained, tmp_path / "pairs.tsv", "--threshold=0.05").splitlines()
    assert "ranked_right 1.0000" in capsys.readouterr().err
    corrected = [json.loads(line)["corrected"] for line in printed]
    assert corrected[30:] == right
    assert sum(ours == text for ours, text in zip(corrected, right, strict=False)) >= 24
    doubtful = pert_jax.load(trained).predict(wrong, threshold=0.9999)
    assert sum(each["corrected"] == each["text"] for each in doubtful) > 6


def test_any_text_keeps_its_characters_and_its_words(trained):
    rng = random.Random(0)
    endless = " ".join(rng.choices(["cat", "the", "old", "sees", "don't"], k=400))
    texts = [
        "",
        " ",
        "cat",
        "\u200b",
        "我吃喜欢苹果。🙂\n\tcat  The, [SEP]",
        endless,
        sentence(rng) * 9,
    ]
    found = pert_jax.load(trained).predict(texts, threshold=0.0001)
    for text, each in zip(texts, found, strict=True):
        assert each["text"] == text and np.isfinite(each["order_score"])
        assert collections.Counter(each["corrected"]) == collections.Counter(text)
    assert found[5]["corrected"] != endless
    assert sorted(found[5]["corrected"].split()) == sorted(endless.split())
    assert "".join(order_repair._sentences(endless)) == endless


def test_a_model_with_no_head_says_so(toy, tmp_path):
    size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 300}
    transformers.BertModel(transformers.BertConfig(**size)).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_bytes(toy.vocabulary.read_bytes())
    with pytest.raises(InputError, match="no pointer head or masked-token head"):
        run("predict", tmp_path, toy.corpus)
    with pytest.raises(InputError, match="has no head"):
        run("evaluate", tmp_path, toy.corpus)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@torch.no_grad()
def test_a_published_masked_token_head_gives_the_order_score(tmp_path, family):
    """Every eighth token is masked at once, wherever the text lies in its packed sequence."""
    folder, texts = publish(tmp_path, family), ["A cat", "the old cat sees my house " * 3 + "now"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    for text, found in zip(texts, pert_jax.load(folder).predict(texts), strict=True):
        ids, fits = torch.tensor(tokenizer.encode(" " + text)), []
        for at in range(1, len(ids) - 1):
            masked = ids.clone()
            masked[(at - 1) % 8 + 1 : -1 : 8] = tokenizer.mask_token_id
            fits.append(theirs(masked[None]).logits[0, at].log_softmax(-1)[ids[at]])
        assert found["order_score"] == pytest.approx(float(torch.stack(fits).mean()), abs=1e-4)
    (tmp_path / "input.txt").write_text("A cat")
    with pytest.raises(InputError, match="has only the mask head"):
        run("predict", folder, tmp_path / "input.txt", "--order_heads=both")


def test_the_masked_token_head_checks_what_the_pointer_proposes(toy, trained, tmp_path):
    keys = {"train__steps": 400, "train__eval_every": 0, "train__checkpoint_every": 400}
    keys |= {"data__source": trained.parent / "text.txt", "objective": "perlm+mlm"}
    run(*toy.train(tmp_path / "run", model__dropout=0, train__learning_rate=0.005, **keys))
    rng = random.Random(0)
    right = [sentence(rng) for _ in range(30)]
    wrong = [" ".join([a, c, b, *rest]) for a, b, c, *rest in map(str.split, right)]
    (tmp_path / "input.txt").write_text("\n".join(wrong + right))
    command = "predict", tmp_path / "run", tmp_path / "input.txt", "--threshold=0.1"
    both, pointer, mask = (
        list(map(json.loads, run(*command, *heads).splitlines()))
        for heads in ([], ["--order_heads=pointer"], ["--order_heads=mask"])
    )
    scores = np.array([[each["order_score"] for each in x] for x in (both, pointer, mask)])
    np.testing.assert_allclose(scores[0], scores[1] / 2 + scores[2])
    assert [each["corrected"] for each in both[30:]] == right
    assert sum(x["corrected"] == text for x, text in zip(both, right, strict=False)) >= 24
