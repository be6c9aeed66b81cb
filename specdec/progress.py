"""Progress as whole log lines, since Ray forwards a worker's output line by line."""

import logging
from typing import Any

from tqdm import tqdm

logger = logging.getLogger("specdec")


def show_log(*, requests: bool = False) -> None:
    """Sends this package's log to standard error. For programs; a library leaves that to its caller."""
    logger.getChild("requests").setLevel(logging.INFO if requests else logging.WARNING)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("specdec: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False


class LoggedProgress(tqdm):
    """A progress bar that logs a line every few seconds."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        line = "{desc}: {percentage:.0f}% ({n_fmt} of {total_fmt} {unit})"
        super().__init__(*args, **kwargs | {"bar_format": line, "mininterval": 3, "delay": 3, "disable": False})
        self._last_line = ""

    def refresh(self, *args: Any, **kwargs: Any) -> None:
        if self.n and (line := str(self)) != self._last_line:
            self._last_line = line
            logger.info(line)

    def close(self) -> None:
        self.disable = True
