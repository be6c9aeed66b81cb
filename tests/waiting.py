"""Waiting for what another thread or process does."""

import time


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(min(seconds / 500, 0.2))
