import json

import numpy as np
import pytest
from task_helpers import ENGLISH, every_tokenizer, predict_noise, read, task_for

from pert_jax.errors import InputError
from pert_jax.finetuning.qa.files import Question
from pert_jax.finetuning.task import examples_from_inputs
from pert_jax.finetuning.tasks import TASKS
from pert_jax.finetuning.text_files import Text
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.loading import load as load_settings

LABELS = {"classify": ("a", "b"), "ner": ("O", "B-X", "I-X"), "qa": (), "word_order": tuple("OBIE")}
LABELS |= {"regress": ("score",), "multilabel": ("a", "b"), "embed": (), "rerank": ("score",)}
TEXTS = ["", " ", "\u200b", "[SEP]", "\ud83d x", "𠮷😀\n北京", "a" * 300, ENGLISH * 5]


@every_tokenizer
@pytest.mark.parametrize("name", TASKS)
def test_any_input_gets_one_prediction(name, kind):
    task = task_for(name, [], kind, 16, LABELS[name])
    inputs = [{"question": text, "context": text} for text in TEXTS] if name == "qa" else TEXTS
    inputs = [(text, text) for text in TEXTS] if name == "rerank" else inputs
    for chosen in (inputs, []):
        examples = examples_from_inputs(TASKS[name], chosen)
        for feature in task.features(examples):
            assert len(feature.input_ids) == len(feature.type_ids) == len(feature.targets) <= 16
            assert feature.input_ids.dtype == np.int32
        predictions = predict_noise(task, examples)
        assert len(
            json.loads(json.dumps(predictions, allow_nan=False, default=np.ndarray.tolist))
        ) == len(chosen)
        assert task.score(examples, predictions) == {}


@pytest.mark.parametrize("name", TASKS)
def test_an_empty_file_predicts_nothing_and_trains_nothing(tmp_path, name):
    assert read(tmp_path, name, "a.txt", "", "predict") == []
    with pytest.raises(InputError, match=r"a\.txt"):
        read(tmp_path, name, "a.txt", "", "train")


@pytest.mark.parametrize(("name", "value"), [("qa", "text"), ("classify", 3), ("ner", None)])
def test_an_input_of_the_wrong_kind_is_refused(name, value):
    with pytest.raises(InputError, match=f"Input 0 .* For {name}, give"):
        examples_from_inputs(TASKS[name], [value])


@pytest.mark.parametrize("options", [{"stride": 0}, {"scoring": "bleu"}])
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=f"data.{next(iter(options))}"):
        load_settings(FinetuneSettings, "qa", {f"data.{k}": v for k, v in options.items()})


@pytest.mark.parametrize(("count", "expected"), [(2, 1), (100, 10), (30_000, 2000)])
def test_a_tenth_is_held_out_whatever_the_order(count, expected):
    examples = [Text(str(n), None, "a") for n in range(count)]
    train, held = TASKS["classify"].hold_out(examples, stratify=False)
    assert (len(train), len(held)) == (count - expected, expected)
    assert TASKS["classify"].hold_out(examples[::-1], stratify=False)[1] == held[::-1]


def test_questions_are_held_out_by_context():
    examples = [Question(str(n), "why", str(n % 3)) for n in range(30)]
    train, held = TASKS["qa"].hold_out(examples, stratify=False)
    assert len(held) == 10 and not {e.context for e in train} & {e.context for e in held}
    with pytest.raises(InputError, match=r"data\.eval"):
        TASKS["qa"].hold_out(examples[::3], stratify=False)
