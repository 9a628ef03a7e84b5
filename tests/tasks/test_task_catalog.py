import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from task_helpers import ENGLISH, both_tokenizers, predict_noise, read, task_for

from pert_jax.errors import InputError
from pert_jax.tasks import catalog
from pert_jax.tasks.classify.files import Text
from pert_jax.tasks.options import TASK_NAMES, TaskOptions
from pert_jax.tasks.qa.files import Question

LABELS = {"classify": ("a", "b"), "ner": ("O", "B-X", "I-X"), "qa": (), "word_order": tuple("OBIE")}
TEXTS = ["", " ", "\u200b", "[SEP]", "\ud83d x", "𠮷😀\n北京", "a" * 300, ENGLISH * 5]


@both_tokenizers
@pytest.mark.parametrize("name", TASK_NAMES)
def test_any_input_gets_one_prediction(name, kind):
    task = task_for(name, [], kind, 16, LABELS[name])
    inputs = [{"question": text, "context": text} for text in TEXTS] if name == "qa" else TEXTS
    for chosen in (inputs, []):
        examples = catalog.examples_from_inputs(name, chosen)
        for feature in task.features(examples):
            assert len(feature.input_ids) == len(feature.type_ids) == len(feature.targets) <= 16
            assert feature.input_ids.dtype == feature.targets.dtype == np.int32
        predictions = predict_noise(task, examples)
        assert len(json.loads(json.dumps(predictions, allow_nan=False))) == len(chosen)
        assert task.score(examples, predictions) == {}


@pytest.mark.parametrize("name", TASK_NAMES)
def test_an_empty_file_predicts_nothing_and_trains_nothing(tmp_path, name):
    assert read(tmp_path, name, "a.txt", "", "predict") == []
    with pytest.raises(InputError, match=r"a\.txt"):
        read(tmp_path, name, "a.txt", "", "train")


@pytest.mark.parametrize(("name", "value"), [("qa", "text"), ("classify", 3), ("ner", None)])
def test_an_input_of_the_wrong_kind_is_refused(name, value):
    with pytest.raises(InputError, match=f"Input 0 .* For {name}, give"):
        catalog.examples_from_inputs(name, [value])


@pytest.mark.parametrize("options", [{"stride": 0}, {"scoring": "bleu"}])
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=f"data.{next(iter(options))}"):
        TaskOptions(**options)


@pytest.mark.parametrize(("count", "expected"), [(2, 1), (100, 10), (30_000, 2000)])
def test_a_tenth_is_held_out_whatever_the_order(count, expected):
    examples = [Text(str(n), None, "a") for n in range(count)]
    train, held = catalog.hold_out("classify", examples)
    assert (len(train), len(held)) == (count - expected, expected)
    assert catalog.hold_out("classify", examples[::-1])[1] == held[::-1]


def test_questions_are_held_out_by_context():
    examples = [Question(str(n), "why", str(n % 3)) for n in range(30)]
    train, held = catalog.hold_out("qa", examples)
    assert len(held) == 10 and not {e.context for e in train} & {e.context for e in held}
    with pytest.raises(InputError, match=r"data\.eval"):
        catalog.hold_out("qa", examples[::3])


def test_features_are_reused_until_the_examples_change():
    examples = [Text("x", None, "a"), Text("y", None, "b")]
    task = task_for("classify", examples)
    assert task.training_features(examples, 0, 0) is task.training_features(examples, 0, 1)
    assert task.training_features(examples[::-1], 0, 0)[0].targets[0] == 1


def test_the_tasks_import_neither_jax_nor_tensorflow():
    code = "import sys, pert_jax.tasks.catalog; print({'jax', 'tensorflow'} & set(sys.modules))"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root).strip() == b"set()"
