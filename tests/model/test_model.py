"""The encoder against PyTorch, and the pointer head against its formula."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from small_models import PERLM, SIZE, SPEC, collate, example, random_params

from pert_jax.formats import transformers_names
from pert_jax.model import devices
from pert_jax.model.architecture import Architecture
from pert_jax.model.attention import MASKED
from pert_jax.model.dropout import Dropout
from pert_jax.model.families.modernbert import ModernBertArchitecture
from pert_jax.model.initialisation import fresh_params
from pert_jax.model.model import ModelDef
from pert_jax.objectives.perlm import slot_totals


def totals_of(logits, batch):
    return slot_totals(logits, batch["targets"], batch)


def forward(params, batch, dtype=jnp.float32):
    def logits(params):
        model = ModelDef(SIZE, PERLM.heads, dtype).bind(params)
        return PERLM.point(model, model.encode(batch), batch, Dropout())

    return jax.jit(logits)(params)


def tensors_of(params):
    files = transformers_names.to_files(params, SPEC).values()
    return {name: tensor for file in files for name, tensor in file.items()}


def pointer_logits(params, rows, length):
    return forward(params, collate(rows, length))[0]


def pytorch_tensors(params):
    return {k: torch.tensor(v) for k, v in tensors_of(params).items()}


def pytorch_hidden(tensors, batch):
    config = transformers.BertConfig(**transformers_names.to_config(SPEC))
    model = transformers.BertModel(config).eval()
    own = {name: tensor for name, tensor in tensors.items() if not name.startswith("pointer")}
    inputs = (torch.tensor(batch[name]).long() for name in ("input_ids", "segment_ids", "type_ids"))
    return torch.func.functional_call(model, own, tuple(inputs)).last_hidden_state


@pytest.mark.parametrize(("activation", "matches"), [("gelu", True), ("gelu_new", False)])
def test_a_padded_pair_matches_pytorch_with_the_exact_gelu_only(activation, matches):
    batch = collate([[example(20, 3)], [example(11, 2)]], 24)
    batch["type_ids"][:, 6:] = 1
    params = random_params(scale=1.0)
    size = dataclasses.replace(SPEC.architecture, activation=activation)
    ours = ModelDef(size).bind(params).encode(batch)
    difference = np.abs(ours - pytorch_hidden(pytorch_tensors(params), batch).detach().numpy())
    assert (difference[batch["segment_ids"] > 0].max() < 3e-5) == matches


def test_the_loss_and_its_gradient_follow_the_formula():
    ids, positions, targets = example(20, 5)
    batch, params = collate([[(ids, positions, targets)]], 20), random_params()
    tensors = {name: x.requires_grad_() for name, x in pytorch_tensors(params).items()}
    head = {name.removeprefix("pointer."): tensor for name, tensor in tensors.items()}
    hidden, layers = pytorch_hidden(tensors, batch)[0], torch.nn.functional
    queries = layers.gelu(
        layers.linear(hidden[positions], head["dense.weight"], head["dense.bias"])
    )
    queries = layers.layer_norm(
        queries, [32], head["LayerNorm.weight"], head["LayerNorm.bias"], 1e-12
    )
    logits = queries @ hidden.T + head["position_bias"][:20]
    expected = layers.cross_entropy(logits, torch.tensor(targets), reduction="sum")
    expected.backward()

    summed = jax.value_and_grad(lambda params: totals_of(forward(params, batch), batch)["loss"][0])
    loss, gradients = summed(params)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for name, gradient in tensors_of(gradients).items():
        if "pooler" not in name:
            np.testing.assert_allclose(gradient, tensors[name].grad, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "size", [SIZE, ModernBertArchitecture(600, 32, 2, 2, 48, 64, 0, family="modernbert")]
)
def test_a_cpus_own_products_give_the_gradients_of_an_accelerators(monkeypatch, size):
    batch, model = collate([[example(20, 3)], [example(11, 2)]], 24), ModelDef(size)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype("f4"), model.shapes)

    def gradients(platform):
        monkeypatch.setattr(devices, "platform", lambda: platform)
        jax.clear_caches()  # A traced layer remembers its platform.
        traced = jax.jit(jax.grad(lambda x: jnp.sin(model.bind(x).encode(batch)).sum()))
        assert ("optimization_barrier" in traced.lower(params).as_text()) == (platform == "cpu")
        return np.concatenate([x.ravel() for x in jax.tree.leaves(traced(params))])

    expected = gradients("gpu")
    np.testing.assert_allclose(gradients("cpu"), expected, atol=1e-5 * abs(expected).max())


def test_padding_and_packing_change_nothing():
    first, second, params = example(14, 3), example(30, 4, seed=1), random_params()
    alone = pointer_logits(params, [[first]], 16)[:3, :14]
    padded = pointer_logits(params, [[first]], 64)[:3]
    packed = pointer_logits(params, [[second, first]], 64)[4:7]
    for logits, own in ((padded, np.s_[:, :14]), (packed, np.s_[:, 30:44])):
        np.testing.assert_allclose(logits[own], alone, atol=1e-5)
        outside = np.array(jax.nn.softmax(logits))
        outside[own] = 0
        assert not outside.any()


def test_moved_and_kept_tokens_are_scored_apart():
    batch = collate([[(np.arange(10), np.array([1, 2, 3, 4]), np.array([2, 3, 1, 4]))]], 16)
    at_itself = jnp.where(np.arange(16) < 10, jax.nn.one_hot(batch["positions"], 16), MASKED)
    totals = totals_of(at_itself, batch)
    assert (totals["moved_accuracy"], totals["kept_accuracy"]) == ((0, 3), (1, 1))
    assert totals["chance_accuracy"][0] == pytest.approx(0.3)


def test_bfloat16_is_close_to_float32():
    batch, params = collate([[example(30, 4), example(14, 3)]], 64), random_params()
    rough, exact = (
        forward(params, batch, dtype=dtype)[0, :7] for dtype in (jnp.bfloat16, jnp.float32)
    )
    np.testing.assert_allclose(rough, exact, atol=0.05)


def test_degenerate_rows_stay_finite_in_bfloat16():
    nothing, pair = np.zeros(0, int), np.array([1, 2])
    rows = [
        [(np.array([2, 9, 3]), nothing, nothing)],
        [(np.array([2, 7, 7, 7, 7, 3]), pair, pair[::-1])],
        [],
    ]
    batch = collate(rows, 16)

    def loss(params):
        return totals_of(forward(params, batch, dtype=jnp.bfloat16), batch)["loss"][0]

    values = jax.value_and_grad(loss)(fresh_params(ModelDef(SIZE, PERLM.heads), 0, "bert", 64))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(values))


@pytest.mark.parametrize("init", ["bert", "neighbour"])
def test_the_first_loss_is_near_chance(init):
    batch = collate([[example(64, 8, seed)] for seed in range(4)], 64)
    loss, count = totals_of(
        forward(fresh_params(ModelDef(SIZE, PERLM.heads), 0, init, 64), batch), batch
    )["loss"]
    assert loss / count == pytest.approx(np.log(64), abs=0.7)


@pytest.mark.parametrize(("hidden", "heads", "length"), [(128, 4, 64), (768, 12, 512)])
def test_the_neighbour_initialisation_looks_at_neighbours(hidden, heads, length):
    model = ModelDef(Architecture(600, hidden, 1, heads, 8, 512))
    encoder = fresh_params(model, 0, "neighbour", length)["encoder"]
    x = (
        encoder["token_table"]["embedding"][:length]
        + encoder["position_table"]["embedding"][:length]
    )
    query, key = (
        (x @ encoder["layers"]["0"][name]["kernel"]).reshape(length, heads, -1)
        for name in ("query", "key")
    )
    offsets = np.einsum("nhe,mhe->hnm", query, key).argmax(-1) - np.arange(length)
    expected = [sign * distance for distance in range(1, heads // 2 + 1) for sign in (-1, 1)]
    assert np.mean(offsets == np.array(expected)[:, None]) > 0.75


def test_dropout_behaves_like_independent_draws():
    dropout = Dropout(0.1, jax.random.bits(jax.random.key(0), (64,), jnp.uint32))
    values = np.asarray(dropout(jnp.ones((64, 256, 128))))
    assert values.mean() == pytest.approx(1, abs=1e-3)
    dropped = values == 0
    other = np.asarray(dropout.fork(1)(jnp.ones(dropped.shape))) == 0
    for partner in (*(np.roll(dropped, 1, axis) for axis in range(3)), other):
        assert np.mean(dropped & partner) == pytest.approx(0.01, abs=5e-4)
    assert dropped.sum(-1).var() == pytest.approx(128 * 0.09, rel=0.15)
    columns = np.corrcoef(dropped.reshape(-1, 128).T) - np.eye(128)
    assert np.abs(columns).max() < 0.05
