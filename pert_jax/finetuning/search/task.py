"""What `embed` and `rerank` share: their files, their splits, and their loss for scored pairs.

Shapes: e examples.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from pert_jax.errors import InputError
from pert_jax.finetuning.groups import GroupTask
from pert_jax.finetuning.search import files
from pert_jax.finetuning.search.files import Texts
from pert_jax.finetuning.task_files import Split
from pert_jax.model.attention import MASKED
from pert_jax.runtime.console import say
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.training.best_weights import MainScore


class SearchTask(GroupTask):
    own_keys: ClassVar[tuple[str, ...]] = (
        "data.truncation",
        "data.negative_column",
        "data.negatives",
    )

    def read(self, source: str, options: TaskOptions, split: Split) -> Sequence[Texts]:
        return files.read(source, options, split)

    def text_of(self, example: Texts) -> str:
        return example.texts[0]

    def identities_of(self, example: Texts) -> Sequence[Sequence[str]]:
        """A query is held out with all its pairs. Every split may search a document."""
        if example.role == "document":
            return ()
        return [example.texts[:2], *[example.texts[:1]] * (example.score is None)]

    def hold_out(
        self, examples: Sequence[Texts], stratify: bool
    ) -> tuple[Sequence[Texts], Sequence[Texts]]:
        """The queries that are held out of a collection search all of it."""
        train, dev = super().hold_out(examples, stratify)
        return train, files.as_queries(dev) if dev[0].collection else dev

    def describe_splits(self, by_split: Mapping[str, Sequence[Texts]]) -> None:
        train = next(iter(by_split.values()))
        if values := [each.score for each in train if each.score is not None]:
            if len(set(values)) == 1:
                raise InputError(f"Every score is {values[0]:g}. Remove that column.")
            say(f"The pairs have scores from {min(values):g} to {max(values):g}.")
        else:
            queries, wrong = len({x.texts[0] for x in train}), sum(len(x.texts[2:]) for x in train)
            say(f"{queries:,} queries have {len(train):,} right documents and {wrong:,} negatives.")

    def main_score_of(self, examples: Sequence[Texts]) -> MainScore:
        return MainScore("ndcg_at_10" if examples[0].score is None else "spearman")

    def shown_input(self, example: Texts, names: Mapping[str, str]) -> dict[str, Any]:
        gold = example.relevant or (example.score if example.texts[1:] else None)
        shown = example.texts[: 1 if example.candidates else 2]
        return {"id": example.id, **dict(zip(("text", "pair"), shown, strict=False)), "gold": gold}


def with_negatives(
    examples: Sequence[Texts], count: int, candidates_of: Callable[[str], Sequence[str]]
) -> list[Texts]:
    """Gives `count` negatives to each row that has none. A query's rows take turns at its ids."""
    queries = dict.fromkeys(each.texts[0] for each in examples if not each.texts[2:])
    ids = {query: candidates_of(query) for query in queries}
    text_of = files.texts_by_id(files.documents_of(examples), ids.values())
    right = {each.texts[:2] for each in examples}  # A copy of a right document has another id.
    pools = {x: [text_of[key] for key in ids[x] if (x, text_of[key]) not in right] for x in ids}
    found = []
    for example in examples:
        if not example.texts[2:] and (pool := pools[example.texts[0]]):
            example = dataclasses.replace(example, texts=(*example.texts, *pool[:count]))
            pool[:] = pool[count:] + pool[:count]
        found.append(example)
    return found


def cosent_loss(logits_e: jax.Array, scores_e: jax.Array, is_example_e: jax.Array) -> jax.Array:
    """Of any two pairs, the one with the higher score should have the higher logit."""
    is_lower_ee = (scores_e[:, None] < scores_e) & is_example_e[:, None] & is_example_e
    gaps_ee = jnp.where(is_lower_ee, logits_e[:, None] - logits_e, MASKED)
    return jax.nn.logsumexp(jnp.append(gaps_ee, 0))
