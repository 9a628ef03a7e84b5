"""MacBERT's objective, and SpanBERT's as an example."""

import collections
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from published_models import publish
from reference_losses import Case, linear
from toy_runs import INPUTS, ROOT, flags, metrics, run, weights

from pert_jax.data import store
from pert_jax.errors import InputError
from pert_jax.objectives.mac import Mac
from pert_jax.settings.objectives import MlmSettings
from pert_jax.tokenization.tokenizer import SPECIAL_TOKENS
from pert_jax.tokenization.tokenizer_files import load_tokenizer

GROUPS = [["cat", "dog", "bird"], ["old", "small"], ["playing", "xy", "house"], ["苹果", "天气"]]


@pytest.fixture(scope="module")
def synonyms(tmp_path_factory):
    file = tmp_path_factory.mktemp("mac") / "synonyms.txt"
    file.write_text("\n".join(map("\t".join, GROUPS)), encoding="utf-8")
    return file


def mac(toy, folder, size=8, **keys):
    return Case("tiny", toy.keys(objective="mac", **keys), folder, size)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_half_of_the_pairs_are_swapped_and_framed_as_any_pair(toy, synonyms, tmp_path, family):
    keys = {"data__tokenizer": publish(tmp_path / "model", family), "data__seq_len": 64}
    case = mac(toy, tmp_path, 256, mac__synonyms=synonyms, **keys)
    batch, swaps = case.batch, []
    for row, columns, _ in case.examples():
        packed = case.packed[row, columns]
        parts = np.split(packed, np.flatnonzero(packed & store.SPECIAL))
        texts = [x[1:] & store.ID_MASK for x in parts if len(x) > 1]
        slots = batch["is_target"][row] & np.isin(batch["positions"][row], columns)
        if slots.any():
            (is_swapped,) = set(batch["is_swapped"][row, slots])
            assert set(batch["is_pair"][row, slots]) == {len(texts) == 2}
            assert set(batch["example_starts"][row, slots]) == {columns[0]}
            ids, types = case.tokenizer.frame(*texts[:: -1 if is_swapped else 1])
            assert np.array_equal(batch["original_ids"][row, columns], ids)
            assert np.array_equal(batch["type_ids"][row, columns], types)
            swaps += [is_swapped] * (len(texts) == 2)
    assert len(swaps) > 100 and np.mean(swaps) == pytest.approx(0.5, abs=0.12)
    is_changed = batch["input_ids"] != batch["original_ids"]
    assert not (is_changed & ~batch["is_selected"]).any()
    assert not np.isin(batch["input_ids"][is_changed], case.tokenizer.special_ids).any()


def test_a_word_becomes_a_synonym_of_its_length_eight_times_in_ten(toy, synonyms, tmp_path):
    case = mac(toy, tmp_path, 1024, mac__synonyms=synonyms, mlm__rate=0.5)
    before, after = case.batch["original_ids"], case.batch["input_ids"]
    for word, others in {"cat": ["dog", "bird"], "playing": ["xy"], "苹果": ["天气"]}.items():
        ids, *similar = (tuple(case.tokenizer.encode(x)[1:-1]) for x in (word, *others))
        places = zip(*np.nonzero((before == ids[0]) & case.batch["is_selected"]), strict=True)
        fates = collections.Counter(tuple(after[row, at : at + len(ids)]) for row, at in places)
        assert fates.total() > 100
        assert fates[ids] / fates.total() == pytest.approx(0.1, abs=0.06)
        for each in similar:
            assert fates[each] / fates.total() == pytest.approx(0.8 / len(similar), abs=0.1)


def test_neighbours_are_the_nearest_embeddings(toy, tmp_path):
    model = publish(tmp_path / "model", "bert")
    case = mac(toy, tmp_path, 1024, init_from=model, mlm__rate=0.5)
    table = transformers.AutoModel.from_pretrained(model).get_input_embeddings().weight.detach()
    pieces = case.tokenizer.pieces(range(case.tokenizer.size))
    words = [n for n, piece in enumerate(pieces) if piece.isascii() and piece.isalnum()]
    cat, centred = pieces.index("cat"), table - table[words].mean(0)
    order = torch.cosine_similarity(centred[words], centred[cat]).argsort(descending=True)
    is_cat = (case.batch["original_ids"] == cat) & case.batch["is_selected"]
    commonest = collections.Counter(case.batch["input_ids"][is_cat].tolist()).most_common(11)
    assert {each for each, _ in commonest} == {words[n] for n in order[:11]}


@torch.no_grad()
def test_the_loss_equals_that_of_transformers_pretraining_model(toy, synonyms, tmp_path):
    model = publish(tmp_path / "model", "bert", "ForPreTraining")
    case = mac(toy, tmp_path, init_from=model, mac__synonyms=synonyms)
    ours, params = case.our_loss()
    theirs, batch, sums = transformers.BertForPreTraining.from_pretrained(model), case.batch, []
    for name, key in (("weight", "kernel"), ("bias", "bias")):
        value = torch.tensor(params["order_head"]["classifier"][key].T)
        getattr(theirs.cls.seq_relationship, name).copy_(value)
    for row, columns, inputs in case.examples():
        is_selected = batch["is_selected"][row, columns]
        is_swapped = (
            batch["original_ids"][row, columns] != case.packed[row, columns] & store.ID_MASK
        )
        labels = np.where(is_selected, batch["original_ids"][row, columns], -100)[None]
        order = torch.tensor([int(is_swapped.any())])
        found = theirs(**inputs, labels=torch.tensor(labels).long(), next_sentence_label=order)
        if not inputs["token_type_ids"].any():  # One text has no order.
            found.loss -= torch.nn.functional.cross_entropy(found.seq_relationship_logits, order)
        sums += [float(found.loss)] * is_selected.sum()
    assert ours == pytest.approx(np.mean(sums), abs=1e-4)


def test_it_trains_resumes_and_exports(toy, synonyms, tmp_path):
    keys = {"objective": "mac", "mac__synonyms": synonyms, "stages": "16:0.3"}
    run(*toy.train(tmp_path / "run", **keys))
    logged = metrics(tmp_path / "run")
    early, last = (row for row in logged if "eval/order_accuracy" in row)
    assert last["eval/loss"] < early["eval/loss"]
    again = shutil.copytree(tmp_path / "run", tmp_path / "b", ignore=shutil.ignore_patterns("20"))
    (other := tmp_path / "other.csv").write_text("cat,dog\n")
    with pytest.raises(InputError, match="another source of similar words"):
        run(*toy.train(again, **keys | {"mac__synonyms": other}))
    other.write_text("\r\n".join(map(",".join, GROUPS)), encoding="utf-8-sig")
    run(*toy.train(again, **keys | {"mac__synonyms": other}))
    assert np.array_equal(weights(again), weights(tmp_path / "run"))
    run("export", again, tmp_path / "out")
    assert np.array_equal(weights(tmp_path / "out"), weights(again))
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == [
        "BertForMaskedLM"
    ]


def test_it_needs_similar_words(toy, tmp_path):
    with pytest.raises(InputError, match="mac needs similar words"):
        mac(toy, tmp_path)
    (tmp_path / "words.txt").write_text("cat\nplaying dog\n")
    with pytest.raises(InputError, match="two words with the same number of tokens"):
        mac(toy, tmp_path, mac__synonyms=tmp_path / "words.txt")


@pytest.mark.parametrize(
    "content",
    [
        (INPUTS / "corpus/cilin_marks.txt").read_text("utf-8"),
        "Za01A01=\t高兴\t开心\t快乐\nZa01A02#\t春天\t夏天\n",
        "Za01A01=高兴\u3000开心\u3000快乐\nZa01A02#春天\u3000夏天\n",
        "# 春天 夏天\n高兴, 开心 => 快乐\n",
    ],
)
def test_codes_comments_and_related_words_are_not_synonyms(tmp_path, content):
    letters = sorted(set(content.lower()) - set(" \t\n\u3000"))
    entries = [*SPECIAL_TOKENS, *letters, *(f"##{x}" for x in letters if x.isascii())]
    (tmp_path / "vocab.txt").write_text("\n".join(entries), "utf-8")
    (tmp_path / "given.txt").write_text(content, "utf-8")
    (tmp_path / "plain.txt").write_text("高兴 开心 快乐", "utf-8")
    tokenizer = load_tokenizer(tmp_path / "vocab.txt")
    given, plain = (Mac(MlmSettings(), str(tmp_path / name)) for name in ("given.txt", "plain.txt"))
    assert given.fingerprints(tokenizer) == plain.fingerprints(tokenizer)


@torch.no_grad()
def test_the_span_boundary_loss_equals_a_pytorch_reference(toy, tmp_path):
    model, example = publish(tmp_path / "model", "bert"), ROOT / "examples/span_boundary.py"
    keys = toy.keys(init_from=model, objective__rate=0.4)
    case = Case(example, keys, tmp_path)
    ours, params = case.our_loss()
    head, functional = params["boundary_head"], torch.nn.functional
    theirs, losses = transformers.BertForMaskedLM.from_pretrained(model), []

    def layer(weights, x, epsilon):
        norm = (torch.tensor(weights["norm"][name]) for name in ("scale", "bias"))
        x = functional.gelu(linear(weights["dense"], x))
        return functional.layer_norm(x, x.shape[-1:], *norm, epsilon)

    for row, columns, inputs in case.examples():
        hidden = theirs.bert(**inputs).last_hidden_state[0]
        is_selected = case.batch["is_selected"][row, columns]
        seen = np.flatnonzero(~is_selected)
        for at in np.flatnonzero(is_selected):
            left, right = seen[seen < at].max(), seen[seen > at].min()
            place = torch.tensor(head["places"]["embedding"][at - left - 1])
            x = layer(head, torch.cat([hidden[left], hidden[right], place]), 1e-6)
            logits = layer(head["vocabulary"], x, 1e-12) @ theirs.get_input_embeddings().weight.T
            both = torch.stack([theirs.cls(hidden[at]), logits + head["vocabulary"]["bias"]])
            answer = int(case.batch["original_ids"][row, columns[at]])
            losses.append(-both.log_softmax(-1)[:, answer].sum())
    assert ours == pytest.approx(float(torch.stack(losses).mean()), abs=1e-4)
    brief = flags(**keys | {"train.steps": 2, "train.optimizer": "adamw"})
    run("train", f"--config={example}", f"--workdir={tmp_path / 'run'}", *brief)
    assert "eval/boundary_loss" in metrics(tmp_path / "run")[-1]
