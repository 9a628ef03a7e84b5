"""Word order: a pretrained model's ranking and repairs, and a base corrector on real errors."""

import csv
import functools
import itertools
import random
import statistics
from collections.abc import Iterator
from pathlib import Path

import pert_jax
from benchmarks.measuring import Folders, Row, passages, pretraining
from benchmarks.training_runs import final_scores, prepared
from pert_jax.finetuning.predicting import Predictor, outputs
from pert_jax.finetuning.word_order.generate import exchanged, word_spans
from pert_jax.formats.opening import open_model
from pert_jax.runtime import storage
from pert_jax.tokenization.boundaries import sentence_starts
from pert_jax.tools.order_repair import OrderPredictor

_SMALL = {"objective": "perlm+mlm", "train.steps": 5000, "train.learning_rate": 1.1e-3}
_CORRECTOR = {"init_from": "google-bert/bert-base-chinese", "model.dropout": 0.0}
_CORRECTOR |= {"train.steps": 1400, "train.batch_size": 16, "train.learning_rate": 6e-5}
_CORRECTOR |= {"train.eval_every": 1400, "train.checkpoint_every": 200, "data.errors": "natural"}
_CORRECTOR |= {"data.max_train_examples": 24_000, "data.max_eval_examples": 600}


def pretrained_rows(folders: Folders) -> Iterator[Row]:
    """The search's constants were chosen on the first half of the passages."""
    run = folders.work / "order-en-5000"
    keys = _SMALL | {"data.source": prepared(folders, "en"), "train.eval_every": 0}
    final_scores(pretraining("tiny:fast", keys), run)
    texts = passages(folders.data / "qa/xquad/xquad.en.json")
    pairs = _swapped_neighbours(texts[len(texts) // 2 :])
    with (folders.data / "word_order/blimp/pairs.tsv").open(encoding="utf-8") as lines:
        # Every 25th pair makes 40 of each paradigm.
        blimp = list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))[::25]
    for heads in ("both", "pointer", "mask"):
        predictor = OrderPredictor(open_model(str(run)), {"order_heads": heads})
        examples = predictor.read(_table(folders.work / "swapped.tsv", pairs))
        found = predictor.score(examples, list(predictor.stream(examples)))
        yield Row(f"{heads}: {len(pairs)} preferred to a swap", "share", found["ranked_right"])
        yield Row(f"{heads}: swaps repaired", "share", found["repaired"])
        yield Row(f"{heads}: correct ones left alone", "share", 1 - found["wrongly_changed"])
        wrong = predictor.order_scores([pair["wrong"] for pair in blimp])
        right = predictor.order_scores([pair["corrected"] for pair in blimp])
        share = statistics.mean(a < b for a, b in zip(wrong, right, strict=True))
        yield Row(f"{heads}: BLiMP pairs ranked right", "share", share)


def corrector_rows(folders: Folders) -> Iterator[Row]:
    held_out, run = folders.work / "passages.txt", folders.work / "corrector"
    texts = passages(folders.data / "qa/cmrc2018/cmrc2018_dev.json")
    held_out.write_text("\n\n".join(texts), encoding="utf-8")
    keys = _CORRECTOR | {"data.train": str(folders.corpus("zh")), "data.eval": str(held_out)}
    train = functools.partial(pert_jax.run, "word_order", run, keys)
    generated = storage.remembered(storage.path(f"{run}-generated.json"), train)
    yield Row("Generated errors in held-out text", "F1", generated["f1"], details=generated)

    # Only NaCGEC's second half is scored, since the generated errors were modelled on the first.
    lines = (folders.data / "word_order/nacgec/pairs.tsv").read_text(encoding="utf-8").splitlines()
    pairs = [tuple(line.split("\t")) for line in lines[1:]]
    predictor = Predictor(open_model(str(run)))
    examples = list(predictor.read(_table(folders.work / "nacgec.tsv", pairs[len(pairs) // 2 :])))
    features = predictor.task.features(examples)
    logits = outputs(predictor.runner, features)
    for threshold in (0.1, 0.5, 0.9):  # It acts only in decoding, so the model runs once.
        task = predictor.with_options({"threshold": threshold}).task
        found = task.score(examples, task.decode(examples, features, logits))
        yield Row(f"NaCGEC at {threshold}: precision", "share", found["rightly_changed"])
        yield Row(f"NaCGEC at {threshold}: recall", "share", found["repaired"])
        yield Row(f"NaCGEC at {threshold}: false alarms", "share", found["wrongly_changed"])


def _swapped_neighbours(texts: list[str]) -> list[tuple[str, ...]]:
    """Pairs a copy of each sentence, with two neighbouring words exchanged, with the sentence."""
    rng, pairs = random.Random(0), list[tuple[str, ...]]()
    for passage in texts:
        for start, end in itertools.pairwise([*sentence_starts(passage).tolist(), len(passage)]):
            text = " ".join(passage[start:end].split())
            neighbours = itertools.pairwise(word_spans(text).tolist())
            copies = (exchanged(text, *a, *b) for a, b in neighbours if text[a[1] : b[0]] == " ")
            if choices := list(filter(None, copies)):
                pairs.append((rng.choice(choices), text))
    return pairs


def _table(file: Path, pairs: list[tuple[str, ...]]) -> str:
    """Writes each wrong sentence, and each correct one too, and returns the file's name."""
    rows = [("wrong", "corrected"), *pairs, *((right, right) for _, right in pairs)]
    file.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    return str(file)
