"""Word order: a pretrained model's ranking and repairs, and a base corrector on real errors."""

import csv
import functools
import itertools
import json
import random
import statistics
from collections.abc import Iterator
from pathlib import Path

import pert_jax
from benchmarks.measuring import Folders, Row, pretraining, remembered
from benchmarks.training_runs import final_scores, prepared
from pert_jax.finetuning.predicting import Predictor, outputs
from pert_jax.finetuning.word_order.generate import exchanged, word_spans
from pert_jax.tools.order_repair import OrderPredictor
from pert_jax.runtime import storage
from pert_jax.formats.opening import open_model
from pert_jax.tokenization.boundaries import sentence_starts

_HEADS, _BASE = ("both", "pointer", "mask"), "google-bert/bert-base-uncased"
_SMALL_STEPS, _SMALL_RATES = {"en": 5000, "zh": 1500}, {"en": 1.1e-3, "zh": 1.5e-3}
_BRIEFLY = {"train.steps": 100, "train.batch_size": 16, "data.seq_len": 32, "eval_rows": 64}
_BASE_RATES = (1.25e-4, 1.6e-5)  # The default for a usual step, and for this one
_REAL_SCORES = (
    ("precision", "rightly_changed"),
    ("recall", "repaired"),
    ("false alarms", "wrongly_changed"),
)
_CORRECTOR = {
    **{"init_from": "google-bert/bert-base-chinese", "data.errors": "natural"},
    **{"train.steps": 1400, "train.batch_size": 16, "train.learning_rate": 6e-5},
    **{"train.eval_every": 1400, "train.checkpoint_every": 200, "model.dropout": 0.0},
    **{"data.max_train_examples": 24_000, "data.max_eval_examples": 600},
}


def pretrained_rows(folders: Folders) -> Iterator[Row]:
    """The search's constants were chosen on the first half of the passages."""
    run, passages = _small_model(folders, "en"), _passages(folders.data / "qa/xquad/xquad.en.json")
    pairs = swapped_neighbours(passages[len(passages) // 2 :])
    for heads in _HEADS:
        swapped = _scores(run, _table(folders.work / "swapped.tsv", pairs), heads)
        yield Row(f"{heads}: {len(pairs)} preferred to a swap", "share", swapped["ranked_right"])
        yield Row(f"{heads}: swaps repaired", "share", swapped["repaired"])
        yield Row(f"{heads}: correct ones left alone", "share", 1 - swapped["wrongly_changed"])
        yield _blimp_row(folders, str(run), heads)


def real_error_rows(folders: Folders) -> Iterator[Row]:
    run = _small_model(folders, "zh")
    for heads in _HEADS:
        found = _scores(run, _nacgec(folders), heads)
        yield from (Row(f"{heads}: NaCGEC {x}", "share", found[key]) for x, key in _REAL_SCORES)


def base_rows(folders: Folders) -> Iterator[Row]:
    yield _blimp_row(folders, _BASE, "mask")
    for rate in _BASE_RATES:
        run = _adapted_base(folders, rate)
        yield from (_blimp_row(folders, str(run), heads) for heads in _HEADS)


def _adapted_base(folders: Folders, rate: float) -> Path:
    run = folders.work / f"order-base-{rate:g}"
    keys = {"init_from": _BASE, "data.source": folders.corpus("en"), "train.learning_rate": rate}
    final_scores(pretraining("adapt", keys | _BRIEFLY), storage.path(run))
    return run


def _small_model(folders: Folders, language: str) -> Path:
    run = folders.work / f"order-{language}-{_SMALL_STEPS[language]}"
    keys = {"objective": "perlm+mlm", "data.source": prepared(folders, language)}
    keys |= {"train.steps": _SMALL_STEPS[language], "train.eval_every": 0}
    keys["train.learning_rate"] = _SMALL_RATES[language]
    final_scores(pretraining("tiny:fast", keys), storage.path(run))
    return run


def _blimp_row(folders: Folders, model: str, heads: str) -> Row:
    """Every 25th pair, which is 40 of each paradigm."""
    with (folders.data / "word_order/blimp/pairs.tsv").open(encoding="utf-8") as lines:
        pairs = list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))[::25]
    predictor = OrderPredictor(open_model(model, with_mlm_head=True), {"order_heads": heads})
    wrong, right = (
        predictor.order_scores([x[key] for x in pairs]) for key in ("wrong", "corrected")
    )
    share = statistics.mean(a < b for a, b in zip(wrong, right, strict=True))
    return Row(f"{heads}: BLiMP pairs that {Path(model).name} ranks right", "share", share)


def _nacgec(folders: Folders) -> Path:
    """Its second half. The generated errors were modelled on the first."""
    lines = (folders.data / "word_order/nacgec/pairs.tsv").read_text(encoding="utf-8").splitlines()
    pairs = [tuple(line.split("\t")) for line in lines[1:]]
    return _table(folders.work / "nacgec.tsv", pairs[len(pairs) // 2 :])


def corrector_rows(folders: Folders) -> Iterator[Row]:
    held_out = folders.work / "passages.txt"
    passages = _passages(folders.data / "qa/cmrc2018/cmrc2018_dev.json")
    held_out.write_text("\n\n".join(passages), encoding="utf-8")
    keys = _CORRECTOR | {"data.train": str(folders.corpus("zh")), "data.eval": str(held_out)}
    run = folders.work / "corrector"
    train = functools.partial(pert_jax.run, "word_order", run, keys)
    generated = remembered(folders.work / "corrector-generated.json", train)
    yield Row("Generated errors in held-out text", "F1", generated["f1"], details=generated)
    for threshold, found in _scores_by_threshold(run, _nacgec(folders), (0.1, 0.5, 0.9)):
        for name, key in _REAL_SCORES:
            yield Row(f"NaCGEC at threshold {threshold}: {name}", "share", found[key])


def swapped_neighbours(passages: list[str]) -> list[tuple[str, ...]]:
    """For each sentence, a copy with two neighbouring words exchanged, and the sentence."""
    rng, pairs = random.Random(0), list[tuple[str, ...]]()
    for passage in passages:
        for start, end in itertools.pairwise([*sentence_starts(passage).tolist(), len(passage)]):
            text = " ".join(passage[start:end].split())
            neighbours = itertools.pairwise(word_spans(text).tolist())
            copies = (exchanged(text, *a, *b) for a, b in neighbours if text[a[1] : b[0]] == " ")
            if choices := list(filter(None, copies)):
                pairs.append((rng.choice(choices), text))
    return pairs


def _passages(file: Path) -> list[str]:
    articles = json.loads(file.read_bytes())["data"]
    return [each["context"] for article in articles for each in article["paragraphs"]]


def _table(file: Path, pairs: list[tuple[str, ...]]) -> Path:
    """Each wrong sentence, and each correct one too."""
    rows = [("wrong", "corrected"), *pairs, *((right, right) for _, right in pairs)]
    file.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    return file


def _scores(run: Path, file: Path, heads: str) -> dict[str, float]:
    predictor = OrderPredictor(open_model(str(run)), {"order_heads": heads})
    examples = predictor.read(str(file))
    return predictor.score(examples, list(predictor.stream(examples)))


def _scores_by_threshold(
    run: Path, file: Path, thresholds: tuple[float, ...]
) -> Iterator[tuple[float, dict[str, float]]]:
    """The threshold acts only in decoding, so the model runs once."""
    model = open_model(str(run))
    predictor = Predictor(model)
    examples = list(predictor.read(str(file)))
    features = predictor.task.features(examples)
    logits = outputs(predictor.runner, features)
    for threshold in thresholds:
        task = Predictor(model, {"threshold": threshold}).task
        yield threshold, task.score(examples, task.decode(examples, features, logits))
