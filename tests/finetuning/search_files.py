"""Texts and files for the tests of search."""

import json
import random

import sentence_transformers
from toy_runs import CHOICES, sentence

RNG = random.Random(0)
WORDS = sorted({word for words in CHOICES for word in words}) * 2
TEXTS = [
    f"{WORDS[n]} {WORDS[n // 3]} " + " ".join(sentence(RNG) for _ in range(n % 3))
    for n in range(18)
]


def write(file, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def write_beir(home, documents, queries, **judgements):
    """Each split's judgements are (query, document, grade)."""
    write(home / "corpus.jsonl", [{"_id": key, "text": x} for key, x in documents.items()])
    write(home / "queries.jsonl", [{"_id": key, "text": x} for key, x in queries.items()])
    (home / "qrels").mkdir(exist_ok=True)
    for name, rows in judgements.items():
        lines = (
            "\t".join(map(str, row)) + "\n" for row in [("query-id\tcorpus-id\tscore",), *rows]
        )
        (home / f"qrels/{name}.tsv").write_text("".join(lines))
    return home


def small_beir(home, splits=("train", "dev", "test")):
    """A query has the words of its own document. Dev's judgements name the next one."""
    parts = {"train": (range(8), 0), "dev": ((8, 9), 1), "test": ((10, 11), 0)}
    judged = {x: [(n, f"d{n + parts[x][1]}", 1) for n in parts[x][0]] for x in splits}
    return write_beir(
        home, {f"d{n}": x for n, x in enumerate(TEXTS)}, dict(enumerate(TEXTS)), **judged
    )


def theirs(folder):
    return sentence_transformers.SentenceTransformer(str(folder), device="cpu")
