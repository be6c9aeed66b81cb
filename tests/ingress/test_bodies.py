"""The budget in bytes, and what is refused while a body arrives."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specdec.errors import InvalidRequestError, QueueFullError
from specdec.ingress.budget import ByteBudget
from specdec.ingress.json_scan import JsonScanner

MB = 10**6
TEXTS = st.text('"\\[]{}:,a😊', max_size=8)
VALUES = st.recursive(TEXTS | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=20)


def count(value):
    """Its containers, keys and commas."""
    if not isinstance(value, list | dict):
        return 0, 0, 0
    inner = map(count, value.values() if isinstance(value, dict) else value)
    own = 1, len(value) if isinstance(value, dict) else 0, max(0, len(value) - 1)
    return tuple(map(sum, zip(own, *inner, strict=True)))


def scan(body, block_size, max_text_bytes=10**9):
    scanner = JsonScanner(max_text_bytes)
    for start in range(0, len(body), block_size):
        scanner.add(body[start : start + block_size])
    return scanner


@settings(max_examples=300, derandomize=True, deadline=None)
@given(VALUES, st.integers(1, 9), st.booleans())
def test_only_structure_is_counted_wherever_the_blocks_end(value, block_size, escapes):
    scanner = scan(json.dumps(value, ensure_ascii=escapes).encode(), block_size)
    assert (scanner._num_containers, scanner._num_keys, scanner._num_values) == count(value)


@pytest.mark.parametrize("block_size", [1, 3, 64])
def test_a_long_text_is_refused_unless_it_is_a_data_url(block_size):
    scan(json.dumps(["x" * 150, "y" * 150, "data:" + "x" * 999]).encode(), block_size, max_text_bytes=200)
    with pytest.raises(InvalidRequestError, match="past the context"):
        scan(json.dumps(["data:", 'x"' * 500]).encode(), block_size, max_text_bytes=200)


def test_large_bodies_share_the_budget_and_never_shut_out_small_ones():
    budget = ByteBudget(1000 * MB)
    for owner in range(3):
        budget.hold_body(owner, 100 * MB)
    with pytest.raises(QueueFullError, match="max_buffered_bytes"):
        budget.hold_body("fourth", 100 * MB)
    budget.hold_pixels(0, 500 * MB)
    budget.hold_body("small", 2000)
    budget.release(0)
    budget.hold_body("fourth", 100 * MB)


def test_a_request_that_is_alone_may_exceed_the_budget():
    budget = ByteBudget(MB)
    budget.hold_body("alone", 100 * MB)
    asyncio.run(asyncio.wait_for(budget.wait_for_room(), 10))
    with pytest.raises(QueueFullError):
        budget.hold_body("another", MB)
