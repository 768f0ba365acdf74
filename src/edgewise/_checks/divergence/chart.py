"""Draws the error of each module as a bar chart, in SVG, so that it needs no plotting library."""

import html
import math
from collections.abc import Sequence

from edgewise._core.report import percent

_WIDTH, _HEIGHT = 640, 190
_LEFT, _TOP, _BOTTOM = 56, 44, 24
_ORDINARY, _LARGEST = "#4c78a8", "#e45756"


def bar_chart(title: str, bars: Sequence[tuple[str, float]]) -> str:
    """The bars stand in the order of the run. The largest is named, and the others on hovering."""
    top = max((size for _, size in bars if math.isfinite(size)), default=0) or 1
    slot, floor = (_WIDTH - _LEFT) / len(bars), _HEIGHT - _BOTTOM
    largest = max(range(len(bars)), key=lambda position: bars[position][1])
    parts = [
        _text(0, 14, title),
        _text(_LEFT - 6, _TOP + 4, percent(top), "end"),
        _text(_LEFT - 6, floor, "0", "end"),
        _text(_LEFT, _HEIGHT - 6, "first module"),
        _text(_WIDTH, _HEIGHT - 6, "last module", "end"),
    ]
    for position, (name, size) in enumerate(bars):
        height, left = max((floor - _TOP) * min(size / top, 1), 1), _LEFT + slot * position
        parts.append(
            f'<rect x="{left:.1f}" y="{floor - height:.1f}" width="{0.8 * slot:.1f}" '
            f'height="{height:.1f}" fill="{_LARGEST if position == largest else _ORDINARY}">'
            f"<title>{html.escape(name)}: {percent(size)}</title></rect>"
        )
        if position == largest:
            edge = (left + 0.8 * slot, "end") if left > _WIDTH / 2 else (left, "start")
            parts.append(_text(edge[0], _TOP - 6, name, edge[1]))
    label = html.escape(f"{title}. The largest is {bars[largest][0]}.")
    return (
        f'<svg role="img" aria-label="{label}" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-size="13" '
        f'style="width: 100%; max-width: {_WIDTH}px">{"".join(parts)}</svg>'
    )


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="currentColor">{html.escape(text)}</text>'
