"""Draws a clip's frames with the tokens that pruning kept."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from specdec.protocol.media import EncoderInput, Media
from specdec.router.token_selection import Kept

SCORE_COLOUR = (255, 150, 0)
SPREAD_COLOUR = (0, 190, 255)
_FRAME_SIDE = 320
_MARGIN = 8
_LINE = 24
_DROPPED_BRIGHTNESS = 0.3


Colour = tuple[int, int, int]


def draw_kept(media: Media, kept: Kept, path: str | Path) -> None:
    """One frame for each encoder input, dimmed where its tokens were dropped. The path's suffix picks the format."""
    stages = [
        (kept.by_score, SCORE_COLOUR, "stage I, by attention"),
        (kept.by_spread, SPREAD_COLOUR, "stage II, evenly spread"),
    ]
    colours = {int(index): colour for indices, colour, _ in stages for index in indices}
    scale = _FRAME_SIDE / max(media.width, media.height)
    frame_width = max(1, round(media.width * scale))
    frame_height = max(1, round(media.height * scale))
    cell_width = max(frame_width, 3 * _LINE) + _MARGIN  # a narrow frame's caption still fits
    cell_height = frame_height + _LINE + _MARGIN
    columns = math.ceil(math.sqrt(len(media.encoder_inputs)))
    rows = math.ceil(len(media.encoder_inputs) / columns)
    legend_height = len(stages) * _LINE + 2 * _MARGIN
    sheet = Image.new("RGB", (max(columns * cell_width, _FRAME_SIDE) + _MARGIN, legend_height + rows * cell_height))
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(15)

    total = sum(encoder_input.num_tokens for encoder_input in media.encoder_inputs)
    for line, (indices, colour, name) in enumerate(stages):
        top = _MARGIN + line * _LINE
        pen.rectangle((_MARGIN, top, _MARGIN + 16, top + 16), outline=colour, width=2)
        pen.text((_MARGIN + _LINE, top), f"{name}: {len(indices):,} of {total:,}", font=font)

    first_token = 0
    for index, encoder_input in enumerate(media.encoder_inputs):
        row, column = divmod(index, columns)
        left = _MARGIN + column * cell_width
        top = legend_height + row * cell_height
        token_colours = [colours.get(first_token + token) for token in range(math.prod(encoder_input.grid))]
        sheet.paste(_draw_frame(encoder_input, frame_width, frame_height, token_colours), (left, top))
        timestamp = media.timestamps[index * len(encoder_input.pixels)]
        pen.text((left, top + frame_height + 2), f"{timestamp:.2f} s", font=font)
        first_token += encoder_input.num_tokens
    sheet.save(path)


def _draw_frame(encoder_input: EncoderInput, width: int, height: int, colours: list[Colour | None]) -> Image.Image:
    bright = Image.fromarray(encoder_input.pixels[0].transpose(1, 2, 0)).resize((width, height))
    frame = bright.point(lambda level: round(level * _DROPPED_BRIGHTNESS))
    pen = ImageDraw.Draw(frame)
    rows, columns = encoder_input.grid
    xs = np.linspace(0, width, columns + 1, dtype=int)
    ys = np.linspace(0, height, rows + 1, dtype=int)
    for token, colour in enumerate(colours):
        if colour:
            row, column = divmod(token, columns)
            box = xs[column], ys[row], xs[column + 1], ys[row + 1]
            frame.paste(bright.crop(box), box)
            pen.rectangle(box, outline=colour, width=2)
    return frame
