"""How a key is declared, checked, set and stored. Settings are nested frozen dataclasses."""

import dataclasses
import enum
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pert_jax.errors import InputError
from pert_jax.runtime.console import say

Settings = TypeVar("Settings")
REQUIRED = "<required>"  # A config gives a string key this value to make the user set it.


class Resume(enum.Enum):
    """What a run that has a checkpoint does when the key's value changes."""

    REFUSED = "refused"  # The checkpoint would mean something else.
    ANNOUNCED = "announced"  # It changes the schedule from the resumed step on.
    FREE = "free"  # It says how to run, or where data is. The data is compared by fingerprint.


@dataclasses.dataclass(frozen=True)
class Key:
    help: str = ""
    low: float = -math.inf
    high: float = math.inf
    one_of: tuple = ()
    resume: Resume = Resume.REFUSED
    takes_plugin: bool = False  # A user's own objective or task may replace the name.
    # A value that is more than numbers has its own check, which takes the key's name too.
    parse: Callable[[str, Any], Any] | None = None
    kind: type = bool  # The type of a key whose default is None
    is_kept: bool = True  # A resumed run keeps its stored value unless the user gives another.

    @property
    def allowed(self) -> str:
        if self.high < math.inf:
            return f"from {self.low} to {self.high}"
        return f"of {self.low} or more" if self.low > -math.inf else "that is finite"


@dataclasses.dataclass(frozen=True)
class StoredPlugin:
    """A user's objective or task as a run folder records it: its name and keys, and no code."""

    name: str
    keys: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where the values came from. It is not a key."""

    recipe: str = ""  # The shipped config that they start from, such as "base:fast"
    own_keys: frozenset[str] = frozenset()  # Set by the user: in a config file, or as an override
    unused_keys: frozenset[str] = frozenset()  # Keys and sections of other objectives or tasks

    def is_unused(self, name: str) -> bool:
        return bool({name, name.partition(".")[0]} & self.unused_keys)


def key(default: Any, help: str, *, low: float = 0, **declared: Any) -> Any:
    """Declares a key, as a dataclass field. `declared` holds other fields of `Key`."""
    return dataclasses.field(default=default, metadata={"key": Key(help, low, **declared)})


def declared_keys(
    settings: Any, prefix: str = "", inherited: Resume | None = None
) -> Iterator[tuple[str, Key, Any]]:
    """Yields each key's dotted name, declaration and value. A plugin's own fields are keys too."""
    for field in key_fields(settings):
        name, value = prefix + field.name, getattr(settings, field.name)
        declared = field.metadata.get("key", Key())
        if inherited is not None:
            declared = dataclasses.replace(declared, resume=inherited)
        if declared.takes_plugin and not isinstance(value, str):
            yield name, declared, value.name
        if isinstance(value, StoredPlugin):
            yield from ((f"{name}.{inner}", Key(), each) for inner, each in value.keys.items())
        elif _is_section(value, declared):
            is_free = declared.resume is Resume.FREE  # Then so is every key of the section.
            yield from declared_keys(value, f"{name}.", Resume.FREE if is_free else None)
        else:
            yield name, declared, value


def values(settings: Any) -> dict[str, Any]:
    """Returns every value, by its dotted key."""
    return {name: value for name, _, value in declared_keys(settings)}


def holds(nested: Mapping[str, Any], name: str) -> bool:
    section, _, rest = name.partition(".")
    return section in nested and (not rest or holds(nested[section], rest))


def leaving_out(settings: Any, unused: Iterable[str], reader: str) -> Any:
    """Marks the keys that the objective or task `reader` does not read. A run stores none."""
    origin = dataclasses.replace(settings.origin, unused_keys=frozenset(unused))
    usual = values(type(settings)())
    for name, value in values(settings).items():
        if origin.is_unused(name) and name in origin.own_keys and value != usual[name]:
            say(f"{reader} does not read {name}, so that key has no effect.")
    return dataclasses.replace(settings, origin=origin)


def check(settings: Any, prefix: str = "") -> None:
    """Refuses a value outside its key's range, and what a section's `problem` names."""
    for name, declared, value in declared_keys(settings, prefix):
        if value == REQUIRED:
            raise InputError(f"This config needs {name}. Add --config.{name}=...")
        if declared.one_of and value not in declared.one_of:
            choices = ", ".join(map(repr, declared.one_of))
            raise InputError(f"{name} is {value!r}. Use one of: {choices}.")
        for each in () if declared.parse else value if isinstance(value, tuple) else (value,):
            if not declared.help and isinstance(each, str | None):  # A plugin's plain field
                continue
            is_number = isinstance(each, int | float) and math.isfinite(each)
            if isinstance(value, int | float | tuple):
                if not is_number or not declared.low <= each <= declared.high:
                    raise InputError(f"{name} is {value!r}. Use a number {declared.allowed}.")
            elif not isinstance(value, str | None):
                raise InputError(
                    f"{name} is {value!r:.80}, which a run folder cannot record. Use a number, a "
                    "string, a boolean or a tuple of them."
                )
    _check_problems(settings)


def updated(settings: Settings, nested: Mapping[str, Any], prefix: str = "") -> Settings:
    """Returns a copy with the `nested` values, each converted to its key's type."""
    fields, changes = {field.name: field for field in key_fields(settings)}, {}
    for name, value in nested.items():
        if name not in fields:
            raise InputError(f"There is no config key {prefix}{name}. Remove it.")
        before, declared = getattr(settings, name), fields[name].metadata.get("key", Key())
        if _is_section(before, declared) and isinstance(value, Mapping):
            changes[name] = updated(before, value, f"{prefix}{name}.")
        elif declared.takes_plugin:
            changes[name] = _plugin(prefix + name, value)
        elif declared.parse:
            changes[name] = declared.parse(prefix + name, value)
        else:
            changes[name] = _converted(prefix + name, value, before, fields[name])
    original: Any = settings
    return dataclasses.replace(original, **changes) if changes else settings


def with_values(settings: Settings, dotted: Mapping[str, Any]) -> Settings:
    """Returns a copy with values that are named by their dotted keys."""
    for name, value in dotted.items():
        for part in reversed(name.split(".")):
            value = {part: value}
        settings = updated(settings, value)
    return settings


def to_json(settings: Any, origin: Origin = Origin(), prefix: str = "") -> dict[str, Any]:
    """Returns nested values, without those that `origin` marks as unused.

    A plugin becomes its name and its keys.
    """
    if isinstance(settings, StoredPlugin):
        return {"name": settings.name, **settings.keys}
    found = {}
    for field in key_fields(settings):
        value, declared = getattr(settings, field.name), field.metadata.get("key", Key())
        if origin.is_unused(name := prefix + field.name):
            continue
        if _is_section(value, declared):
            own_name = {"name": value.name} if declared.takes_plugin else {}
            value = own_name | to_json(value, origin, f"{name}.")
        found[field.name] = value
    return found


def changed_keys(before: Any, now: Any) -> Iterator[tuple[str, Resume, str]]:
    """Yields each key that differs, what a resume does about it, and the change in words."""
    old = values(before)
    for name, declared, value in declared_keys(now):
        if old.get(name) != value and not now.origin.is_unused(name):
            yield name, declared.resume, f"{name} ({old.get(name)!r}, now {value!r})"


def say_chosen(asked: Any, found: Any) -> None:
    """Names the values that were worked out, as the user would set them."""
    before = values(asked)
    chosen = [f"{name}={value}" for name, value in values(found).items() if value != before[name]]
    if chosen:
        say(f"Chosen for this model and data: {', '.join(chosen)}.")


def with_code(stored: Any, plugins: Iterable[Any]) -> Any:
    """Returns a stored objective or task, ready to run. `plugins` hold users' own code."""
    if not isinstance(stored, StoredPlugin):
        return stored
    for plugin in plugins:
        if getattr(plugin, "name", None) == stored.name:
            return updated(plugin, stored.keys)
    raise InputError(
        f"The model was trained with {stored.name!r}, which is not built in, and a saved model "
        "holds no code. Add --config with the file that defines it (in Python, config=)."
    )


def key_fields(settings: Any) -> tuple[dataclasses.Field, ...]:
    fields = dataclasses.fields(settings) if dataclasses.is_dataclass(settings) else ()
    return tuple(field for field in fields if field.type is not Origin)


def _is_section(value: Any, declared: Key) -> bool:
    return not isinstance(value, str) if declared.takes_plugin else dataclasses.is_dataclass(value)


def _check_problems(settings: Any) -> None:
    for field in key_fields(settings):
        _check_problems(getattr(settings, field.name))
    if problem := getattr(settings, "problem", None):
        raise InputError(problem)


def _plugin(name: str, value: Any) -> Any:
    if isinstance(value, Mapping) and "name" in value:
        keys = {k: tuple(v) if isinstance(v, list) else v for k, v in value.items() if k != "name"}
        return StoredPlugin(value["name"], keys)
    own_name = None if isinstance(value, type) else getattr(value, "name", None)
    if isinstance(value, str) or (own_name and isinstance(own_name, str)):
        return value
    raise InputError(
        f"{name} is {value!r:.80}. Give a built-in name, or an instance of your own class with a "
        "`name`."
    )


def _converted(name: str, value: Any, before: Any, field: dataclasses.Field) -> Any:
    is_number, annotation = isinstance(value, numbers.Real) and type(value) is not bool, field.type
    if value is None and annotation in (bool | None, float | None):
        return None
    if annotation == bool | None or isinstance(before, bool):
        wanted = "True or False"
        if value in (True, False):
            return bool(value)
    elif isinstance(before, float) or (is_number and annotation in (float, "float", float | None)):
        wanted = "a number"
        if is_number:
            return float(value)
    elif isinstance(before, int):
        wanted = "a whole number"
        if is_number and value % 1 == 0:
            return int(value)
    elif isinstance(before, str):
        wanted = "a string"
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
    elif isinstance(before, tuple):
        wanted = "a tuple"
        if isinstance(value, list | tuple):
            return tuple(value)
    elif dataclasses.is_dataclass(before):
        wanted = "its keys one by one"
    else:
        return value
    raise InputError(f"{name} is {value!r:.80}. Give {wanted}.")
