"""Byte-level and `<s>` vocabularies, from a corpus to a shuffled example."""

import collections
import functools
import random

import numpy as np
import pytest
import scipy.stats
import transformers
from published_models import publish_tokenizer
from toy_runs import CHINESE, corpus_text

from pert_jax.data import pipeline, store
from pert_jax.data.corpus import open_corpus
from pert_jax.objectives.mlm import Mlm
from pert_jax.objectives.perlm_mlm import PerlmMlm
from pert_jax.objectives.perlm_variants import PerlmVariants
from pert_jax.pretraining.examples import unpack
from pert_jax.runtime import storage
from pert_jax.settings.objectives import MlmSettings, PerlmMlmSettings, PerlmSettings
from pert_jax.settings.pretraining import CorpusSettings
from pert_jax.tokenization import boundaries
from pert_jax.tokenization.bulk_encoder import BulkEncoder
from pert_jax.tokenization.spelling import spell
from pert_jax.tokenization.tokenizer_files import load_tokenizer

BROKEN = "\ufffd"  # What a decoder makes of a part of a character
RARE = ["The café 😀 sees  𠮷 and 👩‍👩‍👧.", "龘" * 40, "A <s> or [CLS] is text."]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    @functools.cache
    def prepare(family, text=None, seq_len=128):
        folder = tmp_path_factory.mktemp(family)
        publish_tokenizer(folder, family)
        text = text or corpus_text(300) + "\n".join(RARE * 5)
        (folder / "text").write_text(text, encoding="utf-8")
        settings = CorpusSettings(source=str(folder / "text"), seq_len=seq_len, max_unk_rate=1)
        corpus = open_corpus(settings, (), load_tokenizer(folder), storage.path(folder / "out"))
        return corpus, transformers.AutoTokenizer.from_pretrained(folder)

    return prepare


def examples(corpus, objective=None, count=256):
    objective = objective or PerlmVariants(PerlmSettings())
    corrupt = functools.partial(objective.corrupt, tokenizer=corpus.tokenizer())
    batches = pipeline.training_batches(corpus.full_length, corrupt, 0, count, 0, slice(0, count))
    batch = next(batches)
    return batch, list(unpack(batch, {}))


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "modernbert"])
def test_a_prepared_corpus_has_transformers_ids_and_frame(prepared, family):
    text = "The old cat sees. A 😀 dog  follows.\n我喜欢吃苹果。\n\nHeld out or not.\nOne more."
    corpus, theirs = prepared(family, text)
    flat = np.concatenate([corpus.sources[0].store.tokens.read(n) for n in range(2)])
    lines = theirs(list(filter(None, text.split("\n"))), add_special_tokens=False).input_ids
    assert sorted(flat & store.ID_MASK) == sorted(token for line in lines for token in line)

    batch, found = examples(corpus, count=1)
    specials = found[0].original_ids[found[0].word_ids < 0].tolist()
    pair = theirs("a", "a", return_special_tokens_mask=True)
    assert specials == np.compress(pair.special_tokens_mask, pair.input_ids).tolist()
    assert not batch["type_ids"].any()


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "modernbert"])
def test_special_tokens_are_text_in_a_corpus_and_special_in_a_task(prepared, family):
    corpus, theirs = prepared(family)
    batch, _ = examples(corpus)
    assert not np.isin(batch["original_ids"][batch["is_text"]], [theirs.cls_token_id]).any()
    texts = [*RARE, f"the {theirs.mask_token} cat"]
    ours = BulkEncoder(corpus.tokenizer()).encode_each(texts)
    assert [x.tolist() for x in ours] == theirs(texts, add_special_tokens=False).input_ids


@pytest.mark.parametrize("family", ["roberta", "modernbert"])
def test_offsets_leave_out_the_space_and_the_kind_is_named(prepared, family):
    tokenizer, text = prepared(family)[0].tokenizer(), "The old cat  sees 😀."
    (tokens,) = tokenizer.tokenize([text])
    parts = [text[start:end] for start, end in tokens.offsets]
    assert parts[:3] == ["The", "old", "cat"]
    assert not any(" " in part for part in parts) and parts[-2] == "😀"
    assert tokenizer.description.startswith("byte-level BPE")
    assert "".join(map("".join, spell(tokens.ids, tokenizer))).split() == text.split()


@pytest.mark.parametrize("family", ["roberta", "modernbert"])
def test_words_are_the_segmenters_and_none_starts_inside_a_character(prepared, family):
    corpus, theirs = prepared(family, "\n\n".join(CHINESE * 3))
    for example in examples(corpus, count=1)[1]:
        ids, word_ids = (x[example.word_ids >= 0] for x in (example.original_ids, example.word_ids))
        words = [theirs.decode(ids[word_ids == n]) for n in np.unique(word_ids)]
        assert len(words) > 1 and BROKEN not in "".join(words)
        starts = boundaries.word_starts(boundaries.CodedText("".join(words)))
        assert starts[np.cumsum(list(map(len, words)))[:-1]].all()


@pytest.mark.parametrize("family", ["roberta", "modernbert"])
@pytest.mark.parametrize(
    ("settings", "seq_len"),
    [({}, 128), ({"scope": "span"}, 128), ({"predict_at": "all"}, 128), ({"rate": 0.9}, 16)],
)
def test_a_shuffle_never_splits_a_character(prepared, family, settings, seq_len):
    corpus, theirs = prepared(family, None, seq_len)
    moved_bytes = 0
    for each in examples(corpus, PerlmVariants(PerlmSettings(**settings)))[1]:
        shown, original = theirs.decode(each.input_ids), theirs.decode(each.original_ids)
        assert BROKEN not in shown and sorted(shown) == sorted(original)
        assert np.array_equal(each.input_ids[each.targets], each.original_ids[each.positions])
        moved = each.original_ids[each.positions[~each.is_kept]]
        moved_bytes += sum(BROKEN in theirs.decode([token]) for token in moved)
    assert moved_bytes > 50


def test_masking_whole_words_leaves_the_other_characters_whole(prepared):
    corpus, theirs = prepared("roberta")
    both = PerlmMlm(PerlmVariants(PerlmSettings()), Mlm(MlmSettings()), PerlmMlmSettings())
    for each in examples(corpus, both)[1]:
        assert BROKEN not in theirs.decode(np.delete(each.input_ids, each.masked_positions))


@pytest.mark.parametrize("family", ["roberta", "modernbert"])
def test_a_leading_space_tells_nothing_of_where_a_token_was(prepared, family):
    """The words are drawn at random, so only the spaces could tell. Each is one token."""
    rng, words = random.Random(0), ["The", "A", "That"]
    lines = (" ".join(rng.choices(words, k=40)) for _ in range(200))
    corpus, theirs = prepared(family, "\n\n".join(lines), 64)
    firsts = theirs(words, add_special_tokens=False).input_ids
    spaceless = [token for (token,) in firsts]
    ranks = collections.Counter()
    for each in examples(corpus, count=2048)[1]:
        # A line's first word would be the one selected token without a space.
        assert each.original_ids[1] in spaceless
        assert not np.isin(each.input_ids[each.positions], spaceless).any()
        slots, targets = (x[~each.is_kept] for x in (each.positions, each.targets))
        if len(slots) == 5:
            ranks[np.searchsorted(slots, targets[0]).item()] += 1
    assert sorted(ranks) == [1, 2, 3, 4]
    assert scipy.stats.chisquare(list(ranks.values())).pvalue > 0.001
