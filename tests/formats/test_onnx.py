"""ONNX files, run by ONNX Runtime beside the JAX model."""

import json
import os
import shutil

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
import transformers
from onnxruntime import quantization
from published_models import add_pooling, publish
from toy_runs import corpus_text, run

import pert_jax
from pert_jax.errors import InputError
from pert_jax.formats import onnx_format

TEXTS = ["the cat sat on a mat. " * 5, "a", "他喜欢苹果 cat", "the dog", "a cat sat"]
SLOW = pytest.mark.slow


def served(folder, name="model.onnx", texts=TEXTS):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True)
    session = onnxruntime.InferenceSession(folder / "onnx" / name)
    feed = {each.name: np.array(inputs[each.name]) for each in session.get_inputs()}
    return session.run(None, feed)[0], feed["attention_mask"].sum(1)


@pytest.mark.parametrize(
    "family", ["modernbert", *(pytest.param(x, marks=SLOW) for x in ("roberta", "xlm-roberta"))]
)
def test_hidden_states_match_at_shapes_that_were_not_traced(tmp_path, family):
    publish(tmp_path / "in", family)
    run("export", tmp_path / "in", tmp_path / "out", "--format=onnx")
    states, lengths = served(tmp_path / "out")
    every = pert_jax.load(tmp_path / "in").encode(TEXTS)
    for ours, theirs, length in zip(every, states, lengths, strict=True):
        np.testing.assert_allclose(theirs[:length], ours, atol=1e-4)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    publish(folder / "in", "distilbert", "ForSequenceClassification")
    run("export", folder / "in", folder / "out", "--format=onnx", "--int8")
    return folder / "out"


def predicted(model, file):
    lines = run("predict", model, file, "--n_best=2").splitlines()  # Later answers may tie.
    return list(map(json.loads, lines))


def assert_same_predictions(export, file):
    ours, theirs = (predicted(x, file) for x in (export, export / "onnx/model.onnx"))
    assert ours and jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert jax.tree.leaves(theirs) == pytest.approx(jax.tree.leaves(ours), abs=1e-4)


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    return tmp_path / "texts.txt"


def test_a_classifier_matches_and_its_int8_copy_is_close(classifier):
    ours = [list(x["scores"].values()) for x in pert_jax.load(classifier).predict(TEXTS)]
    for name, tolerance in (("model.onnx", 1e-4), ("model_quantized.onnx", 0.05)):
        odds = np.exp(served(classifier, name)[0])
        np.testing.assert_allclose(odds / odds.sum(1, keepdims=True), ours, atol=tolerance)
        outputs = onnxruntime.InferenceSession(classifier / "onnx" / name).get_outputs()
        assert [each.name for each in outputs] == ["logits"]
    assert "matrices in int8" in (classifier / "README.md").read_text()


def test_predict_and_evaluate_run_the_file_that_they_are_given(classifier, texts, tmp_path):
    assert_same_predictions(classifier, texts)
    file, name = classifier / "onnx/model_quantized.onnx", "model_quantized.onnx"
    found = predicted(file, texts)
    odds = np.exp([served(classifier, name, [text])[0][0] for text in TEXTS])
    scores = np.array([list(each["scores"].values()) for each in found])
    np.testing.assert_allclose(scores, odds / odds.sum(1, keepdims=True), atol=1e-6)
    exact = [list(each["scores"].values()) for each in predicted(classifier, texts)]
    assert abs(scores - exact).max() > 1e-5

    labels = [each["label"] for each in found]
    labels[0] = "LABEL_1" if labels[0] == "LABEL_0" else "LABEL_0"
    rows = (json.dumps({"text": a, "label": b}) for a, b in zip(TEXTS, labels, strict=True))
    (tmp_path / "dev.jsonl").write_text("\n".join(rows))
    assert json.loads(run("evaluate", file, tmp_path / "dev.jsonl"))["accuracy"] == 0.8


def test_a_file_that_cannot_be_run_is_refused(classifier, texts, tmp_path):
    file = classifier / "onnx/model.onnx"
    with pytest.raises(InputError, match="Leave --dtype out"):
        run("predict", file, texts, "--dtype=bfloat16")
    with pytest.raises(InputError, match="does not exist"):
        run("predict", classifier / "onnx/other.onnx", texts)
    with pytest.raises(InputError, match="Name the file inside its export"):
        run("predict", shutil.copy(file, tmp_path), texts)
    other = publish(tmp_path / "other", "distilbert", "ForSequenceClassification", num_labels=3)
    for content in (file.read_bytes(), file.read_bytes()[:1000]):
        (other / "model.onnx").write_bytes(content)
        with pytest.raises(InputError, match="is damaged, or is not of the model"):
            run("predict", other / "model.onnx", texts)


def test_a_pretrained_models_heads_run_on_a_graph_with_weights_of_its_own(
    toy, texts, tmp_path, monkeypatch
):
    monkeypatch.setattr(onnx_format, "_LARGEST_FILE", 1000)
    run(*toy.train(tmp_path / "run", objective="perlm+mlm", train__steps=1))
    run("export", tmp_path / "run", out := tmp_path / "out", "--format=onnx", "--int8")
    files = {file.name: file.stat().st_mode for file in (out / "onnx").iterdir()}
    assert files.keys() == {f"model{a}.onnx{b}" for a in ("", "_quantized") for b in ("", "_data")}
    assert len(set(files.values())) == 1
    assert_same_predictions(out, texts)
    ours, theirs = (run("evaluate", x, toy.corpus) for x in (out, out / "onnx/model.onnx"))
    assert json.loads(theirs) == pytest.approx(json.loads(ours), abs=1e-4)


def test_a_layer_with_outliers_stays_in_float(tmp_path):
    folder = publish(tmp_path / "in", "modernbert", "")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    # The same function, with one of an MLP's inner values 10,000 times as large.
    tensors["layers.1.mlp.Wi.weight"][48] *= 1e4
    tensors["layers.1.mlp.Wo.weight"][:, 0] /= 1e4
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    run("export", folder, out := tmp_path / "out", "--format=onnx", "--int8")
    quantization.quantize_dynamic(out / "onnx/model.onnx", out / "onnx/plain.onnx")

    def cosine(name):
        found, expected = (served(out, x, TEXTS[:1])[0][0] for x in (name, "model.onnx"))
        norms = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
        return np.mean((found * expected).sum(1) / norms)

    assert cosine("plain.onnx") < 0.95 and cosine("model_quantized.onnx") > 0.99
    kinds = [node.op_type for node in onnx.load(out / "onnx/model_quantized.onnx").graph.node]
    assert kinds.count("MatMulInteger") >= 8  # Of 12


@SLOW
def test_a_model_that_no_choice_of_layers_saves_is_refused(tmp_path):
    folder = publish(tmp_path / "in", "modernbert", "")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for layer in range(3):  # Every layer's input gets an outlier, which its weights undo.
        for norm, reader in (("attn_norm", "attn.Wqkv"), ("mlp_norm", "mlp.Wi")):
            if (name := f"layers.{layer}.{norm}.weight") in tensors:
                tensors[name][0] *= 1e4
                tensors[f"layers.{layer}.{reader}.weight"][:, 0] /= 1e4
        for part, row in (("attn.W{}", 64), ("mlp.W{}", 48)):
            inner = part.format("qkv" if "attn" in part else "i")
            tensors[f"layers.{layer}.{inner}.weight"][row] *= 1e4
            tensors[f"layers.{layer}.{part.format('o')}.weight"][:, 0] /= 1e4
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="does not survive int8.*Leave --int8 out"):
        run("export", folder, tmp_path / "out", "--format=onnx", "--int8")
    assert os.listdir(tmp_path) == ["in"]


@SLOW
@pytest.mark.parametrize("head", ["ForTokenClassification", "ForQuestionAnswering", ""])
def test_every_other_task_predicts_the_same_from_its_graph(tmp_path, texts, head):
    labels = {"id2label": dict(enumerate(("O", "B-PER", "I-PER")))} if "Token" in head else {}
    folder = publish(tmp_path / "in", "bert", head, **labels)
    if "Question" in head:
        contexts = corpus_text(1), corpus_text(20)  # The second takes several windows.
        rows = (json.dumps({"question": "the cat?", "context": x}) for x in contexts)
        (texts := tmp_path / "questions.jsonl").write_text("\n".join(rows))
    if not head:
        add_pooling(folder)
    run("export", folder, tmp_path / "out", "--format=onnx")
    assert_same_predictions(tmp_path / "out", texts)
