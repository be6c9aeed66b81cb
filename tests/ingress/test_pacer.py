import asyncio

import pytest

from specdec.ingress.pacer import Pacer


class Stream(asyncio.Event):
    pause, resume = asyncio.Event.wait, asyncio.Event.set


@pytest.mark.parametrize(("num_streams", "beats"), [(4, []), (20, [0.01]), (256, [0.06]), (5000, [0.06])])
def test_streams_share_one_beat_that_is_never_slow(num_streams, beats):
    planned = []

    async def run():
        loop, pacer = asyncio.get_running_loop(), Pacer()
        loop.call_later = lambda seconds, beat: planned.append(seconds) or loop.call_soon(beat)
        pacer.streams = {Stream(): None for _ in range(num_streams)}
        await asyncio.gather(*map(pacer.wait, pacer.streams))

    asyncio.run(run())
    assert planned == beats
