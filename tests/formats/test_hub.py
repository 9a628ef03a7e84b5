"""Models by name, from a stand-in hub on loopback."""

import hashlib
import json
import shutil
from urllib.parse import unquote

import numpy as np
import pytest
from huggingface_hub import constants
from published_models import publish
from stand_in_hub import Handler, serving
from toy_runs import run, weights

from pert_jax.errors import InputError, Interrupted
from pert_jax.formats.opening import open_model
from pert_jax.tokenization.tokenizer_files import load_tokenizer

NAME, NEW, OLD = "someone/encoder", "a" * 40, "b" * 40
REVISIONS = {"main": NEW, NEW: NEW, "v1": OLD, "refs/pr/1": OLD, OLD: OLD}
EMBEDDER = {
    "modules.json": [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ],
    "1_Pooling/config.json": {"pooling_mode_cls_token": True},
    "sentence_bert_config.json": {"max_seq_length": 48},
    "config_sentence_transformers.json": {"prompts": {"query": "query: "}},
}


class Revisions(Handler):
    def answer(self):
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, filename = rest.partition("/")
        if name != NAME:
            gated = name == "someone/gated"
            return 401, {"X-Error-Code": "GatedRepo" if gated else "RepoNotFound"}, b""
        if not (commit := REVISIONS.get(unquote(revision))):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if status := self.server.fails(self.command, filename):
            return status, {}, b""
        file, headers = self.server.folder / commit / filename, {"X-Repo-Commit": commit}
        if not file.exists():
            absent = headers | {"X-Error-Code": "EntryNotFound"}
            return 404, {} if self.server.is_mirror else absent, b""
        body = file.read_bytes()
        return 200, headers | {"ETag": hashlib.sha1(body).hexdigest()}, body


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    publish(folder / OLD, "roberta", "", num_hidden_layers=1)
    (publish(folder / NEW, "bert", "") / "1_Pooling").mkdir()
    for name, content in EMBEDDER.items():
        (folder / NEW / name).write_text(json.dumps(content))
    return folder


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    with serving(Revisions, monkeypatch, tmp_path / "cache") as server:
        server.folder, server.is_mirror = commits, False
        yield server


def assert_is_whole(model):
    options = model.spec.options
    assert (options["pooling"], options["query_prefix"]) == ("cls", "query: ")
    assert model.spec.seq_len == 48


@pytest.mark.parametrize(
    ("file", "method", "status"),
    [
        *((file, "HEAD", 503) for file in EMBEDDER),
        ("tokenizer_config.json", "HEAD", 429),
        ("model.safetensors", "GET", 500),
        ("config.json", "HEAD", 502),
    ],
)
def test_a_file_that_the_hub_fails_to_send_is_not_taken_for_absent(hub, file, method, status):
    hub.fails = lambda *request: status * (request == (method, file))
    with pytest.raises(Interrupted, match=f"{file} .HTTP {status}.*same command"):
        open_model(NAME)
    hub.fails = lambda *_: 0
    assert_is_whole(open_model(NAME))


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_model_that_was_loaded_once_needs_no_hub(hub, is_mirror, monkeypatch):
    hub.is_mirror = is_mirror
    open_model(NAME)
    hub.fails = lambda *_: 503
    assert_is_whole(open_model(NAME))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_is_whole(open_model(NAME))


def test_offline_a_model_that_was_fetched_in_part_is_refused(hub, monkeypatch):
    hub.fails = lambda _, file: 503 * (file == "modules.json")
    with pytest.raises(Interrupted):
        open_model(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="no record of modules.json"):
        open_model(NAME)


@pytest.mark.parametrize("load", [open_model, load_tokenizer])
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("someone/gated", "HTTP 401.*gated.*hf auth login"),
        ("someone/private", "Check the name.*private.*hf auth login"),
        (f"{NAME}@v2", "@v2.*HTTP 404.*revision"),
    ],
)
def test_a_refusal_by_the_hub_says_what_to_check(hub, load, name, advice):
    with pytest.raises(InputError, match=advice):
        load(name)


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1", OLD])
def test_a_revision_is_loaded_and_recorded(hub, commits, tmp_path, revision):
    name = f"{NAME}@{revision}"
    assert_is_whole(open_model(NAME))
    run("export", name, tmp_path / "out")
    assert np.array_equal(weights(tmp_path / "out"), weights(commits / OLD))
    assert load_tokenizer(name).is_byte_level
    shutil.rmtree(tmp_path / "cache")  # As on another machine
    run("export", tmp_path / "out", tmp_path / "again")
    assert f"`{name}` at commit `{OLD}`" in (tmp_path / "again/README.md").read_text()


def test_a_folder_with_an_at_sign_is_a_folder(hub, commits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(commits / NEW, f"{NAME}@v1")
    assert_is_whole(open_model(f"{NAME}@v1"))
