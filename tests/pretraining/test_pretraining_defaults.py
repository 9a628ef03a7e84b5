"""The learning rate and the length that a pretraining works out."""

import json
import re
import shutil

import pytest
from toy_runs import flags, metrics, overrides, run

import pert_jax
from pert_jax.errors import InputError, Interrupted
from pert_jax.model.families import new_architecture
from pert_jax.pretraining.defaults import learning_rate
from pert_jax.settings.loading import load
from pert_jax.settings.pretraining import PretrainSettings


def rate(name, **keys):
    settings = load(PretrainSettings, name, overrides(flags(**keys)))
    size = new_architecture(settings.model, 100, settings.data.seq_len)
    return learning_rate(settings, size, settings.train.steps)


@pytest.mark.parametrize(
    ("name", "tuned"),
    [
        *{"tiny:fast": 1.5e-3, "tiny:modern": 3e-3, "mini:fast": 1.15e-3}.items(),
        *{"base:fast": 7.5e-4, "base:modern": 6.5e-4, "large:fast": 3e-4}.items(),
    ],
)
def test_the_rule_gives_each_recipe_its_tuned_rate_and_follows_the_batch(name, tuned):
    assert rate(name, train__schedule="linear") == pytest.approx(tuned, rel=0.13)
    assert rate(name, train__schedule="wsd") < 0.9 * tuned
    assert rate(name, train__batch_size=2) < 0.5 * rate(name)


def test_the_papers_recipes_and_a_users_rate_stay():
    assert rate("base", train__batch_size=2) == rate("large", train__steps=10) == 1e-4
    assert rate("base:fast", train__learning_rate=0) == 0
    for name in ("base", "large"):
        assert load(PretrainSettings, name).objective == "perlm"
    for name in ("tiny", "mini", "tiny:fast", "base:fast", "large:modern"):
        assert load(PretrainSettings, name).objective == "perlm+mlm"


def test_adapts_rate_follows_the_batch():
    rates = [rate("adapt", init_from="a", train__batch_size=x) for x in (2, 32, 128, 1 << 16)]
    assert rates[1] == 1.25e-4 and rates[0] < rates[1] / 4 and rates[1] < rates[2] < 6e-4 > rates[3]


def test_a_length_that_the_user_did_not_set_is_cut_said_and_kept(toy, tmp_path, capsys):
    keys = toy.keys(max_epochs=1.5)
    del keys["train.steps"]
    command = ["train", "--config=tiny", f"--workdir={tmp_path}", *flags(**keys)]
    run(*command)
    said, steps = capsys.readouterr().err, metrics(tmp_path)[-1]["step"]
    assert f"1,500 steps are cut to {steps}" in said
    assert 1.5 <= float(re.search(r"tokens: ([\d.]+) epochs", said)[1]) < 1.7
    assert json.loads((tmp_path / "config.json").read_text())["train"]["steps"] == steps
    run(*command, *flags(train__steps=steps + 3))
    run(*command)
    assert metrics(tmp_path)[-1]["step"] == steps + 3


def test_plan_cuts_the_length_too(toy):
    def planned(*more):
        keys = flags(data__source=toy.corpus, model__layers=1, stages="")
        return json.loads(run("plan", "--config=base:fast", "--gpu=h100-1", "--json", *keys, *more))

    cut, own = planned(), planned("--config.train.steps=175000")
    assert cut["steps"] == 1 and "175,000 steps are cut to 1" in cut["length_note"]
    assert own["steps"] == 175_000 and not own["length_note"]


@pytest.mark.parametrize(
    "key", ["model.layers=4", "model.hidden=64", "model.family=modernbert", "data.vocab_size=99"]
)
@pytest.mark.parametrize("command", ["train --config=adapt", "finetune --config=word_order"])
def test_a_size_that_init_from_would_ignore_is_refused(toy, tmp_path, command, key):
    data = "source" if "adapt" in command else "train"
    keys = flags(init_from=toy.run, **{f"data__{data}": toy.corpus})
    with pytest.raises(InputError, match=f"{key.replace('=', ' is ')}, and .* has"):
        run(*command.split(), f"--workdir={tmp_path}", *keys, f"--config.{key}")


def test_the_time_limit_stops_a_probe(toy, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{n},{n % 2}\n" for n in range(20)))
    keys = {"probe__data__train": tmp_path / "a.csv", "probe__train__steps": 10**9}
    with pytest.raises(Interrupted, match="more train.max_minutes"):
        run(*toy.train(tmp_path / "run", eval_at_start=True, train__max_minutes=1e-6, **keys))


def test_a_cased_vocabulary_with_no_capitals_is_trained_on_in_lower_case(toy, tmp_path):
    published = tmp_path / "published"
    published.mkdir()
    shutil.copy(toy.vocabulary, published / "vocab.txt")
    (published / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    keys = {"data__tokenizer": published, "data__max_unk_rate": 1, "train__steps": 1}
    run("prepare", f"--out={tmp_path}/cased", *toy.config(data__lowercase=False, **keys))
    for name, source, piece in (("a", toy.corpus, "cat"), ("b", tmp_path / "cased", "[UNK]")):
        for _ in range(2):  # The second resumes.
            run(*toy.train(tmp_path / name, data__source=source, **keys))
        tokenizer = pert_jax.load(tmp_path / name).tokenizer
        assert tokenizer.pieces(tokenizer.encode("Cat"))[1] == piece
