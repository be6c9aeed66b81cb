"""Draws a clip's frames with the tokens that pruning kept."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from specdec.protocol.media import Media, Piece
from specdec.router.token_selection import Kept

SCORE_COLOUR, SPREAD_COLOUR = (255, 150, 0), (0, 190, 255)
_FRAME_SIDE = 320
_MARGIN = 8
_LINE = 24
_DROPPED_BRIGHTNESS = 0.3


def draw_kept(media: Media, kept: Kept, path: str | Path) -> None:
    """One frame for each piece, dimmed where its tokens were dropped. The path's suffix picks the format."""
    stages = [
        (kept.by_score, SCORE_COLOUR, "stage I, by attention"),
        (kept.by_spread, SPREAD_COLOUR, "stage II, evenly spread"),
    ]
    colours = {int(index): colour for indices, colour, _ in stages for index in indices}
    scale = _FRAME_SIDE / max(media.width, media.height)
    size = max(1, round(media.width * scale)), max(1, round(media.height * scale))
    cell_width, cell_height = max(size[0], 3 * _LINE) + _MARGIN, size[1] + _LINE + _MARGIN
    columns = math.ceil(math.sqrt(len(media.pieces)))
    rows, legend_height = math.ceil(len(media.pieces) / columns), len(stages) * _LINE + 2 * _MARGIN
    sheet = Image.new("RGB", (max(columns * cell_width, _FRAME_SIDE) + _MARGIN, legend_height + rows * cell_height))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)

    total = sum(piece.num_tokens for piece in media.pieces)
    for line, (indices, colour, name) in enumerate(stages):
        top = _MARGIN + line * _LINE
        pen.rectangle((_MARGIN, top, _MARGIN + 16, top + 16), outline=colour, width=2)
        pen.text((_MARGIN + _LINE, top), f"{name}: {len(indices):,} of {total:,}", font=font)

    first_token = 0
    for index, piece in enumerate(media.pieces):
        left, top = _MARGIN + index % columns * cell_width, legend_height + index // columns * cell_height
        token_colours = [colours.get(first_token + token) for token in range(math.prod(piece.grid))]
        sheet.paste(_draw_frame(piece, size, token_colours), (left, top))
        pen.text((left, top + size[1] + 2), f"{media.timestamps[index * len(piece.pixels)]:.2f} s", font=font)
        first_token += piece.num_tokens
    sheet.save(path)


def _draw_frame(piece: Piece, size: tuple[int, int], colours: list[tuple[int, int, int] | None]) -> Image.Image:
    bright = Image.fromarray(piece.pixels[0].transpose(1, 2, 0)).resize(size)
    frame = bright.point(lambda level: round(level * _DROPPED_BRIGHTNESS))
    pen, (rows, columns) = ImageDraw.Draw(frame), piece.grid
    xs, ys = np.linspace(0, size[0], columns + 1, dtype=int), np.linspace(0, size[1], rows + 1, dtype=int)
    for token, colour in enumerate(colours):
        if colour:
            row, column = divmod(token, columns)
            box = xs[column], ys[row], xs[column + 1], ys[row + 1]
            frame.paste(bright.crop(box), box)
            pen.rectangle(box, outline=colour, width=2)
    return frame
