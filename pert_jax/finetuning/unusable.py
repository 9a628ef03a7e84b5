"""Counts the rows of a task file that cannot be used, and refuses a file that has too many."""

import dataclasses

from pert_jax.errors import InputError
from pert_jax.finetuning.columns import Split
from pert_jax.runtime.console import say

_ALWAYS_ALLOWED = 2  # In a small file, one slip is already a large share.


@dataclasses.dataclass
class Tally:
    """How often something was met in a file, and where first."""

    count: int = 0
    first: str = ""

    def add(self, where: str) -> None:
        self.count, self.first = self.count + 1, self.first or where

    def __bool__(self) -> bool:
        return self.count > 0


@dataclasses.dataclass(frozen=True)
class Limit:
    """The largest share of a file's `total` rows that one fault may take."""

    total: int
    share: float
    split: Split
    key_prefix: str = ""

    def check(self, rows: Tally, fault: str, fate: str, fix: str) -> None:
        """`fault` is as in "rows have no label", and `fate` says what becomes of a few such."""
        if not rows:
            return
        found = f"{rows.count:,} of {self.total:,} {fault} (first: {rows.first})."
        # `predict` answers every row, so it loses none.
        if self.split != "predict" and rows.count > max(_ALWAYS_ALLOWED, self.share * self.total):
            raise InputError(
                f"{found} {fix}, or set --config.{self.key_prefix}data.max_unusable_rate=1 to "
                f"have them {fate}."
            )
        say(f"{found} They are {fate}.")
