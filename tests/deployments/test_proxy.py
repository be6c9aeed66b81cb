"""The proxy's parts alone. The tests in serving/ have them in Ray's proxy."""

import asyncio
from types import SimpleNamespace

import pytest

from deployments import admission_control, backpressure


@pytest.mark.parametrize(("pause", "num_written"), [(0, 50), (1, 1)])
def test_a_reader_is_given_up_only_when_it_stays_behind(monkeypatch, pause, num_written):
    monkeypatch.setattr(backpressure, "_MAX_UNREAD_BYTES", 10)
    monkeypatch.setattr(backpressure, "_MAX_LAG_SECONDS", 0.05)
    produced, written = [], []

    async def produce(write):
        for _ in range(50):
            produced.append(await write(b"one large chunk"))
            await asyncio.sleep(0.01)

    async def write(message):
        written.append(message)
        await asyncio.sleep(pause)

    assert asyncio.run(backpressure.with_backpressure(produce, write, len)) == (not pause)
    assert (len(written), len(produced) < 50) == (num_written, bool(pause))


@pytest.mark.parametrize(("max_bytes", "keeps_up"), [(1000, True), (20, False)])
def test_a_reader_that_keeps_reading_may_fall_further_behind(monkeypatch, max_bytes, keeps_up):
    monkeypatch.setattr(backpressure, "_MAX_UNREAD_BYTES", 10)
    monkeypatch.setattr(backpressure, "_MAX_UNREAD_BYTES_WHILE_READING", max_bytes)
    monkeypatch.setattr(backpressure, "_MAX_LAG_SECONDS", 5)
    now = [0]
    monkeypatch.setattr(backpressure, "time", SimpleNamespace(monotonic=lambda: now[0]))

    async def produce(write):
        for now[0] in range(50):
            await write(b"one large chunk")
            await asyncio.sleep(0)

    async def write(_):
        for _ in range(3):
            await asyncio.sleep(0)

    assert asyncio.run(backpressure.with_backpressure(produce, write, len)) == keeps_up


def test_a_burst_passes_in_order_and_its_excess_is_shed_at_once(monkeypatch):
    monkeypatch.setattr(admission_control, "_MAX_WAITING", 5)
    events = []

    async def visit(gate, number):
        events.append((number, await gate.enter()))

    async def run():
        gate = admission_control.AdmissionControl()
        await asyncio.gather(*(visit(gate, number) for number in range(9)))
        await visit(gate, "later")

    asyncio.run(run())
    assert events == [(n, False) for n in range(5, 9)] + [(n, True) for n in [*range(5), "later"]]


@pytest.mark.parametrize(("hold_seconds", "entered"), [(60, range(1, 4)), (0, range(10, 2000))])
def test_calls_that_come_one_by_one_from_a_backlog_are_held_for_a_time(monkeypatch, hold_seconds, entered):
    monkeypatch.setattr(admission_control, "_MAX_HOLD_SECONDS", hold_seconds)
    monkeypatch.setattr(admission_control, "time", SimpleNamespace(monotonic=lambda: 1000, thread_time=lambda: 0))

    async def run():
        gate, visits = admission_control.AdmissionControl(), []
        for _ in range(2000):
            visits.append(asyncio.create_task(gate.enter()))
            for _ in range(4):
                await asyncio.sleep(0)
        return sum(visit.done() and visit.result() for visit in visits)

    assert asyncio.run(run()) in entered
