"""Runs in Ray's proxy, and lets a burst of requests through one by one.

Passing a request on costs the proxy and ingress milliseconds each. Two thousand at once would hold up every stream
and health check for as long as they all take, and Serve would restart both.
"""

import asyncio
import time

BUSY = "the server is busy: too many requests have arrived at once"

_MAX_WAITING = 1024
_MIN_PAUSE_SECONDS = 0.002
_MAX_PAUSE_SECONDS = 0.05
_MIN_PAUSE_TURNS = 16  # of the event loop, which are long when it is busy. gRPC takes a few to hand over one call.
_MAX_HOLD_SECONDS = 5  # at a stretch. Beyond that, half of the time.


class AdmissionControl:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._num_waiting = 0
        self._num_arrivals = 0
        self._last_arrival = 0.0
        self._cpu_at_last_entry = 0.0
        self._hold_earned_since = 0.0

    async def enter(self) -> bool:
        """False, at once, if too many wait already."""
        self._num_arrivals += 1
        if self._num_waiting >= _MAX_WAITING:
            return False
        is_in_a_burst = self._num_waiting > 0
        may_begin_a_burst = time.monotonic() - self._last_arrival < _MAX_PAUSE_SECONDS
        self._last_arrival = time.monotonic()
        self._num_waiting += 1
        try:
            async with self._turn:
                # As long as the proxy has worked since the last one, which leaves that time to everything else.
                worked_seconds = time.thread_time() - self._cpu_at_last_entry
                self._cpu_at_last_entry = time.thread_time()
                if is_in_a_burst or may_begin_a_burst:
                    await self._hold(min(worked_seconds, _MAX_PAUSE_SECONDS) if is_in_a_burst else _MIN_PAUSE_SECONDS)
                else:
                    await asyncio.sleep(0)
        finally:
            self._num_waiting -= 1
        return True

    async def _hold(self, pause_seconds: float) -> None:
        """One pause, and more while calls pour in.

        gRPC hands calls over one at a time, and no faster than a busy proxy passes them on. A burst would queue inside
        it, unseen, and none of that be shed.
        """
        is_pouring = await self._pause(pause_seconds)
        began = time.monotonic()
        earned_seconds = min(began - self._hold_earned_since, _MAX_HOLD_SECONDS)
        while is_pouring and time.monotonic() - began < earned_seconds:
            is_pouring = await self._pause(pause_seconds)
        self._hold_earned_since = began - earned_seconds + 2 * (time.monotonic() - began)

    async def _pause(self, seconds: float) -> bool:
        """Whether several have arrived meanwhile."""
        num_arrivals = self._num_arrivals
        await asyncio.sleep(seconds)
        for _ in range(_MIN_PAUSE_TURNS):
            await asyncio.sleep(0)
        return self._num_arrivals - num_arrivals > 1
