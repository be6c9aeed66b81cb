"""Draws decode speeds as a bar chart in SVG."""

from collections.abc import Mapping
from xml.sax.saxutils import escape

from specdec.bench.compare import Summary

_WIDTH = 720
_BARS_LEFT = 210  # labels lie to the left of this
_LONGEST_BAR = 440
_LINE = 22
_STYLE = "text{font:13px sans-serif;fill:#1f2328}.title{font-weight:600}.side{text-anchor:end}"
_OUR_COLOR = "#0b6bcb"
_OTHERS_COLOR = "#a8b0b9"


def draw(runs: Mapping[str, list[Summary]]) -> str:
    """A group of bars for each run and concurrency, all on one scale. Only specdec reports its passes."""
    groups: dict[str, list[tuple[Summary, float]]] = {}
    for name, summaries in runs.items():
        for row in summaries:
            if row.category == "all" and row.decode_tokens_per_second:
                title = name if row.concurrency == 1 else f"{name}, {row.concurrency} at once"
                groups.setdefault(title, []).append((row, row.decode_tokens_per_second))
    fastest = max((speed for bars in groups.values() for _, speed in bars), default=1)

    y = _LINE
    shapes = [_text("title", 12, y, "Decoding, in tokens a second for each stream")]
    for title, bars in groups.items():
        y += _LINE + 10
        shapes.append(_text("title side", _BARS_LEFT - 8, y, title))
        for row, speed in bars:
            y += _LINE
            length = round(_LONGEST_BAR * speed / fastest)
            color = _OUR_COLOR if row.tokens_per_pass else _OTHERS_COLOR
            shapes.append(_text("side", _BARS_LEFT - 8, y, row.side))
            shapes.append(f'<rect x="{_BARS_LEFT}" y="{y - 13}" width="{length}" height="17" fill="{color}"/>')
            shapes.append(_text("speed", _BARS_LEFT + length + 6, y, f"{speed:.1f}"))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + _LINE}">'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, f"<style>{_STYLE}</style>", background, *shapes, "</svg>\n"])


def _text(classes: str, x: int, y: int, text: str) -> str:
    return f'<text class="{classes}" x="{x}" y="{y}">{escape(text)}</text>'
