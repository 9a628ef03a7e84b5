"""Fine-tuning and predicting with each family, against transformers' own classes."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from published_models import FAMILIES, TEXTS, publish, pytorch_outputs
from toy_runs import CHINESE, metrics, run, sentence

import pert_jax
from pert_jax.finetuning.splits import Splits
from pert_jax.finetuning.tasks import TASKS
from pert_jax.formats.opening import open_model
from pert_jax.settings.finetuning import TaskFiles

HEADS = {
    "classify": "ForSequenceClassification",
    "ner": "ForTokenClassification",
    "qa": "ForQuestionAnswering",
}
STEPS, RATE = 3, 3e-3


def write_task(file, task):
    rng = random.Random(0)
    records = []
    for number in range(6):
        text, other = sentence(rng), CHINESE[number % 4]
        words = text.split()
        answer = {"text": [words[2]], "answer_start": [text.index(words[2])]}
        records.append(
            {
                "classify": {"text": text, "text_pair": other, "label": f"LABEL_{number % 2}"},
                "regress": {"text": text, "label": number / 2},
                "multilabel": {"text": text, "labels": words[:2]},
                "ner": {
                    "tokens": [*words, *other],
                    "tags": ["O", "B-X", "I-X"] + ["O"] * (3 + len(other)),
                },
                "qa": {"question": other, "context": text, "answers": answer},
            }[task]
        )
    file.write_text("\n".join(map(json.dumps, records)))
    return file


def pytorch_losses(folder, task, features):
    """AdamW with our schedule for three steps, on one padded batch of every feature."""
    model = getattr(transformers, f"AutoModel{HEADS[task]}").from_pretrained(folder).eval()

    def padded(arrays, fill):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(x).long() for x in arrays], True, fill)

    batch = {
        "input_ids": padded((each.input_ids for each in features), model.config.pad_token_id),
        "attention_mask": padded((np.ones_like(each.input_ids) for each in features), 0),
    }
    if model.config.model_type in ("bert", "electra"):
        batch["token_type_ids"] = padded((each.type_ids for each in features), 0)
    targets = padded((each.targets for each in features), -1)

    def loss():
        outputs = model(**batch)
        if task == "qa":  # transformers would let the padding be an answer.
            logits = torch.stack([outputs.start_logits, outputs.end_logits], -1)
            logits = logits.masked_fill(batch["attention_mask"][..., None] == 0, -1e9)
            return torch.nn.functional.cross_entropy(logits, targets.argmax(1))
        labels = targets[:, 0] if task == "classify" else targets
        return model(**batch, labels=labels.masked_fill(labels < 0, -100)).loss

    optimizer, losses = torch.optim.AdamW(model.parameters(), RATE, eps=1e-6, weight_decay=0), []
    for share in (1, 1, 0.5):
        optimizer.param_groups[0]["lr"] = share * RATE
        optimizer.zero_grad()
        (value := loss()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(value.item())
    return losses


@pytest.mark.parametrize(
    ("family", "task"),
    [
        pytest.param(
            family, task, marks=[pytest.mark.slow] * (task != "classify" and family != "modernbert")
        )
        for family in FAMILIES
        for task in HEADS
    ],
)
def test_the_first_steps_give_pytorchs_losses_and_the_export_our_answers(tmp_path, family, task):
    labels = {"ner": {"id2label": dict(enumerate(["O", "B-X", "I-X"]))}}.get(task, {})
    folder = publish(tmp_path / "model", family, HEADS[task], **labels)
    file = write_task(tmp_path / "train.jsonl", task)
    keys = {"init_from": folder, "data.train": file, "data.eval": file, "model.dropout": 0}
    keys |= {"train.steps": STEPS, "train.learning_rate": RATE, "train.weight_decay": 0}
    pert_jax.run(task, tmp_path / "run", keys | {"train.log_every": 1, "train.eval_every": STEPS})

    saved, files = open_model(str(tmp_path / "run")), TaskFiles(train=str(file), eval=str(file))
    bound = TASKS[task].bind(saved.tokenizer, 256, saved.spec.labels, files.options)
    features = bound.features(Splits.read(bound, files).train)
    ours = [row["train/loss"] for row in metrics(tmp_path / "run") if row["step"]]
    assert ours == pytest.approx(pytorch_losses(folder, task, features), rel=2e-4)
    assert abs(ours[0] - ours[2]) > 0.01

    if task == "classify":
        run("export", tmp_path / "run", tmp_path / "out")
        for text, found in zip(TEXTS, pert_jax.load(tmp_path / "run").predict(TEXTS), strict=True):
            expected = pytorch_outputs(tmp_path / "out", text, HEADS[task])[1].logits.softmax(-1)
            assert list(found["scores"].values()) == pytest.approx(expected[0].tolist(), abs=1e-5)


def test_a_modernbert_classifier_may_pool_its_first_token(tmp_path):
    publish(tmp_path, "modernbert", HEADS["classify"], classifier_pooling="cls")
    for text, found in zip(TEXTS, pert_jax.load(tmp_path).predict(TEXTS), strict=True):
        expected = pytorch_outputs(tmp_path, text, HEADS["classify"])[1].logits.softmax(-1)
        assert list(found["scores"].values()) == pytest.approx(expected[0].tolist(), abs=1e-5)


@pytest.mark.parametrize(
    "task",
    ["regress", *(pytest.param(x, marks=pytest.mark.slow) for x in ("multilabel", "word_order"))],
)
def test_a_new_modernbert_head_starts_from_the_masked_token_heads_layers(tmp_path, toy, task):
    folder = publish(tmp_path / "model", "modernbert")
    file = toy.corpus if task == "word_order" else write_task(tmp_path / "train.jsonl", task)
    keys = {"init_from": folder, "data.train": file, "data.eval": file}
    pert_jax.run(task, tmp_path / "run", keys | {"train.steps": 1, "train.learning_rate": 0})
    run("export", tmp_path / "run", tmp_path / "out")
    head = HEADS["ner" if task == "word_order" else "classify"]
    kind = getattr(transformers, f"AutoModel{head}")
    ours, notes = kind.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(notes.values())
    theirs = kind.from_pretrained(folder).head.state_dict()
    assert all(torch.equal(ours.head.state_dict()[name], theirs[name]) for name in theirs)


@pytest.mark.slow
def test_the_published_sst2_model_gets_its_published_score(hub_model, shared_data):
    name = hub_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    scores = json.loads(run("evaluate", name, shared_data / "classification/sst2/dev.tsv"))
    assert round(scores["accuracy"], 3) == 0.911


@pytest.mark.slow
def test_the_published_squad_model_gives_transformers_answers(hub_model, shared_data):
    name = hub_model("distilbert/distilbert-base-cased-distilled-squad")
    (file,) = (shared_data / "qa/xquad").glob("*en*.json")
    articles = json.loads(file.read_text(encoding="utf-8"))["data"]
    pairs = [
        (x["paragraphs"][0]["qas"][0]["question"], x["paragraphs"][0]["context"]) for x in articles
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for pair, found in zip(pairs, pert_jax.load(name).predict(pairs), strict=True):
        tokens = tokenizer(*pair, return_offsets_mapping=True)
        outputs = pytorch_outputs(name, pair, HEADS["qa"])[1]
        inside = np.flatnonzero(np.equal(tokens.sequence_ids(), 1))
        sums = (outputs.start_logits[0, inside, None] + outputs.end_logits[0, inside]).numpy()
        sums[~np.triu(np.tri(len(sums), k=63, dtype=bool))] = -np.inf
        first, last = inside[list(np.unravel_index(sums.argmax(), sums.shape))]
        start, end = tokens.offset_mapping[first][0], tokens.offset_mapping[last][1]
        assert found["answer"] == pair[1][start:end]
