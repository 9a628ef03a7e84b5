"""Changes to a config's values: `--config.KEY=VALUE` flags, or a dict of dotted keys."""

import dataclasses
import difflib
import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from pert_jax.errors import InputError
from pert_jax.runtime.console import say
from pert_jax.settings import keys
from pert_jax.settings.keys import Settings

Overrides = Mapping[str, Any] | Sequence[str]
_PREFIXES = ("--config.", "--noconfig.")
_ALTERNATIVES = ("train.steps", "train.epochs"), ("data.source", "data.mixture")


def override(settings: Settings, overrides: Overrides) -> Settings:
    """Applies the overrides, and checks the result."""
    values = parse_overrides(settings, overrides)
    if values.get("data.source") and values.get("data.mixture"):
        raise InputError("Set data.source or data.mixture, not both.")
    # Shallower keys first: an objective's own keys exist only once it is set.
    for name in sorted(values, key=lambda each: str(each).count(".")):
        _require_known(name, _key_names(settings))
        settings = keys.with_values(settings, {name: values[name]})
    settings = as_own(settings, values)
    keys.check(settings)
    return settings


def as_own(settings: Any, names: Collection[str]) -> Any:
    """Marks these keys as set by the user. Each replaces the other way to say the same thing."""
    values = {name: value for name, _, value in keys.declared_keys(settings)}
    others = {alternative_to(name) for name in names if values.get(name)}
    cleared = {name: type(values[name])() for name in others & values.keys() - set(names)}
    origin = dataclasses.replace(
        settings.origin, own_keys=settings.origin.own_keys | {*names, *cleared}
    )
    return dataclasses.replace(keys.with_values(settings, cleared), origin=origin)


def alternative_to(name: str) -> str:
    """Such as probe.train.epochs for probe.train.steps. It is empty for most keys."""
    for pair in _ALTERNATIVES:
        for one, other in (pair, pair[::-1]):
            if name.endswith(one):
                return name.removesuffix(one) + other
    return ""


def parse_overrides(settings: Any, overrides: Overrides) -> Mapping[str, Any]:
    return overrides if isinstance(overrides, Mapping) else parse_flags(settings, overrides)


def check_names(arguments: Sequence[str], *every: Any) -> None:
    """Before the settings are known: refuses a flag that is a key of none of `every`."""
    known = list(dict.fromkeys(name for each in every for name in _key_names(each)))
    for name in map(_name_of, _grouped(arguments)):
        if not name.startswith(("objective.", "task.")):  # A user's own class declares those.
            _require_known(name, known)


def parse_flags(settings: Any, arguments: Sequence[str]) -> dict[str, Any]:
    """The flags' values, by dotted key. Of a repeated flag, the later counts."""
    defaults = {
        name: declared.kind() if value is None else value
        for name, declared, value in keys.declared_keys(settings)
    }
    values: dict[str, Any] = {}
    for flag in _grouped(arguments):
        _require_known(name := _name_of(flag), list(defaults))
        value = _parse(flag, name, defaults[name])
        if name in values:
            say(f"--config.{name} is given more than once. The later value, {value!r}, is used.")
        values[name] = value
    return values


def _grouped(arguments: Sequence[str]) -> list[list[str]]:
    """Each flag, with its value if that is the next argument."""
    groups: list[list[str]] = []
    for argument in arguments:
        if argument.startswith(_PREFIXES):
            groups.append([argument])
        elif groups:
            groups[-1].append(argument)
        else:
            raise InputError(f"Unexpected argument {argument!r}. See --help.")
    return groups


def _parse(flag: list[str], name: str, default: Any) -> Any:
    """ml_collections parses the value by the type of the present one."""
    config = ConfigDict()
    *sections, leaf = name.split(".")
    section = config
    for each in sections:
        section[each] = ConfigDict()
        section = section[each]
    section[leaf] = default
    argv, parser = ["pert-jax", *flag], flags.FlagValues()
    try:
        config_flags.DEFINE_config_dict("config", config, flag_values=parser, sys_argv=argv)
        unparsed = parser(argv)[1:]
        value = functools.reduce(operator.getitem, name.split("."), parser.config)
    except (flags.Error, TypeError, ValueError, SyntaxError) as error:
        raise InputError(f"{error}. Write overrides as --config.train.steps=100.") from None
    if unparsed:
        raise InputError(f"Unexpected argument {unparsed[0]!r}. See --help.")
    return value


def _key_names(settings: Any) -> list[str]:
    return [name for name, _, _ in keys.declared_keys(settings)]


def _name_of(flag: list[str]) -> str:
    return flag[0].partition("=")[0].partition(".")[2]


def _require_known(name: str, known: list[str]) -> None:
    if name not in known:
        near = difflib.get_close_matches(str(name), known, 1)
        hint = f"Did you mean {near[0]}?" if near else f"The keys are: {', '.join(known)}."
        raise InputError(f"There is no config key {name}. {hint}")
