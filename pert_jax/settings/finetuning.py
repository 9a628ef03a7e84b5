"""The keys of fine-tuning."""

import dataclasses
from typing import Any

from pert_jax.runtime.run_layout import FINETUNING
from pert_jax.settings.common import (
    FREE,
    LONGEST_SEQUENCE,
    SHORTEST_SEQUENCE,
    Continued,
    Encoded,
    ModelSettings,
    Seeded,
    TokenizerSettings,
    TrainSettings,
)
from pert_jax.settings.keys import key

_COLUMN = "a name, or a number from 1. If empty, the usual names are tried"


@dataclasses.dataclass(frozen=True)
class TaskOptions(Encoded):
    """These are stored with a model, so that `predict` reuses them."""

    text_column: str = key("", f"The column of the text or question: {_COLUMN}")
    pair_column: str = key("", f"The column of the second text or context: {_COLUMN}")
    label_column: str = key(
        "",
        f"The column of the label or answer: {_COLUMN}. `multilabel` also takes "
        "a list of columns of 1 and 0, as in `food,noise,price`",
    )
    negative_column: str = key(
        "",
        "The columns of a query's wrong documents, as in `bad,worse`. If empty, those that are "
        "named like `negative`, `neg` or `negative_2`",
    )
    header: bool | None = key(
        None, "Whether a table's first row names its columns. If unset, it is detected"
    )
    tag_names: str = key("", "The names of integer tags, in order, such as `O,B-PER,I-PER`")
    stride: int = key(
        128, "Tokens from one window's start to the next; at most two thirds of a window", low=1
    )
    max_question_tokens: int = key(
        64, "A longer question is truncated; at most half of a window", low=1
    )
    max_answer_tokens: int = key(64, "The longest answer that is predicted", low=1)
    n_best: int = key(20, "The number of answers listed in a prediction", low=1)
    scoring: str = key(
        "",
        "The rules that score answers. If empty, the language decides",
        one_of=("", "squad", "cmrc"),
    )
    errors: str = key(
        "swaps",
        "The word order errors that are made: `swaps` of adjacent chunks, or `natural` ones, which "
        "are modelled on real Chinese errors",
        one_of=("swaps", "natural"),
    )
    threshold: float = key(
        0.5,
        "How sure a word order change, or one of several labels, must be. A higher value trades "
        "recall for precision",
        low=0.0001,
        high=0.9999,
    )
    order_heads: str = key(
        "",
        "The heads of a pretrained model that judge word order. If empty, all that it has",
        one_of=("", "both", "pointer", "mask"),
    )
    truncation: str = key(
        "end",
        "The part that a text over `data.seq_len` loses. `middle` keeps its start and its end",
        one_of=("end", "middle"),
    )
    pooling: str = key(
        "",
        "An embedding is the `mean` of the tokens, or the first token (`cls`). If empty, the "
        "model's own, or else `mean`",
        one_of=("", "mean", "cls"),
    )
    normalize: bool | None = key(
        None, "Whether embeddings have length 1. If unset, as the model's do, or else they do"
    )
    similarity: str = key(
        "",
        "How two embeddings are compared. If empty, as the model's are, or else by `cosine`",
        one_of=("", "cosine", "dot"),
    )
    negatives: int | None = key(
        None,
        "The hard negatives that are found for each training row that has none. If unset, `embed` "
        "finds none and `rerank` 3",
        kind=int,
        high=29,
    )
    candidates: int = key(
        0,
        "The documents that a reranker orders for each query. 0 means 20 of BM25's, or in "
        "`evaluate --reranker` 100 of the retriever's",
        high=1000,
    )
    query_prefix: str = key("", "Goes before each query. If empty, the model's own")
    document_prefix: str = key("", "Goes before each document. If empty, the model's own")
    matryoshka: str = key("", "Also trains an embedding's first so many numbers, as in `128,64`")
    width: int = key(0, "Keeps an embedding's first so many numbers. 0 means the model's own width")
    role: str = key(
        "", "The prefix that `predict` puts before a text", one_of=("", "query", "document")
    )
    max_unk_rate: float = key(
        0.05, "The command stops if more of the tokens are `[UNK]`", high=1, resume=FREE
    )
    max_unusable_rate: float = key(
        0.1,
        "The command stops if more of a file's rows cannot be used, as when they have no label",
        high=1,
        resume=FREE,
    )
    unlabelled: str = key(
        "",
        "The label that marks a row as having none, or `none` if no label does. If empty, a rare "
        "`-` or `-1`",
        resume=FREE,
    )
    offsets: str = key(
        "",
        "What entities' offsets count: `characters`, or `utf16` units, of which an emoji has two. "
        "If empty, characters, and a file that may count otherwise is refused",
        one_of=("", "characters", "utf16"),
        resume=FREE,
    )

    @property
    def options(self) -> "TaskOptions":
        """These keys alone, without a subclass's."""
        return TaskOptions(
            **{x.name: getattr(self, x.name) for x in dataclasses.fields(TaskOptions)}
        )


@dataclasses.dataclass(frozen=True)
class TaskFiles(TaskOptions):
    train: str = key("", "The training file", resume=FREE)
    eval: str = key("", "The dev file. If empty, some training data is held out", resume=FREE)
    seq_len: int = key(
        0,
        "The most tokens in an input. 0 means as many as the model has been trained on",
        high=LONGEST_SEQUENCE,
    )
    max_train_examples: int = key(0, "Trains on a fixed random sample of this size. 0 means all")
    max_eval_examples: int = key(0, "Scores a fixed random sample of this size. 0 means all")
    stratify: bool = key(True, "Holds out the same share of each class")
    drop_shared_rows: bool = key(
        True,
        "Leaves out of training the rows that the dev or the test data has too. Published scores "
        "usually do not",
    )
    class_weights: float = key(
        0.0,
        "Weighs each class's loss by its rarity to this power. 1 is scikit-learn's `balanced`, and "
        "0.5 is gentler",
        high=1,
    )

    @property
    def problem(self) -> str | None:
        if 0 < self.seq_len < SHORTEST_SEQUENCE:
            return (
                f"data.seq_len is {self.seq_len}. Use {SHORTEST_SEQUENCE} or more, or leave it out."
            )
        return None


@dataclasses.dataclass(frozen=True)
class TaskData(TaskFiles, TokenizerSettings):
    test: str = key("", "A file that is scored once, with the best dev checkpoint", resume=FREE)


@dataclasses.dataclass(frozen=True)
class TaskPlan:
    """A fine-tuning inside another job, which supplies the model and the tokenizer."""

    data: TaskFiles = TaskFiles()
    train: TrainSettings = TrainSettings(microbatch_size=0)
    dropout: float = key(0.1, "Dropout in this fine-tuning", high=0.9)


@dataclasses.dataclass(frozen=True)
class FinetuneSettings(Continued, Seeded):
    kind = FINETUNING
    task: Any = key(
        "classify",
        "`classify`, `regress`, `multilabel`, `ner`, `qa`, `word_order`, `embed`, `rerank`, or in "
        "a config file a `Task` of your own",
        takes_plugin=True,
    )
    repeats: int = key(
        1, "The number of runs, with consecutive seeds", low=1, high=1000, resume=FREE
    )
    data: TaskData = TaskData()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings(microbatch_size=0)
    patience: int = key(
        0, "Stops after this many evaluations without a better dev score. 0 means never"
    )
    learning_rates: tuple[float, ...] = key(
        (),
        "Trains at each of these in place of `train.learning_rate`, such as `'(2e-5, 5e-5)'`, and "
        "keeps the best on dev",
        low=1e-12,
        resume=FREE,
    )
    best_score: str = key(
        "",
        "The dev score that picks the checkpoint, the seed and the rate, such as `f1`. If empty, "
        "it follows the task and the data",
    )
