"""MLWQ's steps, by name. The command's options need them without torch."""

from enum import StrEnum


class Step(StrEnum):
    WIDTHS = "widths"
    SALIENCE = "salience"
    CLIPPING = "clipping"
