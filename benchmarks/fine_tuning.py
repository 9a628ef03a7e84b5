"""BERT-Tiny's dev scores here and in transformers, with the same settings, over several seeds."""

import csv
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import scipy.stats
import seqeval.metrics
import torch
import transformers

from benchmarks.measuring import BERT_TINY, STSB_COLUMNS, Folders, Row, finetuning
from benchmarks.training_runs import fine_tuned, seeds_row
from pert_jax.runtime import storage
from pert_jax.settings.finetuning import FinetuneSettings

# Each has its task, its files, its score, and its recipe.
_SETS: dict[str, tuple[str, tuple[str, str], str, dict[str, Any]]] = {
    "SST-2": (
        "classify",
        ("classification/sst2/train.tsv", "classification/sst2/dev.tsv"),
        "accuracy",
        {"train.epochs": 1, "train.batch_size": 64, "train.learning_rate": 3e-4},
    ),
    "WNUT-17": (
        "ner",
        ("ner/wnut17/wnut17train.conll", "ner/wnut17/emerging.dev.conll"),
        "f1",
        {"train.epochs": 4, "train.batch_size": 32, "train.learning_rate": 1e-3},
    ),
    "STS-B": (
        "regress",
        ("regression/stsb/stsb-en-train.csv", "regression/stsb/stsb-en-dev.csv"),
        "spearman",
        {"train.epochs": 3, "train.batch_size": 32, "train.learning_rate": 3e-4} | STSB_COLUMNS,
    ),
}
Example = tuple[list[str], list[str]]  # Words or texts, and one label or a tag a word


def base_rows(folders: Folders) -> Iterator[Row]:
    """This is the shipped recipe, with more checkpoints."""
    home = folders.data / "classification/mrpc"
    keys = {"init_from": "google-bert/bert-base-uncased", "train.checkpoint_every": 115}
    keys |= {"data.train": home / "train.tsv", "data.eval": home / "dev.tsv"}
    results = fine_tuned("classify", keys, folders.work / "MRPC")
    yield Row("bert-base-uncased on MRPC", "accuracy", results["accuracy"], details=results)


def regression_rows(folders: Folders) -> Iterator[Row]:
    return rows(folders, ["STS-B"])


def rows(folders: Folders, names: Sequence[str] = ("SST-2", "WNUT-17")) -> Iterator[Row]:
    for name in names:
        task, (train, dev), score, recipe = _SETS[name]
        files = {"data.train": folders.data / train, "data.eval": folders.data / dev}
        ours, theirs = [], []
        for seed in range(6 if task == "ner" else 3):  # The small set is the noisier.
            keys = {**files, **recipe, "init_from": BERT_TINY, "seed": seed}
            folder = folders.work / f"{name}-{seed}"
            ours.append(fine_tuned(task, keys, folder)[score])
            work = functools.partial(_in_transformers, finetuning(task, keys))
            theirs.append(storage.remembered(storage.path(f"{folder}-transformers.json"), work))
        yield seeds_row(f"BERT-Tiny on {name}", score, ours, theirs)


def _in_transformers(settings: FinetuneSettings) -> float:
    """Returns the best epoch's score."""
    torch.manual_seed(settings.seed)
    is_tagging, recipe = settings.task == "ner", settings.train
    train, dev = (_read(file, settings.task) for file in (settings.data.train, settings.data.eval))
    is_number = settings.task == "regress"
    labels = ["score"] if is_number else sorted({label for _, each in train for label in each})
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT_TINY)
    kind = "AutoModelForTokenClassification" if is_tagging else "AutoModelForSequenceClassification"
    model = getattr(transformers, kind).from_pretrained(BERT_TINY, num_labels=len(labels))

    def collate(examples: list[Example]) -> Any:
        words = [words for words, _ in examples]
        if is_number:
            batch = tokenizer(
                *map(list, zip(*words, strict=True)), padding=True, return_tensors="pt"
            )
            return {**batch, "labels": torch.tensor([float(label) for _, (label,) in examples])}
        batch = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        targets = torch.full_like(batch["input_ids"], -100)
        for row, (_, tags) in enumerate(examples):
            owners = batch.word_ids(row)
            for word, tag in enumerate(tags):
                if word in owners:
                    targets[row, owners.index(word)] = labels.index(tag)
        return {**batch, "labels": targets if is_tagging else targets[:, 1]}

    loader = functools.partial(torch.utils.data.DataLoader, collate_fn=collate)
    groups = [
        {"params": [x for x in model.parameters() if (x.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, recipe.weight_decay), (False, 0))
    ]
    optimizer = torch.optim.AdamW(groups, recipe.learning_rate, eps=1e-6, fused=True)
    steps = int(recipe.epochs) * math.ceil(len(train) / recipe.batch_size)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, recipe.warmup * steps, steps)
    scores = []
    for _ in range(int(recipe.epochs)):
        model.train()
        for batch in loader(train, recipe.batch_size, shuffle=True):
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        scores.append(_score(model.eval(), loader(dev, 64), labels, is_tagging))
    return max(scores)


def _score(model: Any, batches: Any, labels: list[str], is_tagging: bool) -> float:
    with torch.no_grad():
        outputs = [(batch["labels"], model(**batch).logits) for batch in batches]
    if len(labels) == 1:
        values, estimates = map(torch.cat, zip(*outputs, strict=True))
        return float(scipy.stats.spearmanr(values, estimates[:, 0]).statistic)
    gold, found = [], []
    for every_target, logits in outputs:
        for targets, choices in zip(every_target, logits.argmax(-1), strict=True):
            gold.append([labels[index] for index in targets[targets >= 0]])
            found.append([labels[index] for index in choices[targets >= 0]])
    metric = seqeval.metrics.f1_score if is_tagging else seqeval.metrics.accuracy_score
    return float(metric(gold, found))


def _read(file: str, task: str) -> list[Example]:
    lines = Path(file).read_text(encoding="utf-8").split("\n")
    if task == "regress":
        return [(row[:2], row[2:]) for row in csv.reader(filter(None, lines))]
    if task == "classify":
        cells = (line.split("\t") for line in lines[1:] if line)
        return [([text], [label]) for text, label in cells]
    examples: list[Example] = [([], [])]
    for line in lines:
        if line.strip():
            for column, cell in zip(examples[-1], line.split("\t"), strict=True):
                column.append(cell.strip())
        else:
            examples.append(([], []))
    return [example for example in examples if example[0]]
