"""JSON objects that hold a whole table, or hold a row's fields deeper down."""

from collections.abc import Iterator
from typing import Any

from pert_jax.reading.records import Located


def rows_in(where: str, value: Any) -> Iterator[Located]:
    """Yields the rows of a table that is stored as one object. Any other value is one row."""
    if not isinstance(value, dict):
        yield where, value
    elif {"columns", "data"} <= value.keys() <= {"columns", "index", "data"}:  # pandas' "split"
        for number, cells in enumerate(value["data"], 1):
            yield f"{where}, row {number}", dict(zip(value["columns"], cells, strict=False))
    elif isinstance(value.get("data"), dict) and isinstance(value.get("annotations"), list):
        yield where, _label_studio(value)
    elif len(value) < 2 or not all(isinstance(each, dict) for each in value.values()):
        yield where, value
    elif all(key.isdecimal() for column in value.values() for key in column):  # pandas' default
        for index in next(iter(value.values())):
            yield f"{where}, row {index}", {name: each.get(index) for name, each in value.items()}
    else:
        for key, fields in value.items():
            yield f"{where}, key {key[:40]!r}", {"id": key} | fields


def _label_studio(task: dict[str, Any]) -> dict[str, Any]:
    """Flattens a Label Studio task, with its first annotation that was not cancelled."""
    fields = {"id": task.get("id")} | task["data"]
    done = (x for x in task["annotations"] if isinstance(x, dict) and not x.get("was_cancelled"))
    if (annotation := next(done, None)) is None:
        return fields
    values = [each.get("value", {}) for each in annotation.get("result", ())]
    return fields | {
        "entities": [each for each in values if "start" in each],
        "label": [choice for each in values for choice in each.get("choices", ())],
    }
