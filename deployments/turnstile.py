"""Runs in Ray's proxy, and lets a burst of requests through one by one.

Passing a request on costs the proxy and ingress milliseconds each. Two thousand at once would hold up every stream
and health check for as long as they all take, and Serve would restart both.
"""

import asyncio
import time

BUSY = "the server is busy: too many requests have arrived at once"

_MAX_WAITING = 1024
_MAX_PAUSE_SECONDS = 0.05


class Turnstile:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._num_waiting = 0
        self._cpu_at_last_entry = 0.0

    async def enter(self) -> bool:
        """False, at once, if too many wait already."""
        if self._num_waiting >= _MAX_WAITING:
            return False
        is_in_a_burst = self._num_waiting > 0
        self._num_waiting += 1
        try:
            async with self._turn:
                # As long as the proxy has worked since the last one, which leaves that time to everything else.
                worked_seconds = time.thread_time() - self._cpu_at_last_entry
                self._cpu_at_last_entry = time.thread_time()
                await asyncio.sleep(min(worked_seconds, _MAX_PAUSE_SECONDS) if is_in_a_burst else 0)
        finally:
            self._num_waiting -= 1
        return True
