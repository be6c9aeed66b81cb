"""What one caller's requests may learn of another's."""

import asyncio

import pytest

from specdec.api.caller import SOLE_USER, Caller
from tests.router.cluster import request

ALICE, BOB = Caller(b"alice"), Caller(b"bob")
ANYONE = Caller()  # of a server that is open to other machines without a key
FIELDS = {"speculation": "auto", "draft_tokens": None, "token_origins": True, "temperature": 2}


def shared(cluster, first, second, first_key="", second_key="", **fields):
    """Whether the second of two equal requests finds the first one's prefix, and its reply."""
    cluster.add(verifiers=1, drafters=1)

    async def run():
        async with cluster.serving():
            await cluster.generate(request(0, 40, prompt_cache_key=first_key, **FIELDS | fields), caller=first)
            return await cluster.generate(request(0, 40, prompt_cache_key=second_key, **FIELDS | fields), caller=second)

    reply = asyncio.run(run())
    return reply.specdec.cached_tokens > 0, any(origin.source == "history" for origin in reply.token_origins)


@pytest.mark.parametrize(
    ("first", "second", "first_key", "second_key", "expected"),
    [
        (SOLE_USER, SOLE_USER, "", "", (True, True)),
        (ALICE, BOB, "", "", (False, False)),
        (ALICE, BOB, "chat", "chat", (False, False)),
        (Caller(b"a"), Caller(b"ab"), "bc", "c", (False, False)),
        (ALICE, ALICE, "", "", (True, False)),
        (ALICE, ALICE, "chat", "chat", (True, True)),
        (ALICE, ALICE, "chat", "other", (False, False)),
        (ANYONE, ANYONE, "", "", (True, False)),
    ],
)
def test_who_shares_prefixes_and_replies(cluster, free_drafts, first, second, first_key, second_key, expected):
    assert shared(cluster, first, second, first_key, second_key, draft_from_history=True) == expected


def test_a_request_cannot_turn_on_the_history_that_the_operator_turned_off(cluster, free_drafts):
    cluster.model["draft_from_history"] = False
    assert shared(cluster, SOLE_USER, SOLE_USER, draft_from_history=True) == (True, False)
