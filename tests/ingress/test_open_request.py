"""A request's seed, the memory of its reply, and its line in the log."""

import asyncio
import logging
import tracemalloc

import pytest

from specdec import Engine
from specdec.api.caller import SOLE_USER
from specdec.api.openai import ChatExchange, TextExchange
from specdec.api.request import make_request
from specdec.errors import InvalidRequestError, QueueFullError, SpecdecError
from specdec.ingress.budget import ByteBudget
from specdec.ingress.open_request import OpenRequest
from specdec.ingress.reply_size import ReplySize
from tests.replies import content, join_by_choice, run_all
from tests.tiny_models import END_TOKEN_ID

MB = 1 << 20
DETAILED = {"prompt": "Once", "seed": 1, "logprobs": True, "top_logprobs": 20}
ENDLESS = {"logit_bias": {END_TOKEN_ID: -100}}


def post(engine, kind, body):
    """As HTTP does."""

    async def run():
        with OpenRequest(engine._service) as opened:
            opened.caller = SOLE_USER
            await opened.start(kind(body, 128).take_requests(), is_streamed=False)
            return await opened.whole()

    return engine._submit(run()).result()


def samples(reply):
    return [tuple(choice.token_ids) for choice in sorted(reply.choices, key=lambda choice: choice.index)]


def test_one_seed_replays_a_list_of_prompts_and_its_repeats_differ(engine):
    body = {"prompt": ["Once", "Twice", "Once"], "n": 2, "temperature": 3, "ignore_eos": True}
    reply = post(engine, TextExchange, body)
    seeded = body | {"seed": reply.specdec.seed}
    assert samples(post(engine, TextExchange, seeded)) == samples(reply)
    assert samples(post(engine, TextExchange, seeded | {"prompt": "Twice"})) == samples(reply)[2:4]
    assert len(set(samples(reply))) == 6


def test_each_of_many_replies_names_the_seed_that_replays_it(engine):
    requests = [{"prompt": prompt, "max_tokens": 16, "ignore_eos": True} for prompt in ("Once", "Once", "Twice")]
    replies = run_all(engine, requests, temperature=3)
    seeded = [request | {"seed": reply.specdec.seed} for request, reply in zip(requests, replies, strict=True)]
    assert list(map(content, run_all(engine, seeded, temperature=3))) == list(map(content, replies))
    assert replies[0].token_ids != replies[1].token_ids


def test_prompts_that_share_a_seed_get_samples_of_their_own(engine):
    replies = run_all(engine, [{"prompt": f"{number}"} for number in range(32)], seed=1, temperature=100, max_tokens=1)
    assert len({reply.token_ids[0] for reply in replies}) > 24  # of 258 that are about equally likely


@pytest.fixture(scope="module")
def tight(verifier):
    """One choice with all logprobs, to the end of the context, takes 1.3 MB."""
    with Engine(verifier, limits={"max_buffered_bytes": 3 * MB}) as engine:
        yield engine
        assert engine._service.budget.num_bytes == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 3, "max_tokens": 30_000},
        {"n": 3, "ignore_eos": True},
        {"n": 3, "min_tokens": 250},
        {"n": 3, "prompt": "a" * 250, "echo": True, "max_tokens": 0},
        {"n": 40, "logprobs": False, "top_logprobs": 0, "token_origins": True, "ignore_eos": True},
        {"n": 128, "logprobs": False, "top_logprobs": 0, "ignore_eos": True},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_a_reply_that_cannot_fit_is_refused_before_it_starts(tight, fields):
    before = tight.metrics()
    with pytest.raises(InvalidRequestError, match="past max_buffered_bytes"):
        tight.generate(**DETAILED | fields)
    assert [line for line in tight.metrics().splitlines() if "tokens_total" in line] == [
        line for line in before.splitlines() if "tokens_total" in line
    ]


def test_a_reply_of_unknown_length_is_counted_as_it_grows_and_a_stream_is_not(tight):
    with pytest.raises(InvalidRequestError, match="past max_buffered_bytes"):
        tight.generate(**DETAILED, **ENDLESS, n=3)
    assert tight.generate(**DETAILED, **ENDLESS, n=2).usage.completion_tokens == 2 * 252
    assert len(join_by_choice(tight.stream(**DETAILED, **ENDLESS, n=3))) == 3


def test_large_replies_take_turns(tight):
    replies = run_all(tight, [DETAILED] * 4, ignore_eos=True)
    assert [reply.usage.completion_tokens for reply in replies] == [252] * 4


def test_large_replies_keep_out_each_other_and_no_small_one():
    async def run():
        budget = ByteBudget(100 * MB)
        await budget.reserve_reply("first", 60 * MB)
        second = asyncio.create_task(budget.reserve_reply("second", 60 * MB))
        await budget.reserve_reply("third", 40 * MB)
        await budget.reserve_reply("small", MB)
        with pytest.raises(QueueFullError, match="max_buffered_bytes"):
            budget.hold_reply("growing", 2 * MB)
        await asyncio.sleep(0)
        assert not second.done()
        budget.release("first")
        await second
        assert budget.num_bytes == 100 * MB

    asyncio.run(asyncio.wait_for(run(), 10))


@pytest.mark.parametrize("fields", [{}, {"logprobs": True}, DETAILED, {"token_origins": True}], ids=str)
def test_a_reply_takes_no_more_than_is_counted(engine, fields):
    fields = {"prompt": "Once", "n": 8, "max_tokens": 40, "ignore_eos": True, "speculation": "off"} | fields
    engine.generate(**fields)  # which fills the cache of spellings
    tracemalloc.start()
    try:
        reply = engine.generate(**fields)
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/specdec/ingress/*")])
    finally:
        tracemalloc.stop()
    counted = ReplySize.of(make_request(None, fields), []).bytes_with(reply.usage.completion_tokens)
    assert sum(trace.size for trace in held.traces) < counted


SECRET = "zq7secret"
USER = {"role": "user", "content": "Hi"}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (with_schema({"properties": {SECRET: {"not": {"const": SECRET}}}}), "response_format: refused"),
        (with_schema({"$ref": f"#/{SECRET}"}), "response_format: refused"),
        ({"structured_outputs": {"regex": f"(?={SECRET}"}}, "structured_outputs: refused"),
        ({"messages": [{"role": "user", "content": [{"type": SECRET}]}]}, "messages: refused"),
        ({"messages": [{"role": SECRET}]}, "messages: refused"),
        ({"tools": [{"type": "function", "function": {"name": SECRET}}] * 2}, "tools: refused"),
        ({"model": SECRET}, "model: refused"),
        ({SECRET: 1}, "refused"),
        ({"messages": [{"role": "user", "content": SECRET * 40}]}, "context_length_exceeded"),
        ({"n": 128, "ignore_eos": True}, "past max_buffered_bytes"),
    ],
)
def test_the_log_gives_a_reason_and_nothing_that_the_client_sent(tight, caplog, fields, reason):
    with caplog.at_level(logging.INFO, "specdec.requests"), pytest.raises(SpecdecError):
        post(tight, ChatExchange, {"messages": [USER]} | fields)
    assert f"reason={reason!r}" in caplog.text
    assert SECRET not in caplog.text
