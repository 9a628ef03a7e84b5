"""The fast recipe as a whole."""

import numpy as np
import transformers
from toy_runs import Process, corpus_text, flags, metrics, run

import pert_jax


def test_the_main_job_learns_with_bfloat16_muon_fsdp_and_stages_and_exports(toy, tmp_path):
    (tmp_path / "text.txt").write_text(corpus_text(1000), encoding="utf-8")
    keys = flags(data__source=tmp_path / "text.txt", data__vocab_size=600, eval_rows=16)
    keys += flags(model__layers=2, model__hidden=64, model__heads=2, stages="32:0.95")
    keys += flags(train__steps=100, train__batch_size=2, train__dtype="bfloat16")
    keys += flags(train__learning_rate=3e-3, train__warmup=0.05)
    command = ["train", "--config=base:fast", f"--workdir={tmp_path / 'run'}", *keys]
    said = Process(tmp_path / "log", *command, JAX_NUM_CPU_DEVICES="2", XLA_FLAGS="").expect()
    assert "bfloat16 on 2 x cpu" in said and "Warning" not in said
    last = metrics(tmp_path / "run")[-1]
    assert last["seq_len"] == 512
    assert last["eval/moved_accuracy"] > 4 * last["eval/chance_accuracy"]

    run("export", tmp_path / "run", tmp_path / "out")
    text = "The old cat sees my house."
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(text, return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(tmp_path / "out")(**inputs).last_hidden_state
    ours = pert_jax.load(tmp_path / "run").encode([text])[0]
    np.testing.assert_allclose(ours, theirs[0].detach(), atol=1e-4)
