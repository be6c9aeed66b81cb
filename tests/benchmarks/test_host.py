import asyncio

import pytest

from benchmarks.host import SIDES, Simulation, main


def test_rounds_are_timed_with_drafts_that_are_mostly_right(capsys):
    main([2], context=50, rounds=20)
    rows = [line.rsplit(maxsplit=6) for line in capsys.readouterr().out.splitlines()[1:]]
    assert [name for name, *_ in rows] == list(SIDES)
    plain, chain, tree, auto = (float(row[4]) for row in rows)
    assert (plain, 2 < chain < 4, 2 < tree < 9, auto > 2) == (1, True, True, True)


@pytest.mark.parametrize("side", SIDES)
def test_one_more_sequence_adds_at_most_10_calls_to_a_round(side):
    async def calls(streams, context):
        async with simulation.streaming(SIDES[side], streams, context):
            return await simulation.calls(32)

    simulation = Simulation.load(64, 4000)
    alone, among_many, with_long_context = (asyncio.run(calls(*each)) for each in [(1, 40), (64, 40), (1, 4000)])
    assert 0 < (among_many - alone) / 63 <= 10
    assert with_long_context < 1.1 * alone
