"""The commands, flags, config keys and Python names of each release still work."""

import json

import pytest
from released_commands import HERE, RELEASES, THIRD, flags_of
from toy_runs import overrides

import pert_jax
from pert_jax import config
from pert_jax.errors import InputError
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.keys import declared_keys
from pert_jax.settings.loading import load_any
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.settings.study import StudySettings

CONFIGS = {release: json.loads((HERE / f"{release}.json").read_text()) for release in RELEASES}
COMMANDS = {release: each.pop("commands") for release, each in CONFIGS.items()}


def values_of(name, *flags):
    settings = load_any((PretrainSettings, FinetuneSettings, StudySettings), name, overrides(flags))
    return json.loads(json.dumps({key: value for key, _, value in declared_keys(settings)}))


@pytest.mark.parametrize("release", RELEASES)
def test_every_command_keeps_its_flags(release):
    for command, released in COMMANDS[release].items():
        assert set(flags_of(command)) >= set(released) > set()


@pytest.mark.parametrize(("release", "name"), [(x, name) for x in RELEASES for name in CONFIGS[x]])
def test_every_config_takes_each_released_value_as_a_flag(release, name):
    released = {key: x for key, x in CONFIGS[release][name].items() if key != "recipe_version"}
    if released.get("rate_times_hidden"):  # CHANGELOG.md has this step.
        released["train.learning_rate"] = None
    flags = [
        f"--config.{key}={tuple(value) if isinstance(value, list) else value}"
        for key, value in released.items()
        if value is not None
    ]
    assert values_of(name, *flags).items() >= released.items()


@pytest.mark.parametrize("name", ["base", "large"])
def test_the_papers_recipes_keep_their_values(name):
    released = {key: x for key, x in CONFIGS[THIRD][name].items() if not key.startswith("probe.")}
    del released["recipe_version"], released["train.log_every"]
    assert values_of(name).items() >= released.items()


def test_a_users_config_can_still_start_from_each_kind_and_apply_the_variant():
    kinds = config.pretraining_config(), config.finetuning_config(task="ner"), config.study_config()
    for kind in kinds:
        fast = config.apply_variant(config=kind, variant="fast", fast_learning_rate=0.25)
        assert (fast.train.optimizer, fast.train.learning_rate) == ("muon", 0.25)
    with pytest.raises(InputError):
        config.apply_variant(kinds[0], "quick", 1)


def test_a_loaded_model_keeps_its_names_and_arguments(toy):
    model = pert_jax.load(model=toy.run, step=14)
    ids = model.tokenizer.encode(text="the cat", pair="a dog")
    assert model.tokenizer.pieces(ids=ids)[1:3] == ["the", "cat"] and model.tokenizer.size > max(
        ids
    )
    (hidden,) = model.encode(texts=[("the cat", "a dog")], truncate=False)
    types = [0] * 4 + [1] * 3
    found = model.module(input_ids=[ids], segment_ids=[[1] * 7], type_ids=[types])[0]
    assert found == pytest.approx(hidden, abs=1e-5)
    assert model.predict(inputs=[]) == []
