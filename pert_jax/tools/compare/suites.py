"""A suite of tasks: a folder of the user's data sets, or public ones on the Hugging Face hub."""

import dataclasses
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from pert_jax.errors import InputError, Interrupted
from pert_jax.finetuning.tasks import TASKS
from pert_jax.reading import splits
from pert_jax.runtime import storage
from pert_jax.runtime.console import waiting
from pert_jax.tokenization.hub import REFUSED, status_of

KEYS_FILE = "suite.json"  # In a folder, it may give each data set some config keys, by its name.
_PARQUET = "refs/convert/parquet"  # The hub keeps a Parquet copy of a data set on this branch.


@dataclasses.dataclass(frozen=True)
class DataSet:
    task: str
    keys: dict[str, Any]  # Those of `finetune`, such as data.train


@dataclasses.dataclass(frozen=True)
class _OnHub:
    task: str
    repository: str
    folder: str
    score: str  # The one that its authors report
    dev: str = "validation"
    revision: str = "main"

    def fetched(self, name: str) -> DataSet:
        patterns = {"data.train": "train", "data.eval": self.dev}
        patterns = {key: f"{self.folder}/{split}[-/]*" for key, split in patterns.items()}
        try:
            with waiting(f"Downloading {name}"):
                home = huggingface_hub.snapshot_download(
                    self.repository,
                    repo_type="dataset",
                    revision=self.revision,
                    allow_patterns=list(patterns.values()),
                )
        except (hub_errors.HTTPError, OSError) as error:
            raise (InputError if status_of(error) in REFUSED else Interrupted)(
                f"The Hugging Face hub did not supply the data set {self.repository} "
                f"({type(error).__name__}). Check the connection and HF_HUB_OFFLINE, and run the "
                "same command again. Or name a folder of your own copies as --suite."
            ) from None
        files = {key: _split_files(storage.path(home), x, name) for key, x in patterns.items()}
        return DataSet(self.task, files | {"best_score": self.score})


def _glue(name: str, score: str = "accuracy", dev: str = "validation") -> _OnHub:
    task = "regress" if score == "spearman" else "classify"
    return _OnHub(task, "nyu-mll/glue", name, score, dev)


_GLUE = {
    "cola": _glue("cola", "matthews"),
    "sst2": _glue("sst2"),
    "mrpc": _glue("mrpc"),
    "stsb": _glue("stsb", "spearman"),
    "qqp": _glue("qqp"),
    "mnli": _glue("mnli", dev="validation_matched"),
    "qnli": _glue("qnli"),
    "rte": _glue("rte"),
}
SHIPPED = {
    "glue": _GLUE,
    "pert-en": {
        "squad": _OnHub("qa", "rajpurkar/squad", "plain_text", "f1"),
        "squad2": _OnHub("qa", "rajpurkar/squad_v2", "squad_v2", "f1"),
        **{name: _GLUE[name] for name in ("mnli", "sst2", "cola", "mrpc")},
    },
    "pert-zh": {
        "cmrc2018": _OnHub("qa", "clue/clue", "cmrc2018", "f1"),
        "drcd": _OnHub("qa", "clue/clue", "drcd", "f1"),
        "xnli": _OnHub("classify", "facebook/xnli", "zh", "accuracy"),
        "lcqmc": _OnHub("classify", "C-MTEB/LCQMC", "data", "accuracy"),
        "bq": _OnHub("classify", "C-MTEB/BQ", "data", "accuracy"),
        "chnsenticorp": _OnHub("classify", "lansinuote/ChnSentiCorp", "data", "accuracy"),
        "tnews": _OnHub("classify", "clue/clue", "tnews", "accuracy"),
        "ocnli": _OnHub("classify", "clue/clue", "ocnli", "accuracy"),
        # MSRA has no dev split, so its published scores are on this one.
        "msra": _OnHub("ner", "levow/msra_ner", "msra_ner", "f1", "test", _PARQUET),
        "peoples-daily": _OnHub(
            *("ner", "peoples-daily-ner/peoples_daily_ner", "peoples_daily_ner", "f1"),
            revision=_PARQUET,
        ),
    },
}
_SCORE_AS_LABEL = ("lcqmc", "bq")  # These copies call their label column "score".


def read_suite(suite: str) -> dict[str, DataSet]:
    """Returns the data sets by name. A shipped suite is downloaded into the hub's cache."""
    if suite in SHIPPED:
        found = {name: each.fetched(name) for name, each in SHIPPED[suite].items()}
        for name in found.keys() & _SCORE_AS_LABEL:
            found[name].keys["data.label_column"] = "score"
        return found
    folder = storage.path(suite)
    tasks = [x for x in storage.visible_entries(folder) if x.is_dir()]
    homes = [x for task in tasks for x in storage.visible_entries(task) if x.is_dir()]
    if not homes or any(task.name not in TASKS for task in tasks):
        raise InputError(
            f"{suite} is not a suite. Name {', '.join(SHIPPED)}, or a folder that is laid out as "
            f"TASK/NAME/, where each TASK is one of: {', '.join(TASKS)}."
        )
    names = [each.name for each in homes]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{suite} has two data sets that are called {twice[0]}. Rename one.")
    own_keys = _own_keys(folder / KEYS_FILE, names)
    return {x.name: DataSet(x.parent.name, _files_in(x) | own_keys.get(x.name, {})) for x in homes}


def _files_in(home: storage.Path) -> dict[str, str]:
    """A split that is one file is named alone, so the others may have any format."""
    files = [each for each in storage.visible_entries(home) if not each.is_dir()]
    train, dev = (splits.files_of(files, split) for split in ("train", "validation"))
    if len(train) == len(dev) == 1 and train != dev:
        return {"data.train": str(train[0]), "data.eval": str(dev[0])}
    return {"data.train": str(home)}


def _own_keys(file: storage.Path, names: list[str]) -> dict[str, dict[str, Any]]:
    found = storage.read_json(file) if file.exists() else {}
    if not isinstance(found, dict) or not all(
        name in names and isinstance(keys, dict) for name, keys in found.items()
    ):
        raise InputError(
            f'{file} must give config keys by data set, as in {{"{names[0]}": {{"best_score": '
            f'"f1"}}}}. The data sets are: {", ".join(names)}.'
        )
    return found


def _split_files(home: storage.Path, pattern: str, name: str) -> str:
    """Returns a split's one file, or the folder in which the readers find its several."""
    prefix = home / pattern.removesuffix("[-/]*")
    files = sorted([*prefix.parent.glob(f"{prefix.name}-*"), *prefix.glob("*")])
    if not files:
        raise InputError(
            f"The hub's copy of {name} has no files like {pattern}. Name a folder of your own "
            "copies as --suite."
        )
    return str(files[0].parent if files[1:] else files[0])
