"""A plot over time as inline SVG, which needs no script and no network."""

import math
from collections.abc import Callable, Sequence

_WIDTH, _HEIGHT = 360, 160
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 352, 10, 138
_MOST_DOTS = 60


def plot(
    points: Sequence[tuple[float, float]],
    span_s: float,
    shaded_from_s: float,
    label: Callable[[float], str],
    least_top: float,
) -> str:
    """`points` are `(seconds, value)`, from 0 to `span_s`. The axis reaches `least_top` at least."""
    top = _round_up(max(least_top, *(value for _, value in points)))

    def x(seconds: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * max(seconds, 0) / span_s, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / top, 1)

    shade = x(shaded_from_s)
    parts = [f'<rect x="{shade}" y="{_TOP}" width="{_RIGHT - shade:.1f}" height="{_BOTTOM - _TOP}"/>']
    for value in 0, top / 2, top:
        parts.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(value)}" y2="{y(value)}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{label(value)}</text>')
    for seconds, anchor in (0, "start"), (span_s / 2, "middle"), (span_s, "end"):
        parts.append(f'<text x="{x(seconds)}" y="{_HEIGHT - 5}" text-anchor="{anchor}">{duration(seconds)}</text>')
    parts.append('<polyline points="' + " ".join(f"{x(at)},{y(value)}" for at, value in points) + '"/>')
    if len(points) <= _MOST_DOTS:
        parts += [f'<circle cx="{x(at)}" cy="{y(value)}" r="2.5"/>' for at, value in points]
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}</svg>'


def duration(seconds: float) -> str:
    for unit, size, below in ("ms", 0.001, 0.9995), ("s", 1, 120), ("min", 60, 7200):
        if seconds < below:
            return f"{seconds / size:.3g} {unit}" if seconds else "0"
    return f"{seconds / 3600:,.1f} h"


def _round_up(value: float) -> float:
    """To a number whose half is round too."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 4, 6, 8, 10) if step * power >= value)
