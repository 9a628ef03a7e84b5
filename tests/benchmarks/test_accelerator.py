"""The accelerator benchmark, on the CPU at a small size."""

import re

import numpy as np
import pytest
from toy_runs import FRESH, Process, flags, overrides

from benchmarks.accelerator import stored_batches
from benchmarks.accelerator.__main__ import main
from benchmarks.pytorch_step import pytorch_step
from pert_jax.data.phases import Phase
from pert_jax.errors import InputError
from pert_jax.settings.loading import load as load_settings
from pert_jax.settings.pretraining import PretrainSettings

SMALL = flags(model__layers=2, model__hidden=16, model__heads=2, data__seq_len=96)
WITHOUT_TENSORFLOW = """
import runpy, sys
sys.modules["tensorflow"] = None
runpy.run_module("benchmarks.accelerator", run_name="__main__")
"""


@pytest.fixture(scope="module")
def stored(toy, tmp_path_factory):
    file = tmp_path_factory.mktemp("accelerator") / "input.npz"
    vocabulary = flags(data__tokenizer=toy.vocabulary)
    main(["prepare", str(toy.corpus), str(file), "--tokens=9000", *SMALL, *vocabulary])
    return file


@pytest.mark.slow
def test_stored_batches_are_whole_and_another_config_is_refused(stored):
    settings = load_settings(PretrainSettings, "base:fast", overrides(SMALL))
    (batch,) = stored_batches.StoredBatches(stored, settings).training(Phase(96, 8, 0, 1))
    assert (batch["original_ids"] != batch["input_ids"]).any()
    assert np.array_equal(np.sort(batch["original_ids"]), np.sort(batch["input_ids"]))
    with pytest.raises(InputError, match="not from `prepare` with this config"):
        stored_batches.StoredBatches(stored, load_settings(PretrainSettings, "base:fast"))


@pytest.mark.slow
def test_it_times_five_steps_and_trains_without_tensorflow(stored, tmp_path):
    arguments = ["run", stored, *SMALL, *flags(train__microbatch_size=2), "--most-steps=20"]
    output = Process(
        tmp_path / "log", *arguments, python=("-c", WITHOUT_TENSORFLOW), launcher=FRESH
    ).expect()
    rows = re.findall(r"^\| (base\S*) \| ([\w ]+) \| [\d,]+ \|", output, re.MULTILINE)
    berts = [(x, y) for x in ("base", "base:fast") for y in ("pert_jax", "plain JAX")]
    assert rows == [*berts, ("base:modern", "pert_jax")]
    assert re.search(r"then 13 steps of 2 x 96 tokens: held-out loss \d", output)


@pytest.mark.parametrize("name", ["base", "base:modern"])
def test_the_pytorch_peer_takes_an_update_with_every_weight_that_the_loss_uses(name, monkeypatch):
    norms = []
    monkeypatch.setattr(
        "torch.nn.utils.clip_grad_norm_", lambda x, _: norms.extend(w.grad is not None for w in x)
    )
    pytorch_step(
        load_settings(PretrainSettings, name, overrides([*SMALL, *flags(train__batch_size=2)])), 50
    )()
    assert norms.count(False) == (4 if name == "base" else 0)  # The masked-token head's
