"""Config files and ConfigDicts. Each is checked here, once, into frozen settings."""

import contextlib
import dataclasses
import inspect
import os
import pathlib
import runpy
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from ml_collections import ConfigDict, FieldReference, config_dict

from pert_jax.errors import InputError
from pert_jax.settings import keys
from pert_jax.settings.finetuning import FinetuneSettings
from pert_jax.settings.keys import Settings
from pert_jax.settings.overrides import Overrides, as_own, override
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.settings.study import StudySettings

Config: TypeAlias = ConfigDict | str | os.PathLike[str]  # A path or a name may end in `:variant`.
_KINDS: dict[type, tuple[str, str, str]] = {  # A key that only this kind has, its name, its command
    PretrainSettings: ("objective", "pretraining", "train"),
    FinetuneSettings: ("task", "fine-tuning", "finetune"),
    StudySettings: ("ablations", "study", "study"),
}
_PACKAGE = pathlib.Path(__file__).parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# A user's own file may lie beside these in a checkout.
_SHIPPED_NAMES = (
    *("tiny", "mini", "base", "large", "laptop", "adapt", "distill", "study"),
    *("classify", "regress", "multilabel", "ner", "qa", "word_order", "embed", "rerank"),
)


class Recipe(ConfigDict):
    """A ConfigDict that tells the values that we ship from those that the user has since set."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.__dict__.update(shipped_keys=set(), shipped_as="")
        super().__init__(*arguments, **options)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.shipped_keys.discard(key)

    # A copy is made by setting every key, so each way to make one must restore the marks.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.update(
            shipped_keys=set(state["shipped_keys"]), shipped_as=state["shipped_as"]
        )

    def copy_and_resolve_references(self, visit_map: Any = None) -> ConfigDict:
        copy = super().copy_and_resolve_references(visit_map)
        copy.__dict__.update(shipped_keys=set(self.shipped_keys), shipped_as=self.shipped_as)
        return copy


def mark_shipped(config: ConfigDict, names: Iterable[str], recipe: str) -> None:
    """Marks these dotted keys as set by the shipped config `recipe`, and not by the user."""
    for name in names:
        section, _, leaf = name.rpartition(".")
        if isinstance(owner := config[section] if section else config, Recipe):
            owner.shipped_keys.add(leaf)
    if isinstance(config, Recipe):
        config.__dict__["shipped_as"] = recipe


def _leaves(config: ConfigDict, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Yields each dotted key, and whether its value is the user's."""
    for name, value in config.items():
        if isinstance(value, ConfigDict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, not isinstance(config, Recipe) or name not in config.shipped_keys


def load(kind: type[Settings], config: Config, overrides: Overrides | None = None) -> Settings:
    return load_any((kind,), config, overrides)


def load_any(kinds: tuple[type, ...], config: Config, overrides: Overrides | None = None) -> Any:
    """Returns settings of whichever of `kinds` the config is."""
    return override(read_settings(kinds, config), overrides or {})


def plugins_in(*configs: Config | None) -> list[Any]:
    """Returns the objective or task of each config: a name, or the user's own object."""
    kinds = PretrainSettings, FinetuneSettings
    every = (read_settings(kinds, each) for each in configs if each is not None)
    return [each.objective if isinstance(each, PretrainSettings) else each.task for each in every]


def read_config(argument: str) -> ConfigDict:
    name, _, variant = argument.partition(":")
    file = _find(name)
    try:
        with _importing_from(file.parent):
            get_config = runpy.run_path(str(file))["get_config"]
            if variant and not inspect.signature(get_config).parameters:
                raise InputError(f"{name} has no variants. Leave :{variant} out.")
            config = get_config(variant) if variant else get_config()
    except InputError:
        raise
    except Exception as error:  # It is the user's code.
        raise InputError(
            f"{argument} did not give a config: {type(error).__name__}: {error}. "
            "It must define get_config(), as the shipped configs do."
        ) from None
    if not isinstance(config, ConfigDict):
        raise InputError(f"get_config() in {argument} must return a ConfigDict.")
    # A checkout's copy is the shipped config too, beside a package that was installed from it.
    if file.stem in _SHIPPED_NAMES and file.read_bytes() == _shipped()[file.stem].read_bytes():
        mark_shipped(config, dict(_leaves(config)), f"{file.stem}:{variant}".removesuffix(":"))
    return config


def as_config(settings: Any) -> ConfigDict:
    config = Recipe()
    for field in keys.key_fields(settings):
        value, declared = getattr(settings, field.name), field.metadata.get("key", keys.Key())
        if declared.takes_plugin or declared.parse:
            value = FieldReference(value, field_type=object)
        elif dataclasses.is_dataclass(value):
            value = as_config(value)
        config[field.name] = config_dict.placeholder(declared.kind) if value is None else value
    config.shipped_keys.update(config.keys())
    return config.lock()


def default_workdir(argument: str) -> str:
    """`configs/base.py:fast` trains in `runs/base-fast`."""
    file, _, variant = argument.partition(":")
    return f"runs/{pathlib.Path(file).stem}" + (f"-{variant}" if variant else "")


def read_settings(kinds: tuple[type, ...], config: Config) -> Any:
    name = "The config"
    if isinstance(config, str | os.PathLike):
        name = os.fspath(config)
        config = read_config(name)
    if not isinstance(config, ConfigDict):
        raise InputError(f"The config is {config!r:.80}. Give a ConfigDict, a path or a name.")
    kind = next((kind for kind, (mark, _, _) in _KINDS.items() if mark in config), kinds[0])
    if kind not in kinds:
        _, purpose, command = _KINDS[kind]
        raise InputError(f"{name} is a {purpose} config. Give it to `{command}`.")
    origin = keys.Origin(vars(config).get("shipped_as", ""))
    settings = keys.updated(kind(origin=origin), config.to_dict())
    return as_own(settings, [name for name, is_own in _leaves(config) if is_own])


def _shipped() -> dict[str, pathlib.Path]:
    return {file.stem: file for file in sorted(_SHIPPED.rglob("*.py"))}


def _find(name: str) -> pathlib.Path:
    shipped = _shipped()
    file = pathlib.Path(name).expanduser()
    if file.is_file():
        return file
    short = name.removeprefix("configs/").removeprefix("finetune/").removesuffix(".py")
    if short in shipped:
        return shipped[short]
    raise InputError(f"There is no config {name}. Give a path, or one of: {', '.join(shipped)}.")


@contextlib.contextmanager
def _importing_from(folder: pathlib.Path) -> Iterator[None]:
    """Like a script, a config file can import the modules beside it."""
    entry = str(folder.resolve())
    sys.path.append(entry)
    try:
        yield
    finally:
        sys.path.remove(entry)
