"""Sliding windows over a context, the best spans in them, and their scores."""

import collections
import dataclasses
import itertools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pert_jax.finetuning.features import by_example, windows
from pert_jax.finetuning.qa import files, rules
from pert_jax.finetuning.qa.files import Question
from pert_jax.finetuning.scores import FEWEST_TO_JUDGE, log_softmax
from pert_jax.finetuning.task import Feature, Features, Logits, Predictions, Task, strings_in
from pert_jax.finetuning.task_files import Fault, Split, read_file
from pert_jax.model.architecture import Architecture
from pert_jax.model.dropout import NO_DROPOUT, Dropout
from pert_jax.model.family import SPANS
from pert_jax.model.heads import LinearHead
from pert_jax.model.layers import segment_maxima, segment_sums
from pert_jax.model.model import Batch, Heads, Model
from pert_jax.runtime.console import say, table
from pert_jax.settings.finetuning import TaskOptions
from pert_jax.training.criterion import Totals, total
from pert_jax.training.metrics import Scores

_CONTEXTS_TO_JUDGE = 20_000
NO_ANSWER = "no_answer"  # A model with this label may decline to answer.
Questions = Sequence[Question]


@dataclasses.dataclass(frozen=True)
class Window(Feature):
    first: int  # The position of the first context token
    offsets: np.ndarray  # [context tokens, 2]: characters of the context


class Answering(Task):
    """A window's targets are [tokens, 2], with a 1 at the answer's start and a 1 at its end."""

    name = "qa"
    own_keys = (
        *("data.stride", "data.max_question_tokens", "data.max_answer_tokens"),
        *("data.n_best", "data.scoring"),
    )
    transformers_class = SPANS
    input_forms = 'a {"question", "context"} dict or a (question, context) tuple'
    longest_window = 512

    def read(self, source: str, options: TaskOptions, split: Split) -> Questions:
        return read_file(files.read, source, options, split)

    def from_input(self, number: int, value: Any) -> Question | None:
        name = number
        if isinstance(value, Mapping):
            name, value = value.get("id", number), [value.get("question"), value.get("context")]
        parts = strings_in(value) or ()
        return Question(str(name), parts[0], parts[1]) if len(parts) == 2 else None

    def text_of(self, example: Question) -> str:
        return example.context

    def identities_of(self, example: Question) -> Sequence[Sequence[str]]:
        return [(example.question, example.context)]

    def is_labelled(self, example: Question) -> bool:
        return example.answers is not None

    def failure(self, examples: Questions, predictions: Predictions, scores: Scores) -> str:
        answers, count = {each["answer"] for each in predictions}, len(examples)
        if len(answers) == 1 < len({each.answers for each in examples} - {None}):
            return f"it answers {answers.pop()[:80]!r} to all {count:,} dev questions"
        is_always_wrong = count >= FEWEST_TO_JUDGE and not scores.get("exact_match", 1)
        return f"it answers none of the {count:,} dev questions right" if is_always_wrong else ""

    def describe_splits(self, by_split: Mapping[str, Questions]) -> None:
        rows = [["questions", "answered", "with no answer", "unlabelled"]]
        for split, examples in by_split.items():
            counts = collections.Counter(x.answers and "answered" for x in examples)
            rows.append([split, *(f"{counts[kind]:,}" for kind in ("answered", (), None))])
        say(table(rows))

    def shown_input(self, example: Question, names: Mapping[str, str]) -> dict[str, Any]:
        return {"question": example.question, "context": example.context, "gold": example.answers}

    def find_labels(self, examples: Questions, known: tuple[str, ...]) -> tuple[str, ...]:
        return (NO_ANSWER,) if any(example.answers == () for example in examples) else ()

    def heads(self, size: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> Heads:
        return {"head": LinearHead(size, 2, rngs)}

    def logits(self, model: Model, batch: Batch, dropout: Dropout = NO_DROPOUT) -> jax.Array:
        return model.head(model.encode(batch, dropout))  # transformers has no dropout here.

    def loss(self, model: Model, batch: Batch, dropout: Dropout) -> Totals:
        """Returns the mean of the start's and the end's cross-entropy, each over its window."""
        logits_bn2, segments_bn = self.logits(model, batch, dropout), batch["segment_ids"]
        logits_bn2 -= segment_maxima(jax.lax.stop_gradient(logits_bn2), segments_bn)
        losses_bn2 = jnp.log(segment_sums(jnp.exp(logits_bn2), segments_bn)) - logits_bn2
        return {"loss": total(losses_bn2, (batch["targets"] > 0) & (segments_bn[..., None] > 0))}

    def official_predictions(self, examples: Questions, predictions: Predictions) -> dict[str, str]:
        """Returns what SQuAD's and CMRC's own scorers read."""
        return {e.id: ours["answer"] for e, ours in zip(examples, predictions, strict=True)}

    def features(self, examples: Questions) -> list[Window]:
        frame = self.tokenizer.frame
        room = self.seq_len - frame.added(is_pair=True)
        question_tokens = min(self.options.max_question_tokens, room // 2)
        texts = list(dict.fromkeys(example.context for example in examples))
        contexts = dict(zip(texts, self.tokenizer.tokenize(texts), strict=True))
        questions = self.tokenizer.tokenize([example.question for example in examples])
        if cut := sum(len(question.ids) > question_tokens for question in questions):
            self.say_once(
                f"{cut:,} of {len(examples):,} questions are cut to {question_tokens} tokens."
            )
        features = []
        for number, example in enumerate(examples):
            question = questions[number].ids[:question_tokens]
            context, first = contexts[example.context], frame.second_start(len(question))
            answer = _tokens_of(example.span, context.offsets)
            size = room - len(question)
            for start, end in windows(len(context.ids), size, self.options.stride):
                ids, types = frame(question, context.ids[start:end])
                targets = np.zeros((len(ids), 2), np.int32)
                if answer and start <= answer[0] and answer[1] < end:
                    targets[np.add(answer, first - start), [0, 1]] = 1
                elif answer or example.answers == ():
                    targets[0] = 1
                offsets = context.offsets[start:end]
                features.append(Window(number, ids, types, targets, first, offsets))
        return features

    def decode(self, examples: Questions, features: Features, logits: Logits) -> Predictions:
        groups = by_example(len(examples), features, logits)
        return [self._answer(*pair) for pair in zip(examples, groups, strict=True)]

    def score(self, examples: Questions, predictions: Predictions) -> Scores:
        if not any(map(self.is_labelled, examples)):
            return {}
        rule, best = rules.cmrc if self._scoring(examples) == "cmrc" else rules.squad, []
        for example, prediction in zip(examples, predictions, strict=True):
            if (golds := example.answers) is not None:
                golds = rules.squad_golds(golds) if rule is rules.squad else golds or ("",)
                best.append(np.max([rule(prediction["answer"], gold) for gold in golds], axis=0))
        return dict(zip(("exact_match", "f1"), np.mean(best, axis=0).tolist(), strict=True))

    def _scoring(self, examples: Questions) -> str:
        if self.options.scoring:
            return self.options.scoring
        first = itertools.islice(examples, _CONTEXTS_TO_JUDGE)
        is_chinese = rules.is_chinese("".join(example.context[:100] for example in first))
        name, other = ("cmrc", "squad") if is_chinese else ("squad", "cmrc")
        self.say_once(
            f"The contexts are {'' if is_chinese else 'not '}Chinese, so answers are scored by the "
            f"{name} rules. data.scoring={other} changes that."
        )
        return name

    def training_features(self, examples: Questions) -> list[Window]:
        features = [feature for feature in self.features(examples) if feature.targets.any()]
        whole = {feature.example for feature in features if not feature.targets[0, 0]}
        lost = {n for n, example in enumerate(examples) if example.span and n not in whole}
        if lost:  # Training on them would teach that the context holds no answer.
            prefix, first = self.run_facts.key_prefix, f"question {examples[min(lost)].id}"
            fix = f"A larger {prefix}data.seq_len or a smaller {prefix}data.stride keeps more"
            fault = Fault("answers fit in no window", "left out of training", f"{fix}. Set one")
            fault.report(len(lost), len(examples), first, self.options.max_unusable_rate, prefix)
            say(f"{fix}.")
        return [feature for feature in features if feature.example not in lost]

    def _answer(self, example: Question, group: list[tuple[Window, np.ndarray]]) -> dict[str, Any]:
        found: dict[tuple[int, int], float] = {}
        for window, logits in group:
            for start, end, value in self._best_spans(window, logits):
                span = _tidy(example.context, start, end)
                if span[0] < span[1]:
                    found[span] = max(value, found.get(span, -np.inf))
        if NO_ANSWER in self.labels or not found:
            # The answer is absent only if it is absent from every window.
            found[0, 0] = min(float(logits[0, 0]) + float(logits[0, 1]) for _, logits in group)
        ranked = sorted(found, key=lambda span: -found[span])
        chances = np.exp(log_softmax(np.array([found[span] for span in ranked]))).tolist()
        n_best = [
            {"answer": example.context[start:end], "start": start, "end": end, "score": chance}
            for (start, end), chance in zip(ranked[: self.options.n_best], chances, strict=False)
        ]
        return {"id": example.id, **n_best[0], "n_best": n_best}

    def _best_spans(self, window: Window, logits: np.ndarray) -> list[tuple[int, int, float]]:
        """Returns the start and end, in characters, and the logit of a window's best spans."""
        count = len(window.offsets)
        if not count:
            return []
        starts, ends = np.asarray(logits[window.first : window.first + count], np.float32).T
        longest = min(self.options.max_answer_tokens, count)
        padded = np.concatenate([ends, np.full(longest - 1, -np.inf, np.float32)])
        # The sums are [start, length - 1]: every allowed span, so the best is never missed.
        sums = (starts[:, None] + np.lib.stride_tricks.sliding_window_view(padded, longest)).ravel()
        # It keeps more than were asked for, so that a score does not depend on a small n_best.
        keep = min(max(self.options.n_best, TaskOptions.n_best), len(sums))
        best = np.sort(np.argpartition(-sums, keep - 1)[:keep])
        best = best[best // longest + best % longest < count]
        first, extra = np.divmod(best, longest)
        columns = window.offsets[first, 0], window.offsets[first + extra, 1], sums[best]
        return list(zip(*(column.tolist() for column in columns), strict=True))


def _tokens_of(span: tuple[int, int] | None, offsets: np.ndarray) -> tuple[int, int] | None:
    """Returns the first and the last token that overlap a span of characters."""
    if span is None:
        return None
    inside = np.flatnonzero((offsets[:, 1] > span[0]) & (offsets[:, 0] < span[1]))
    return (int(inside[0]), int(inside[-1])) if len(inside) else None


def _tidy(context: str, start: int, end: int) -> tuple[int, int]:
    """Offsets may take in a space before a token, and leave out an accent that was stripped."""
    while start < end and context[start].isspace():
        start += 1
    while start < end and context[end - 1].isspace():
        end -= 1
    while end < len(context) and unicodedata.category(context[end]) == "Mn":
        end += 1
    return start, end
