"""From a file's cells to the types that an engine or a function takes."""

import contextlib
import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from ..errors import RecordError
from .values import to_text

Convert = Callable[[Any], Any]


def converter(kind: Any, what: str) -> Convert:
    """Makes `kind` of a value, of its text or of its JSON, or raises `RecordError`."""
    if kind is str:
        return to_text
    if kind is Any:
        return lambda value: value
    # In a tuple, since pydantic takes no settings for a type that has its own.
    adapter = TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))
    is_file = isinstance(kind, type) and issubclass(kind, BaseModel) and kind.__module__.startswith("flyte.io")

    def convert(value: Any) -> Any:
        try:
            if isinstance(value, str) and not is_file:
                return from_text(value)
            return adapter.validate_python([{"path": value} if isinstance(value, str) else value])[0]
        except ValidationError as error:
            raise RecordError(f"{what} can't be {value!r:.80}: {error.errors()[0]['msg']}") from None

    def from_text(text: str) -> Any:
        if kind in (int, int | None) and re.fullmatch(r"\s*[1-9]\d{0,2}\.000\s*", text):
            raise RecordError(f"{what} is {text!r}, where the point may mark thousands; write it without one")
        try:
            return adapter.validate_python([text])[0]
        except ValidationError:
            with contextlib.suppress(ValidationError):
                return adapter.validate_json(f"[{text}]")[0]
            raise

    return convert


class RowOptions:
    """The options that each row sets for itself. An empty cell leaves the job's."""

    def __init__(self, kinds: Mapping[str, Any]) -> None:
        self._converter = functools.cache(lambda name: converter(kinds.get(name, Any), name))

    def __call__(self, cells: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._converter(name)(cell) for name, cell in cells.items() if cell is not None and cell != ""}


def parameter_types(fn: Any) -> dict[str, Any]:
    """Each parameter's type, in order. `Any` where it is not stated, or names what this process can't import."""
    try:
        parameters = inspect.signature(fn).parameters
    except ValueError:
        return {}
    while isinstance(fn, functools.partial):
        fn = fn.func
    scope = getattr(inspect.unwrap(fn), "__globals__", {})
    kinds: dict[str, Any] = dict.fromkeys(parameters, Any)
    for name, parameter in parameters.items():
        if parameter.annotation is not parameter.empty:
            holder = types.SimpleNamespace(__annotations__={name: parameter.annotation})
            with contextlib.suppress(NameError):
                kinds |= typing.get_type_hints(holder, scope)
    return kinds


def item_type(kind: Any) -> Any:
    """The `T` of a `list[T]`."""
    return next(iter(typing.get_args(kind)), Any)
