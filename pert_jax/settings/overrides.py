"""Changes to a config's values, by dotted key: from flags, or from a Python caller."""

import ast
import dataclasses
import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from absl import flags
from ml_collections.config_flags import tuple_parser

from pert_jax.errors import InputError
from pert_jax.runtime.command import Flag
from pert_jax.settings import keys
from pert_jax.settings.keys import Settings

Overrides = Mapping[str, Any]
_ALTERNATIVES = (
    ("train.steps", "train.epochs"),
    ("train.warmup", "train.warmup_steps"),
    ("data.source", "data.mixture"),
)
_PARSERS: dict[type, Any] = {
    bool: flags.BooleanParser(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    tuple: tuple_parser.TupleParser(),
}


def override(settings: Settings, overrides: Overrides) -> Settings:
    """Applies the overrides, and checks the result."""
    values = {}
    # Shallower keys come first, because an objective's own keys exist only once it is set.
    for name in sorted(overrides, key=lambda each: str(each).count(".")):
        values[name] = parsed(settings, name, overrides[name])
        settings = keys.with_values(settings, {name: values[name]})
    if values.get("data.source") and values.get("data.mixture"):
        raise InputError("Set data.source or data.mixture, not both.")
    settings = as_own(settings, values)
    keys.check(settings)
    return settings


def parsed(settings: Any, name: str, value: Any) -> Any:
    """Refuses an unknown key. A `Flag` is parsed as the type of the key's present value."""
    kinds = {k: key.kind if x is None else type(x) for k, key, x in keys.declared_keys(settings)}
    _require_known(name, list(kinds))
    if not isinstance(value, Flag):
        return value
    if isinstance(value.text, bool) or kinds[name] not in _PARSERS:
        return value.text
    try:
        if any(key.parse for k, key, _ in keys.declared_keys(settings) if k == name):
            return ast.literal_eval(value.text) if value.text[:1] in ("(", "[") else value.text
        return None if value.text == "None" else _PARSERS[kinds[name]].parse(value.text)
    except (ValueError, SyntaxError) as error:
        raise InputError(
            f"--config.{name}={value.text} cannot be read: {error}. Write overrides as "
            "--config.train.steps=100."
        ) from None


def check_names(names: Iterable[str], *every: Any) -> None:
    """For use before the settings are known: refuses a key that none of `every` has."""
    known = list(dict.fromkeys(name for each in every for name in keys.values(each)))
    for name in names:
        if not name.startswith(("objective.", "task.")):  # A user's own class declares those.
            _require_known(name, known)


def as_own(settings: Any, names: Collection[str]) -> Any:
    """Marks these keys as set by the user. Each replaces the other way to say the same thing."""
    values = keys.values(settings)
    others = {alternative_to(name) for name in names if values.get(name)}
    cleared = {name: type(values[name])() for name in others & values.keys() - set(names)}
    origin = dataclasses.replace(
        settings.origin, own_keys=settings.origin.own_keys | {*names, *cleared}
    )
    return dataclasses.replace(keys.with_values(settings, cleared), origin=origin)


def alternative_to(name: str) -> str:
    """Returns the key that this one replaces, such as train.epochs for train.steps, if any."""
    for pair in _ALTERNATIVES:
        for one, other in (pair, pair[::-1]):
            if name.endswith(one):
                return name.removesuffix(one) + other
    return ""


def _require_known(name: str, known: list[str]) -> None:
    if name not in known:
        near = difflib.get_close_matches(str(name), known, 1)
        hint = f"Did you mean {near[0]}?" if near else f"The keys are: {', '.join(known)}."
        raise InputError(f"There is no config key {name}. {hint}")
