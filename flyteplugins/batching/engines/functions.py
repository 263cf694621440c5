"""Telling users' functions apart: within a process by object, and between processes by source."""

import ast
import contextlib
import functools
import hashlib
import inspect
import textwrap
import uuid
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

_tokens: dict[int, str] = {}
_kept_alive: list[object] = []


class UserFunction:
    """A function whose pickled copies keep its `identity`, even a lambda or a closure."""

    def __init__(self, fn: Callable[..., Any], role: str) -> None:
        if not callable(fn):
            raise TypeError(f"{role} must be a function, not {fn!r}")
        self.fn = fn
        self.source = _describe(fn)
        self.identity = tuple(_token(part, uuid.uuid4().hex) for part in _parts(fn))

    def __getstate__(self) -> tuple[bytes, str, tuple[str, ...]]:
        import cloudpickle

        return cloudpickle.dumps(self.fn), self.source, self.identity

    def __setstate__(self, state: tuple[bytes, str, tuple[str, ...]]) -> None:
        import cloudpickle

        pickled, self.source, identity = state
        self.fn = cloudpickle.loads(pickled)
        self.identity = tuple(map(_token, _parts(self.fn), identity))


def digest(*parts: object) -> str:
    """A fingerprint of values whose `repr` is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _parts(fn: Callable[..., Any]) -> tuple[object, ...]:
    # Each look-up of a method makes a new object.
    return (fn.__self__, fn.__func__) if inspect.ismethod(fn) else (fn,)


def _token(part: object, offered: str) -> str:
    if id(part) not in _tokens:
        try:
            weakref.finalize(part, _tokens.pop, id(part), None)
        except TypeError:
            _kept_alive.append(part)
    return _tokens.setdefault(id(part), offered)


def _describe(fn: Any) -> str:
    """Its source, and the plain values bound to it: `partial(load, "a")` and `partial(load, "b")` differ."""
    if isinstance(fn, functools.partial):
        return _describe(fn.func) + _plain([*fn.args, *sorted(fn.keywords.items())])
    fn = inspect.unwrap(fn)
    if inspect.ismethod(fn):
        return _describe(fn.__func__)
    if not inspect.isfunction(fn):
        named = fn if hasattr(fn, "__qualname__") else type(fn)
        with contextlib.suppress(OSError, TypeError):
            return inspect.getsource(named)
        return str(named.__qualname__)
    bound = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            bound.append(cell.cell_contents)
    try:
        return _source(fn.__code__) + _plain(bound)
    except (OSError, SyntaxError, ValueError):
        return _bytecode(fn.__code__) + _plain(bound)


def _plain(values: list[Any]) -> str:
    def is_plain(value: object) -> bool:
        if isinstance(value, tuple):
            return all(map(is_plain, value))
        return isinstance(value, str | bytes | int | float | None)

    return repr([value for value in values if is_plain(value)])


def _source(code: CodeType) -> str:
    """The definition alone: decorators, and the line around a lambda, hold tuning settings."""
    if code.co_name != "<lambda>":
        text = textwrap.dedent(inspect.getsource(code))
        lines = text.splitlines()
        return "\n".join(lines[next(i for i, line in enumerate(lines) if line.lstrip().startswith(_DEFS)) :])
    text = "".join(inspect.findsource(code)[0])
    start = min((line, column) for line, _, column, end in code.co_positions() if line and end and column is not None)
    lambdas = [
        node
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
        if (node.lineno, node.col_offset) <= start < (node.end_lineno, node.end_col_offset)
    ]
    return ast.get_source_segment(text, min(lambdas, key=lambda node: node.col_offset)) or ""


_DEFS = ("def ", "async def ")


def _bytecode(code: CodeType) -> str:
    constants = [_bytecode(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return repr((code.co_code, code.co_names)) + _plain(constants)
