"""Draws decode speeds as a bar chart in SVG."""

from collections.abc import Mapping
from xml.sax.saxutils import escape

from specdec.bench.compare import Summary

_WIDTH, _LABELS, _BARS, _LINE = 720, 210, 440, 22
_STYLE = "text{font:13px sans-serif;fill:#1f2328}.title{font-weight:600}.side{text-anchor:end}"
_OURS, _OTHERS = "#0b6bcb", "#a8b0b9"


def draw(runs: Mapping[str, list[Summary]]) -> str:
    """A group of bars for each run and concurrency, all on one scale. Only specdec reports its passes."""
    groups: dict[str, list[tuple[Summary, float]]] = {}
    for name, summaries in runs.items():
        for row in summaries:
            if row.category == "all" and row.decode_tokens_per_second:
                title = name if row.concurrency == 1 else f"{name}, {row.concurrency} at once"
                groups.setdefault(title, []).append((row, row.decode_tokens_per_second))
    fastest = max((speed for bars in groups.values() for _, speed in bars), default=1)

    shapes, y = [_text("title", 12, _LINE, "Decoding, in tokens a second for each stream")], _LINE
    for title, bars in groups.items():
        y += _LINE + 10
        shapes.append(_text("title side", _LABELS - 8, y, title))
        for row, speed in bars:
            y, length, color = y + _LINE, round(_BARS * speed / fastest), _OURS if row.tokens_per_pass else _OTHERS
            shapes.append(_text("side", _LABELS - 8, y, row.side))
            shapes.append(f'<rect x="{_LABELS}" y="{y - 13}" width="{length}" height="17" fill="{color}"/>')
            shapes.append(_text("speed", _LABELS + length + 6, y, f"{speed:.1f}"))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + _LINE}">'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, f"<style>{_STYLE}</style>", background, *shapes, "</svg>\n"])


def _text(classes: str, x: int, y: int, text: str) -> str:
    return f'<text class="{classes}" x="{x}" y="{y}">{escape(text)}</text>'
