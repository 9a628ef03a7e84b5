"""The loss over a large vocabulary, which is taken in chunks."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from pert_jax.model import vocabulary
from pert_jax.training.criterion import cross_entropy


def test_chunks_give_pytorchs_loss_accuracy_and_gradients():
    rng, size = np.random.default_rng(0), 70_001
    shapes = (2, 5, 8), (size, 8), (size,)
    weights = [rng.normal(size=shape).astype("f4") for shape in shapes]
    tensors = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in weights]
    logits = tensors[0] @ tensors[1].T + tensors[2]
    # The last chunk overlaps the one before it from 61,809 to 65,535.
    answers = np.stack([[0, 61_809, 65_535, 65_536, size - 1], logits[1].argmax(-1)])
    factors = rng.normal(size=answers.shape).astype("f4")
    expected = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(answers), reduction="none")
    expected.backward(torch.tensor(factors))

    losses, backward, is_right = jax.vjp(
        lambda *x: vocabulary.scores(*x, answers), *weights, has_aux=True
    )
    np.testing.assert_allclose(losses, expected.detach(), rtol=1e-5, atol=1e-5)
    assert is_right.tolist() == [[False] * 5, [True] * 5]
    for found, tensor in zip(backward(factors), tensors, strict=True):
        np.testing.assert_allclose(found, tensor.grad, atol=2e-5)


def test_with_250_000_pieces_the_loss_needs_under_a_quarter_of_the_memory():
    shapes = (8, 76, 768), (250_000, 768), (250_000,)
    weights, answers = [jax.ShapeDtypeStruct(x, "f4") for x in shapes], jnp.zeros((8, 76), int)

    def temporary_bytes(loss):
        gradient = jax.jit(jax.grad(lambda *x: loss(*x).sum(), (0, 1, 2)))
        return gradient.lower(*weights).compile().memory_analysis().temp_size_in_bytes

    whole = temporary_bytes(lambda *x: cross_entropy(vocabulary.logits(*x), answers))
    chunked = temporary_bytes(lambda *x: vocabulary.scores(*x, answers)[0])
    assert chunked < whole / 4


def test_a_tie_with_another_token_is_wrong():
    bias, answers = np.array([1, 1, 0], "f4"), np.array([[0, 1, 2]])
    assert not vocabulary.scores(np.zeros((1, 3, 4), "f4"), np.ones((3, 4), "f4"), bias, answers)[
        1
    ].any()
