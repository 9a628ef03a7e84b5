"""Phases and stages: the plan, the batches, and runs that cross the boundaries."""

import itertools
import json
import random
import shutil

import jax
import numpy as np
import pytest
from test_hosts import assert_same_run, start_hosts
from toy_runs import Process, corpus_text, flags, metrics, overrides, run, steps_in, weights

from pert_jax import pretrain
from pert_jax.data import store
from pert_jax.data.corpus import open_corpus
from pert_jax.errors import InputError
from pert_jax.objectives import selection
from pert_jax.objectives.built_in import objective_of
from pert_jax.runtime import storage
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training.mesh import make_mesh

# Three steps at 16, four at 32 and two at 64, with a checkpoint at each.
STAGED = {"stages": "16:0.33,32:0.45", "data__seq_len": 64, "train__batch_size": 2}
STAGED |= {"train__steps": 9, "train__checkpoint_every": 1, "train__keep_checkpoints": 9}


def load(name, **keys):
    return load_settings(PretrainSettings, name, overrides(flags(**keys)))


def curriculum(settings):
    return pretrain.curriculum(settings, objective_of(settings))


def shapes(settings):
    schedule = curriculum(settings).schedule(settings.train.steps)
    return [(stage.steps, stage.batch_size, stage.seq_len) for stage in schedule]


@pytest.fixture(scope="module")
def staged(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged") / "run"
    run(*toy.train(folder, **STAGED))
    return folder


def copy_at_step(staged, folder, step):
    shutil.copytree(staged, folder)
    for later in range(step + 1, 10):
        shutil.rmtree(folder / f"checkpoints/{later}")
    return folder


def test_fast_has_stages_above_length_64_and_the_papers_recipe_has_none():
    assert shapes(load("tiny:fast")) == [(1500, 32, 64)]
    assert shapes(load("base")) == [(2_000_000, 416, 512)]
    long = {"data__seq_len": 512, "train__batch_size": 4, "train__steps": 1900}
    assert shapes(load("tiny:fast", **long)) == [(665, 128, 16), (950, 16, 128), (285, 4, 512)]
    assert shapes(load("tiny:fast", **long, stages="")) == [(1900, 4, 512)]
    assert shapes(load("tiny:fast", data__seq_len=128)) == [(525, 256, 16), (975, 32, 128)]


def test_any_schedule_covers_the_run_at_nearly_constant_tokens_and_can_move_tokens():
    rng = random.Random(0)
    for _ in range(200):
        seq_len, steps = rng.randint(65, 4096), rng.choice([1, 2, 3, rng.randint(4, 10**6)])
        given = rng.choice(["auto", "32:0.5", "20:0.1,21:0.1,300:0.79"])
        rate = rng.choice([0.15, 0.1, 0.3])
        settings = load("tiny", data__seq_len=seq_len, stages=given, perlm__rate=rate)
        schedule = curriculum(settings).schedule(steps)
        assert (schedule[0].first_step, schedule[-1].last_step) == (0, steps)
        assert schedule[-1].seq_len == seq_len
        for earlier, later in itertools.pairwise(schedule):
            assert earlier.last_step == later.first_step and earlier.seq_len < later.seq_len
        for stage in schedule:
            assert stage.steps > 0 and stage.batch_size % 32 == 0
            assert 0.93 < stage.batch_size * stage.seq_len / (32 * seq_len) <= 1
            assert selection.budget(stage.seq_len, rate) >= 2
            assert stage.seq_len in curriculum(settings).lengths


@pytest.mark.parametrize(
    "text", ["64", "64:1", "64:0.6,128:0.4", "128:0.1,64:0.1", "8:0.5", "64:nan", "64:-1", "on"]
)
def test_malformed_stages_are_refused_with_an_example(text):
    with pytest.raises(InputError, match="such as 32:0.2,128:0.6"):
        load("tiny", stages=text)


def test_short_rows_train_every_position_and_full_rows_start_at_zero(toy, tmp_path):
    batches, _ = planned_batches(toy, tmp_path, **STAGED | {"train__batch_size": 64})
    assert [each["input_ids"].shape[1] for each in batches] == [16] * 3 + [32] * 4 + [64] * 2
    positions = np.concatenate([each["position_ids"] for each in batches[:3]])
    segments = np.concatenate([each["segment_ids"] for each in batches[:3]])
    assert set(positions[:, 0]) == set(range(64 - 16 + 1)) and positions.max() < 64
    is_inside = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    assert (np.diff(positions)[is_inside] == 1).all()
    assert not batches[-1]["position_ids"][:, 0].any()


def test_the_log_and_the_report_cover_every_stage(staged, tmp_path):
    lengths = {row["step"]: row["seq_len"] for row in metrics(staged)}
    assert lengths == {2: 16, 3: 16, 4: 32, 6: 32, 7: 32, 8: 64, 9: 64}
    rates = [row["learning_rate"] for row in metrics(staged)]
    assert rates == sorted(set(rates), reverse=True)  # One schedule, which never starts again
    run("report", staged, f"--out={tmp_path}/report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Training length" in page and "4 steps of 4 x 32 tokens" in page
    (example,) = run("show", f"--workdir={staged}", "--json", "--count=1").splitlines()
    assert len(json.loads(example)["input_ids"]) <= 16


@pytest.mark.parametrize(("step", "compilations"), [(2, 3), (3, 2), (4, 2)])
def test_a_resume_is_exact_around_a_boundary_and_each_stage_compiles_once(
    toy, staged, unshared, tmp_path, caplog, step, compilations
):
    folder = copy_at_step(staged, tmp_path / "run", step)
    with jax.log_compiles():
        run(*toy.train(folder, **STAGED))
    assert sum("Compiling jit(_step)" in each for each in caplog.messages) == compilations
    assert metrics(folder) == metrics(staged)
    assert np.array_equal(weights(folder), weights(staged))


@pytest.mark.slow
def test_two_hosts_resume_across_both_boundaries(toy, staged, tmp_path):
    folder = copy_at_step(staged, tmp_path / "run", 2)
    for host in start_hosts(tmp_path, *[toy.train(folder, **STAGED)] * 2):
        host.expect()
    assert_same_run(folder, staged)


def test_a_corpus_prepared_without_stages_serves_them_and_is_only_read(toy, staged, tmp_path):
    prepared = tmp_path / "prepared"
    run("prepare", f"--out={prepared}", *toy.config(data__seq_len=64))
    before = set(prepared.rglob("*"))
    run(*toy.train(tmp_path / "run", **STAGED, data__source=prepared))
    assert metrics(tmp_path / "run") == metrics(staged) and set(prepared.rglob("*")) == before


@pytest.mark.slow
def test_a_trial_measures_every_stage(toy, capsys):
    run("train", *toy.config(**STAGED | {"data__source": "", "train__steps": 9000}))
    said = capsys.readouterr().err
    assert all(f"At length {length}, the trial measured" in said for length in (16, 32, 64))
    assert "(2,970 steps of 8 x 16 tokens, then 4,050 steps of 4 x 32 tokens, then 1,980" in said


@pytest.fixture(scope="module")
def phased_keys(toy):
    """Another rate, then another batch, and then another text at the full length."""
    other = toy.folder / "other.txt"
    other.write_text(corpus_text(seed=1), encoding="utf-8")
    phases = [
        {"steps": 2, "perlm": {"rate": 0.3}},
        {"steps": 3, "data.seq_len": 16, "train.batch_size": 6},
        {"data.mixture": [(str(other), 3), (str(toy.corpus), 1)]},
    ]
    return STAGED | {"stages": "", "phases": phases, "data__seq_len": 32, "train__batch_size": 8}


@pytest.fixture(scope="module")
def phased(toy, phased_keys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("phased") / "run"
    run(*toy.train(folder, **phased_keys))
    return folder


def planned_batches(toy, folder, **keys):
    settings = load_settings(PretrainSettings, "tiny", overrides(toy.config(**keys)[1:]))
    objective = objective_of(settings)
    start, lengths = pretrain.starting_point(settings, objective), curriculum(settings).lengths
    where, others = storage.path(folder) / "corpus", settings.phase_sources
    corpus = open_corpus(settings.data, lengths, start.tokenizer, where, others=others)
    phases = pretrain.phases_of(settings, objective, corpus)
    made, _ = pretrain.make_run(settings, objective, start, corpus, phases, make_mesh())
    return list(made.batches(0, 0)), corpus


def rows_of(batches):
    return [tuple(row) for batch in batches for row in batch["original_ids"].tolist()]


def test_each_phase_has_its_own_rate_shape_and_text(toy, phased_keys, tmp_path):
    batches, corpus = planned_batches(toy, tmp_path, **phased_keys)
    shapes = [(*each["input_ids"].shape, each["targets"].shape[1]) for each in batches]
    assert shapes == [(8, 32, 9)] * 2 + [(6, 16, 2)] * 3 + [(8, 32, 4)] * 4
    assert batches[0]["is_target"].sum() > 1.5 * batches[-1]["is_target"].sum()
    other = corpus.sources[1].train[32]
    first = {tuple(x) for x in (next(other.batches(0, 24)) & store.ID_MASK).tolist()}
    assert sum(row in first for row in rows_of(batches[5:])) in (23, 24, 25)
    assert not first & set(rows_of(batches[:2]))


def test_a_source_goes_on_from_where_it_stopped(toy, tmp_path):
    (tmp_path / "other.txt").write_text(corpus_text(seed=1), encoding="utf-8")
    away = {"steps": 3, "data.source": str(tmp_path / "other.txt")}
    phases = [{"steps": 2}, {"steps": 2, "train.batch_size": 4}, away, {}]
    batches, _ = planned_batches(toy, tmp_path, phases=phases, train__steps=9)
    plain, _ = planned_batches(toy, tmp_path, train__steps=5)
    assert rows_of(batches[:4] + batches[7:]) == rows_of(plain)


def test_a_phase_without_a_length_follows_the_stages():
    phases = [{"share": 0.7}, {"train.batch_size": 2}]
    long = {"data__seq_len": 512, "train__batch_size": 4, "train__steps": 1000}
    expected = [(350, 128, 16), (350, 16, 128), (150, 8, 128), (150, 2, 512)]
    assert shapes(load("tiny:fast", **long, phases=phases)) == expected


def test_held_out_scores_keep_one_corruption(toy, phased_keys, tmp_path):
    """With a rate of 0 the weights stay, so only the corruption could change the scores."""
    run(*toy.train(tmp_path, **phased_keys, train__learning_rate=0, train__eval_every=2))
    scores = [row["eval/loss"] for row in metrics(tmp_path) if "eval/loss" in row]
    assert len(scores) == 5 and len(set(scores)) == 1


KILLED_AT_A_STEP = """
import os, signal
from pert_jax.__main__ import main
from pert_jax.training import loop
from pert_jax.training.recording import Checkpointing
save = Checkpointing.__call__
def save_and_die(self, run):
    save(self, run)
    if run.step == int(os.environ["LAST_STEP"]):
        self.checkpoints.wait()
        os.kill(os.getpid(), signal.SIGKILL)
Checkpointing.__call__ = save_and_die
main()
"""


@pytest.mark.parametrize("hosts", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_kill_9_at_each_boundary_changes_nothing(toy, phased, phased_keys, tmp_path, hosts):
    def train(folder, **options):
        command = toy.train(folder, **phased_keys)
        if hosts > 1:
            return start_hosts(tmp_path, command, command, **options)
        return [Process(tmp_path / "log", *command, **options)]

    for step in (2, 5):
        for host in train(tmp_path / "run", python=("-c", KILLED_AT_A_STEP), LAST_STEP=str(step)):
            assert host.process.wait(300) < 0, host.output
        assert steps_in(tmp_path / "run")[-1] == step
    whole = tmp_path / "whole" if hosts > 1 else phased
    for folder in {tmp_path / "run", whole} - {phased}:
        for host in train(folder):
            host.expect()
    assert metrics(tmp_path / "run") == metrics(whole)
    assert np.array_equal(weights(tmp_path / "run"), weights(whole))
    assert_same_run(whole, phased)


def test_a_jump_of_the_loss_at_a_boundary_is_no_collapse(toy, tmp_path):
    """The batch's shape stays, and the text changes from one that is learnt by heart."""
    (tmp_path / "easy.txt").write_text("\n\n".join("cat " * n for n in range(14, 28)))
    phases = [{"steps": 60, "data.source": str(tmp_path / "easy.txt")}, {}]
    keys = {"train__steps": 75, "train__eval_every": 0, "train__checkpoint_every": 100}
    run(*toy.train(tmp_path / "run", phases=phases, collapse_patience=3, objective="mlm", **keys))
    losses = {row["step"]: row["train/loss"] for row in metrics(tmp_path / "run")}
    assert losses[62] > 2 * losses[60] and not (tmp_path / "run/rollbacks.json").exists()


def test_the_plan_the_report_and_the_card_cover_the_phases(toy, phased, phased_keys, tmp_path):
    tokens = 2 * 8 * 32 + 3 * 6 * 16 + 4 * 8 * 32
    plan = json.loads(run("plan", "--gpu=a100-1", "--json", *toy.config(**phased_keys)))
    assert plan["total_tokens"] == tokens and plan["stages"][0]["perlm.rate"] == 0.3
    run("report", phased, f"--out={tmp_path}/report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for words in ("perlm.rate=0.3", "corpus.txt, other.txt", "Learning rate", "Gradient norm"):
        assert words in page
    assert len(json.loads(run("show", f"--workdir={phased}", "--json", "--count=1"))["targets"]) > 4
    run("export", phased, tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert f"{tokens:,}" in card and "other.txt" in card
    assert str(toy.folder) not in card + (tmp_path / "out/config.json").read_text()


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ("long", "Give a list of dicts"),
        ([{}, {}], "except one, which takes the rest"),
        ([{"share": 0.5}, {"share": 0.3}], "one whole run"),
        ([{"steps": 30}, {}], "The phases take 30 steps, and the run has 20"),
        ([{"steps": 5}, {"steps": 5}], "take 10 steps"),
        ([{"seq_len": 16}], "Did you mean data.seq_len"),
        ([{"data.seq_len": 64}], "Set data.seq_len to the longest"),
        ([{"train.batch_size": 1.5}], "whole number"),
        ([{"mlm.rate": 0.3}], "mlm.rate, which perlm does not read"),
        ([{"data.mixture": "a/"}], "pairs of a path and a share"),
    ],
)
def test_faulty_phases_are_refused(toy, tmp_path, phases, message):
    with pytest.raises(InputError, match=message):
        run(*toy.train(tmp_path, phases=phases))
