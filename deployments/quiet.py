"""Hides all that Ray and the libraries print, and lets our own progress lines through."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_COLOR = re.compile(rb"\x1b\[[0-9;]*m")
# Ray puts a process's name before each line that it forwards.
_OURS = re.compile(rb"(?:\([^)]*\) )?(specdec: (?!request id=).*)", re.DOTALL)
_END = b"\0end\n"


@contextmanager
def only_our_lines() -> Iterator[None]:
    """By descriptor, since Ray's native code and child processes write too."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    source, sink = os.pipe()
    thread = threading.Thread(target=_forward, args=(source, originals[2]), daemon=True)
    thread.start()
    for descriptor in originals:
        os.dup2(sink, descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
        os.write(sink, _END)  # a child may still hold the pipe open
        thread.join()


def _forward(source: int, target: int) -> None:
    with open(source, "rb", closefd=False) as lines:
        for line in lines:
            if line.endswith(_END):
                return
            if ours := _OURS.match(_COLOR.sub(b"", line)):
                with suppress(OSError):  # with no reader left, the server must not block on its log
                    os.write(target, ours[1])
