"""The fine-tuning tasks' settings. They are stored with a model, so predicting reuses them."""

import dataclasses
from typing import Literal

from pert_jax.errors import InputError

TASK_NAMES = ("classify", "ner", "qa", "word_order")
Split = Literal["train", "eval", "predict"]


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    encoding: str = ""  # Of files with no byte order mark; empty is UTF-8
    # A name, or a number from 1; empty recognises the usual names.
    text_column: str = ""
    pair_column: str = ""
    label_column: str = ""
    stride: int = 128  # Tokens from one window's start to the next
    max_question_tokens: int = 64
    max_answer_tokens: int = 64
    n_best: int = 20
    scoring: str = ""  # Of answers: "squad" or "cmrc"; empty follows the data's language

    def __post_init__(self) -> None:
        for name in ("stride", "max_question_tokens", "max_answer_tokens", "n_best"):
            if getattr(self, name) < 1:
                raise InputError(f"data.{name} is {getattr(self, name)}. Set it to 1 or more.")
        if self.scoring not in ("", "squad", "cmrc"):
            raise InputError(f"data.scoring is {self.scoring!r}. Set it to squad or cmrc.")


def column_names(named: str, usual: tuple[str, ...], split: Split) -> tuple[str, ...]:
    """The names that a column may have, best first.

    A name stored with a model describes its training file, so new input may use a usual one.
    """
    if not named:
        return usual
    return (named, *usual) if split == "predict" else (named,)
