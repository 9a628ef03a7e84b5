"""A saved model's scores on new data: its objective's, or its task's."""

import dataclasses
import tempfile
from collections.abc import Sequence
from typing import Any

from pert_jax.data import pipeline
from pert_jax.data.corpus import open_held_out
from pert_jax.data.counting import sampled_counts
from pert_jax.errors import InputError
from pert_jax.finetuning.predicting import Predictor, reranker_of
from pert_jax.finetuning.search.collection import Collection, is_collection
from pert_jax.finetuning.search.ranking import DEPTH, retrieval_scores
from pert_jax.finetuning.search.rerank import candidate_lists, reranked
from pert_jax.finetuning.task import Examples, Predictions
from pert_jax.finetuning.task_files import TestSource
from pert_jax.formats.model import SavedModel
from pert_jax.formats.privacy import WITHHELD
from pert_jax.model.dropout import NO_DROPOUT
from pert_jax.model.family import ENCODER, MASKED_LM
from pert_jax.objectives.built_in import objective_of
from pert_jax.objectives.mac import Mac
from pert_jax.pretraining.batches import corruption, step_inputs
from pert_jax.runtime import storage
from pert_jax.runtime.console import say, with_progress
from pert_jax.runtime.spool import Spool
from pert_jax.settings import keys
from pert_jax.settings.finetuning import FinetuneSettings, TaskOptions
from pert_jax.settings.objectives import MacSettings, MatchingSettings
from pert_jax.settings.overrides import Overrides, override, parsed
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training import metrics
from pert_jax.training.inference import Runner

_MOST_SEQUENCES = 10_000
_TOKENS_PER_BATCH = 2048  # On each device
_UNSUPPORTED = {"unsupported_head", "unsupported_module"}  # `Predictor` explains these.
_AS_PUBLISHED = {"objective": "mlm", "mlm": {"selection": "token"}, "train": {"steps": 1}}


def scores_on(
    model: SavedModel,
    source: str,
    overrides: Overrides,
    plugins: Sequence[Any],
    reranker: SavedModel | None = None,
) -> dict[str, float]:
    if model.has_pooling and (reranker or is_collection(source)) and model.is_pretraining:
        model = model.as_embedder()
    if reranker and not model.is_embedder:
        raise InputError(
            f"--reranker orders what an embedding model finds, and {model.name} is none."
        )
    if (kind := model.spec.transformers_class) == MASKED_LM or model.is_pretraining:
        return _objective_scores(model, source, _pretraining_settings(model, overrides, plugins))
    if kind == ENCODER and not model.spec.task and not model.history.keys() & _UNSUPPORTED:
        raise InputError(f"{model.name} has no head, so it has no scores. Train or fine-tune it.")
    return _task_scores(model, source, overrides, plugins, reranker)


def _pretraining_settings(
    model: SavedModel, overrides: Overrides, plugins: Sequence[Any]
) -> PretrainSettings:
    stored = model.history["settings"] if model.is_pretraining else _AS_PUBLISHED
    length = min(model.spec.seq_len, 512) if model.is_imported else model.spec.seq_len
    data = {"seq_len": length, "encoding": "", "format": ""}  # They described the training files.
    settings = keys.updated(PretrainSettings(), stored)
    settings = keys.updated(settings, {"data": data, "eval_rows": _MOST_SEQUENCES})
    settings = dataclasses.replace(settings, stages="", phases=(), matching=MatchingSettings())
    settings = dataclasses.replace(settings, objective=keys.with_code(settings.objective, plugins))

    # An export keeps only the last part of a path, which must not be opened as if it were one.
    withheld, given = set(model.history.get(WITHHELD, ())), overrides.keys()
    if "teacher" in withheld - given:
        raise InputError(
            f"{model.name} is scored against its teacher, {settings.teacher}, and an export does "
            "not say where that is. Add --config.teacher=MODEL."
        )
    mac = settings.mac
    source = "mac.synonyms" if mac.synonyms else "mac.embeddings" if mac.embeddings else "init_from"
    if settings.objective == Mac.name and source in withheld:
        is_given = given & {"mac.synonyms", "mac.embeddings"}
        if not is_given:
            flag = "--config.mac." + ("synonyms=FILE" if mac.synonyms else "embeddings=MODEL")
            say(f"Similar words come from the model itself. For its run's, add {flag}.")
        mac = MacSettings() if is_given else MacSettings(embeddings=model.name)
    return override(dataclasses.replace(settings, mac=mac), overrides)


def _objective_scores(
    model: SavedModel, source: str, settings: PretrainSettings
) -> dict[str, float]:
    objective, seq_len = objective_of(settings), settings.data.seq_len
    model.spec.architecture.check_length(seq_len)
    structure = model.structure(objective.heads)
    if structure.shapes.keys() - {"encoder"} - model.matching_heads(structure):
        raise InputError(f"{model.name} lacks a head of {objective.name}. Leave that override out.")
    params = {name: model.params[name] for name in structure.shapes}
    with tempfile.TemporaryDirectory() as scratch:
        home = storage.path(scratch) / "corpus"
        sequences = open_held_out(settings.data, source, model.tokenizer, home)
        counts_v = sampled_counts(sequences, model.spec.architecture.vocab_size)
        loss = objective.with_token_counts(counts_v).loss
        teacher = objective.teacher_weights
        runner = Runner(structure, params, lambda bound, x: loss(bound, x, NO_DROPOUT), teacher)
        size = runner.mesh.size * max(_TOKENS_PER_BATCH // seq_len, 1)
        count = min(settings.eval_rows, len(sequences))
        corrupt = corruption(objective, model.tokenizer)
        say(f"Scoring {count:,} of {len(sequences):,} sequences of {seq_len} tokens.")
        batches = pipeline.evaluation_batches(sequences, corrupt, count, size, slice(0, size))
    counted = with_progress(batches, "evaluate", "batches", len(batches))
    return metrics.mean_scores(runner(step_inputs(objective, batch)) for batch in counted)


def _task_scores(
    model: SavedModel,
    source: str,
    overrides: Overrides,
    plugins: Sequence[Any],
    reranker: SavedModel | None,
) -> dict[str, float]:
    given = {name: parsed(FinetuneSettings(), name, x) for name, x in overrides.items()}
    most = given.pop("data.max_eval_examples", 0)
    known = [f"data.{field.name}" for field in dataclasses.fields(TaskOptions)]
    if other := given.keys() - set(known):
        raise InputError(f"{min(other)} cannot change a trained model. Use: {', '.join(known)}.")
    options = {name.removeprefix("data."): value for name, value in given.items()}
    if is_collection(source) and model.is_cross_encoder:
        predictor = reranker_of(model, options)
    else:
        predictor = Predictor(model, options, plugins)
    second = reranker and reranker_of(reranker)
    is_test = is_collection(source) and Collection(source).has_split("test")
    examples = predictor.read(TestSource(source) if is_test else source, "eval", most)
    predictor.task.matched_label_names(examples)  # Refuses foreign labels before the work.
    if second and examples[0].score is not None:
        raise InputError(
            f"{source} holds scored pairs, so nothing is searched. Leave --reranker out."
        )
    predictions = Spool(predictor.stream(examples))
    predictor.say_truncated("--config.data.truncation")
    if second:
        depth = options.get("candidates") or DEPTH
        return _reranked_scores(predictor.task, examples, predictions, second, depth)
    if scores := predictor.score(examples, predictions):
        return scores
    raise InputError(f"{source} has no labels to score. Give it to `predict` instead.")


def _reranked_scores(
    retriever: Any, examples: Examples, vectors: Predictions, reranker: Predictor, depth: int
) -> dict[str, float]:
    """The reranker orders each query's first `depth` documents, and the rest keep their places."""
    queries, ranked = retriever.ranked(examples, vectors, max(depth, DEPTH))
    lists = candidate_lists(examples, queries, [ids[:depth] for ids in ranked])
    say(f"Reranking {depth} documents for each of {len(queries):,} queries.")
    firsts = reranked(lists, list(reranker.stream(lists)))
    after = retrieval_scores(queries, [x + y[depth:] for x, y in zip(firsts, ranked, strict=True)])
    return retrieval_scores(queries, ranked) | {f"reranked/{k}": x for k, x in after.items()}
