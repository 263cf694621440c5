"""Options compared by value."""

import contextlib
import dataclasses
import pickle
from collections.abc import Hashable, Mapping
from typing import Any


def by_value(value: Any) -> Hashable:
    """A key that is equal for equal values of the same type, hashable or not. `1`, `1.0` and `True` differ."""
    kind: Any = type(value)
    if isinstance(value, Mapping):
        return kind, frozenset((by_value(name), by_value(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return kind, tuple(map(by_value, value))
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(by_value, value))
    if dataclasses.is_dataclass(kind):
        return kind, tuple(by_value(getattr(value, field.name)) for field in dataclasses.fields(kind))
    with contextlib.suppress(TypeError):
        hash(value)
        return kind, value
    if hasattr(value, "model_dump"):
        return kind, by_value(value.model_dump())
    try:
        return kind, pickle.dumps(value)
    except Exception:
        return kind, id(value)
