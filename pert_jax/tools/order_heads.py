"""What a pretrained model's two heads make of the order of a sentence's tokens.

Shapes: b batch, n tokens, k masked slots.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from pert_jax.finetuning import predicting
from pert_jax.finetuning.features import windows
from pert_jax.finetuning.task import Feature
from pert_jax.formats.model import SavedModel
from pert_jax.model.dropout import NO_DROPOUT
from pert_jax.model.heads import VocabularyHead, at_slots
from pert_jax.model.model import Batch, Model
from pert_jax.objectives.mlm import token_logits
from pert_jax.objectives.perlm import PointerHead
from pert_jax.tokenization import spelling
from pert_jax.tokenization.tokenizer import Tokenizer, Tokens
from pert_jax.training.criterion import cross_entropy
from pert_jax.training.inference import Runner

_STRIDE = 8  # A pass masks every eighth token, which is about the share that pretraining masks.
_LONGEST_WINDOW = 512


@dataclasses.dataclass(frozen=True)
class Reading:
    """What one head makes of one sentence."""

    text: str
    starts: np.ndarray  # [tokens] Each one's offset in the text
    fits: np.ndarray  # [tokens] The log probability that it belongs where it is
    targets: np.ndarray  # [tokens] The likeliest other token to belong there, if the head knows

    @property
    def total(self) -> float:
        return float(self.fits.sum())


@dataclasses.dataclass(frozen=True)
class Reader:
    runner: Runner
    tokenizer: Tokenizer
    seq_len: int

    @classmethod
    def by_pointer(cls, model: SavedModel) -> "Reader":
        structure = model.structure(lambda *config: {"head": PointerHead(*config)})
        return cls(Runner(structure, model.params, _point), model.tokenizer, model.spec.seq_len)

    @classmethod
    def by_masking(cls, model: SavedModel) -> "Reader":
        structure = model.structure(lambda *config: {"vocabulary_head": VocabularyHead(*config)})
        runner = Runner(structure, model.params, functools.partial(_fill_in, model.tokenizer))
        return cls(runner, model.tokenizer, min(model.spec.seq_len, _LONGEST_WINDOW))

    def __call__(self, sentences: list[str]) -> list[Reading]:
        tokenizer = self.tokenizer
        size = self.seq_len - tokenizer.frame.added()
        every, features, places = tokenized(sentences, tokenizer), [], []
        for number, tokens in enumerate(every):
            for start, end in windows(len(tokens.ids), size, size // 2):
                ids, types = tokenizer.frame(tokens.ids[start:end])
                features.append(Feature(number, ids, types, types))
                # Each window takes over in the middle of its overlap with the one before.
                places.append((number, start, size // 4 if start else 0, end))
        merged = [np.zeros((len(tokens.ids), 2)) for tokens in every]
        outputs = predicting.outputs(self.runner, features)
        for (number, start, skip, end), values in zip(places, outputs, strict=True):
            merged[number][start + skip : end] = values[1 + skip : -1] + np.array([0, start - 1])
        return [
            Reading(text, tokens.offsets[:, 0], values[:, 0], values[:, 1].astype(int))
            for text, tokens, values in zip(sentences, every, merged, strict=True)
        ]


def tokenized(sentences: list[str], tokenizer: Tokenizer) -> list[Tokens]:
    """As in the middle of a paragraph: pretraining never moves a first word that has no space."""
    if not spelling.omits_first_space(tokenizer):
        return tokenizer.tokenize(sentences)
    spaces = [" " * spelling.starts_spaced_word(text) for text in sentences]
    every = tokenizer.tokenize([a + b.rstrip() for a, b in zip(spaces, sentences, strict=True)])
    return [Tokens(x.ids, x.offsets - len(a)) for a, x in zip(spaces, every, strict=True)]


def _point(model: Model, batch: Batch) -> jax.Array:
    """[b, n, 2] each slot's log probability for itself, and its likeliest other position."""
    segments_bn, positions_bn = batch["segment_ids"], batch["position_ids"]
    slots_bn = jnp.broadcast_to(jnp.arange(segments_bn.shape[1]), segments_bn.shape)
    is_candidate_bnn = segments_bn[:, :, None] == segments_bn[:, None, :]
    logits_bnn = model.head(
        model.encode(batch), slots_bn, positions_bn, is_candidate_bnn, NO_DROPOUT
    )
    stays_bn = jnp.diagonal(jax.nn.log_softmax(logits_bnn), axis1=1, axis2=2)
    others_bn = jnp.where(jnp.eye(segments_bn.shape[1], dtype=bool), -jnp.inf, logits_bnn).argmax(
        -1
    )
    return jnp.stack([stays_bn, jnp.take_along_axis(positions_bn, others_bn, 1)], -1)


def _fill_in(tokenizer: Tokenizer, model: Model, batch: Batch) -> jax.Array:
    """[b, n, 2] each token's log probability when it is masked, and its own position."""
    ids_bn, length = batch["input_ids"], batch["input_ids"].shape[1]
    is_text_bn = (ids_bn != tokenizer.cls_id) & (ids_bn != tokenizer.sep_id)

    def one_pass(offset: jax.Array) -> jax.Array:
        is_masked_bn = is_text_bn & (jnp.arange(length) % _STRIDE == offset)
        masked = {**batch, "input_ids": jnp.where(is_masked_bn, tokenizer.mask_id or 0, ids_bn)}
        slots_k = jnp.minimum(offset + jnp.arange(0, length, _STRIDE), length - 1)
        slots_bk = jnp.broadcast_to(slots_k, (len(ids_bn), len(slots_k)))
        logits_bkv = token_logits(model, model.encode(masked), slots_bk)
        return -cross_entropy(logits_bkv, at_slots(ids_bn, slots_bk))

    fits_bn = jax.lax.map(one_pass, jnp.arange(_STRIDE)).transpose(1, 2, 0).reshape(len(ids_bn), -1)
    return jnp.stack([fits_bn[:, :length], batch["position_ids"]], -1)
