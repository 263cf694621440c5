"""The options of an LLM request, checked."""

import operator
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ...errors import RecordError
from .schema import json_schema


@dataclass(frozen=True)
class Options:
    """`top_k=0` keeps every token. `schema` is a JSON Schema as text."""

    max_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    adapter: str | None = None
    schema: str | None = None


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for `Options`, or a `RecordError`. `None` stands for the built-in default."""
    plain = {}
    for name, value in options.items():
        if name not in _READERS:
            raise RecordError(f"unknown option {name!r}; an LLM takes {', '.join(_READERS)} and exclusive")
        read, expected = _READERS[name]
        plain[name] = getattr(Options, name) if value is None else read(value)
        if plain[name] is _BAD:
            raise RecordError(f"{name} must be {expected}, not {value!r:.80}")
    return plain


_BAD = object()


def _whole(least: int) -> Callable[[Any], object]:
    def read(value: Any) -> object:
        whole = hasattr(value, "__index__") and not isinstance(value, bool)
        return operator.index(value) if whole and least <= value < 2**63 else _BAD

    return read


def _real(fits: Callable[[Any], bool]) -> Callable[[Any], object]:
    def read(value: Any) -> object:
        real = isinstance(value, Real) and not isinstance(value, bool)
        return float(value) if real and fits(value) and value <= sys.float_info.max else _BAD

    return read


def _top_k(value: Any) -> object:
    top_k = _whole(-1)(value)
    return 0 if top_k == -1 else top_k


def _stop(value: Any) -> object:
    strings = [value] if isinstance(value, str) else value
    fits = isinstance(strings, list | tuple) and all(isinstance(string, str) and string for string in strings)
    return tuple(strings) if fits else _BAD


def _adapter(value: Any) -> object:
    return os.fspath(value) if isinstance(value, str | os.PathLike) and value else _BAD


_READERS: dict[str, tuple[Callable[[Any], object], str]] = {
    "max_tokens": (_whole(1), "a whole number of at least 1"),
    "temperature": (_real(lambda value: value >= 0), "a number of at least 0"),
    "top_p": (_real(lambda value: 0 < value <= 1), "a number above 0 and at most 1"),
    "top_k": (_top_k, "a whole number, with 0 for no limit"),
    "repetition_penalty": (_real(lambda value: value > 0), "a number above 0"),
    "seed": (_whole(-(2**63)), "a whole number that fits 64 bits"),
    "stop": (_stop, "a string or a list of strings, none of them empty"),
    "ignore_eos": (lambda value: value if isinstance(value, bool) else _BAD, "True or False"),
    "adapter": (_adapter, "a LoRA folder or hub name"),
    "schema": (json_schema, "a JSON Schema, a dataclass or a pydantic model"),
}
