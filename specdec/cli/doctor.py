"""`specdec doctor`."""

import logging
from typing import Annotated

from typer import Exit, Option

from specdec.progress import logger


def doctor(
    timings: Annotated[bool, Option("--timings", help="Also time the first GPU's kernels and steps.")] = False,
) -> None:
    """Check this machine and its GPUs, and print a report to paste into a bug report. Exits with 1 if a check fails."""
    from specdec.doctor.report import examine

    level = logger.level
    logger.setLevel(logging.WARNING)  # its models' loading is of no interest
    try:
        raise Exit(examine(with_timings=timings))
    finally:
        logger.setLevel(level)
