"""The HTML report."""

import html.parser
import json
import shutil

import numpy as np
import pytest
from toy_runs import metrics, run

from pert_jax.errors import InputError
from pert_jax.pretraining.examples import Example
from pert_jax.tools import report


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_a_report_is_self_contained_and_keeps_users_text_as_text(toy, tmp_path):
    first = shutil.copytree(toy.run, tmp_path / "<script>语言 $x$")
    second = shutil.copytree(toy.run, tmp_path / "unsaved", ignore=shutil.ignore_patterns("check*"))
    config = json.loads((second / "config.json").read_text())
    (second / "config.json").write_text(json.dumps(config | {"init_from": "<img src=x>"}))
    run("report", first, second, f"--out={tmp_path}/report.html")

    page = Page(tmp_path / "report.html")
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    links = (v for _, each in page.tags for k, v in each.items() if k.endswith(("href", "src")))
    assert all(link.startswith("#") for link in links)
    assert {first.name, "init_from", "<img src=x>"} <= set(page.texts) and "seed" not in page.texts
    assert f"{metrics(first)[-1]['eval/moved_accuracy']:.4f}" in page.texts
    assert sum(tag == "figure" for tag, _ in page.tags) == 10
    assert sum("marker-end" in each for _, each in page.tags) >= 8
    assert any("has no checkpoint yet" in text for text in page.texts)


def test_a_report_needs_runs_and_replaces_only_a_report(toy, tmp_path):
    with pytest.raises(InputError, match="not a run folder"):
        run("report", tmp_path, f"--out={tmp_path}/report.html")
    with pytest.raises(InputError, match="is not a report"):
        run("report", toy.run, f"--out={toy.corpus}")


def test_accuracy_is_binned_over_moved_tokens():
    ids, positions, targets = np.arange(20), np.array([1, 2, 5, 9, 12]), np.array([2, 1, 9, 5, 12])
    example = Example(ids, ids, ids, positions, targets, np.array([2, 1, 9, 0, 0]), positions)
    assert report.accuracy_by("distance moved", [example]) == {0: 1, 2: 0.5}
    assert report.accuracy_by("example length", [example]) == {5: 0.75}
    assert [report.bin_name(power) for power in (0, 1, 2, 5)] == ["1", "2", "3–4", "17–32"]
