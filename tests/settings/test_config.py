"""Configs and overrides."""

import pytest
from toy_runs import ROOT, overrides, run

from pert_jax.__main__ import dispatch
from pert_jax.errors import InputError
from pert_jax.settings import reference
from pert_jax.settings.keys import declared_keys
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.pretraining import PretrainSettings


def load(name, *flags):
    return load_settings(PretrainSettings, name, overrides(flags))


def test_a_name_and_a_path_give_the_papers_recipe():
    base = load("base")
    assert base == load(str(ROOT / "configs/base.py"))
    assert (base.model.layers, base.model.hidden, base.model.init) == (12, 768, "bert")
    assert (base.train.batch_size, base.train.steps * base.train.warmup) == (416, 10_000)


def test_the_fast_variant_changes_the_recipe_and_not_the_models_size():
    for name in ("tiny", "mini", "base", "large"):
        plain, fast = load(name), load(f"{name}:fast")
        assert (fast.model.layers, fast.data) == (plain.model.layers, plain.data)
        assert (fast.train.optimizer, fast.model.dropout) == ("muon", 0)
    with pytest.raises(InputError, match="no variant :quick"):
        load("base:quick")


def test_overrides_keep_their_text_and_replace_the_runs_length():
    found = load("tiny", "--config.data.source=a b/$x=[1]", "--config.train.epochs", "2")
    assert (found.data.source, found.train.steps, found.train.epochs) == ("a b/$x=[1]", 0, 2)
    assert load("tiny", "--config.data.lowercase=False").data.lowercase is False
    assert load("tiny", "--config.perlm.span_weights=(1, 1)").perlm.span_weights == (1, 1)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.train.step=3", "Did you mean train.steps"),
        ("--config.train.steps=many", "--config.train.steps=100"),
        ("--config.train.steps=0", "Set the length of the run"),
        ("--config.train.learning_rate=nan", "Use a number"),
        ("--config.data.seq_len=100000", "from 16 to 8192"),
        ("--config.perlm.scope=page", "Use one of: 'example'"),
        ("--config.model.heads=5", "multiple of model.heads"),
        ("--config.data.source=no/such/*.txt", "matches no file"),
        ("--config.init_from=./no/such/model", "does not exist"),
        ("--config=classify", "Give it to `finetune`"),
        ("--config=adapt", "needs init_from. Add --config.init_from="),
        ("--config.objective=pert", "Use one of: perlm, mlm, perlm.mlm"),
        ("--config=huge", "There is no config huge"),
        ("--steps=3", "unrecognized arguments: --steps"),
    ],
)
def test_a_mistake_names_its_fix(tmp_path, argument, message):
    with pytest.raises(InputError, match=message):
        run("train", "--config=tiny", f"--workdir={tmp_path}", argument)


def test_of_a_repeated_flag_the_later_counts_and_that_is_said(capsys):
    assert load("tiny", "--config.seed=1", "--config.seed", "2").seed == 2
    assert "--config.seed is given more than once. The later value, 2," in capsys.readouterr().err
    with pytest.raises(InputError, match="no TPU type or GPU type 'v0'"):
        run("plan", "--config=tiny", "--tpu=v4-8", "--tpu=v0")
    assert "--tpu is given more than once" in capsys.readouterr().err


def test_the_manual_and_the_help_list_every_declared_key(capsys):
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    assert page.partition(reference.MARKER)[2] == reference.markdown(), "Run `make docs`"
    with pytest.raises(SystemExit):
        dispatch(["train", "--help"])
    shown = capsys.readouterr().out
    for name, declared, _ in declared_keys(PretrainSettings()):
        assert declared.help, name
        if not name.startswith(("probe.data.", "probe.train.")):
            assert f"| `{name}` |" in page and f"\n  {name} " in shown
