"""Reads the keys that divide a run into phases: `phases`, `stages`, and a mixture."""

import contextlib
import difflib
import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

from pert_jax.errors import InputError
from pert_jax.settings.common import LONGEST_SEQUENCE, SHORTEST_SEQUENCE

RATE_KEYS = ("perlm.rate", "mlm.rate")
_NUMBERS = {  # Each key's type, lowest value and highest value
    "steps": (int, 1, 2**31 - 2),
    "share": (float, 1e-9, 1),
    "data.seq_len": (int, SHORTEST_SEQUENCE, LONGEST_SEQUENCE),
    "train.batch_size": (int, 1, 1 << 20),
    **dict.fromkeys(RATE_KEYS, (float, 0.01, 1)),
}
_KEYS = (*_NUMBERS, "data.source", "data.mixture")


def parse_phases(name: str, value: Any) -> tuple[dict[str, Any], ...]:
    """Returns each phase's values by dotted key. A `data.source` becomes a mixture of one."""
    if value == "":
        return ()
    if not isinstance(value, list | tuple) or not all(hasattr(each, "items") for each in value):
        raise InputError(
            f"{name} is {value!r:.80}. Give a list of dicts, such as "
            "[{'share': 0.8, 'data.seq_len': 128}, {}]."
        )
    phases = tuple(_phase(f"Phase {number}", each) for number, each in enumerate(value, 1))
    open_ended = sum(not {"steps", "share"} & each.keys() for each in phases)
    shares = math.fsum(each.get("share", 0) for each in phases)
    is_all_shares = all("share" in each for each in phases)
    if open_ended > 1 or shares > 1 + 1e-6 or (phases and is_all_shares and shares < 1 - 1e-6):
        raise InputError(
            f"The lengths in {name} do not make one whole run. Give each phase its `steps` or its "
            "`share` of the steps, except one, which takes the rest."
        )
    return phases


def _phase(title: str, given: Any) -> dict[str, Any]:
    phase = dict(_dotted(given))
    for name, value in phase.items():
        if name not in _KEYS:
            near = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(name, _KEYS, 1))
            raise InputError(f"{title} sets {name}. A phase can set: {', '.join(_KEYS)}.{near}")
        if name in _NUMBERS:
            kind, low, high = _NUMBERS[name]
            if type(value) not in (int, float) or not low <= value <= high or kind(value) != value:
                whole = "whole " * (kind is int)
                raise InputError(
                    f"{title} sets {name} to {value!r:.80}. Use a {whole}number from {low} to "
                    f"{high}."
                )
            phase[name] = kind(value)
    for one, other in (("steps", "share"), ("data.source", "data.mixture")):
        if one in phase and other in phase:
            raise InputError(f"{title} sets both {one} and {other}. Leave one out.")
    if "data.source" in phase:
        phase["data.mixture"] = [(phase.pop("data.source"), 1)]
    if "data.mixture" in phase:
        phase["data.mixture"] = parse_mixture(f"{title}'s data.mixture", phase["data.mixture"])
    return phase


def _dotted(nested: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in nested.items():
        if hasattr(value, "items"):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def parse_mixture(name: str, value: Any) -> tuple[tuple[str, float], ...]:
    with contextlib.suppress(TypeError, ValueError):
        pairs = tuple((os.fspath(path), float(share)) for path, share in value)
        if all(path and 0 < share < math.inf for path, share in pairs):
            return pairs
    raise InputError(
        f"{name} is {value!r:.80}. Give pairs of a path and a share above 0, such as "
        "\"(('domain/', 3), ('general/', 1))\"."
    )


def parse_stages(text: str) -> list[tuple[int, float]]:
    """ "32:0.4,128:0.4" is [(32, 0.4), (128, 0.4)]: lengths, and their shares of the steps."""
    try:
        pairs = [part.split(":") for part in text.split(",")] if text else []
        stages = [(int(length), float(share)) for length, share in pairs]
        lengths, shares = [length for length, _ in stages], [share for _, share in stages]
        is_rising = all(a < b for a, b in itertools.pairwise([SHORTEST_SEQUENCE - 1, *lengths]))
        if is_rising and all(share > 0 for share in shares) and math.fsum(shares) < 1:
            return stages
    except ValueError:
        pass
    raise InputError(
        f"stages is {text!r}. Use auto, nothing, or LENGTH:SHARE pairs such as 32:0.2,128:0.6. "
        f"The lengths must rise, from {SHORTEST_SEQUENCE} or more, and the shares must add up to "
        "less than 1: the remaining steps are at data.seq_len."
    )
