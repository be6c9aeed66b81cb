"""Token ids and prompt logprobs, in each protocol's own form. Scoring a reply gives back its logprobs, bit for bit."""

import json
import uuid

import pytest
import torch
from transformers import AutoModelForCausalLM

from specdec import Engine
from specdec.api.anthropic import MessagesExchange
from specdec.api.openai import ChatExchange, TextExchange
from specdec.api.protobuf import decode_reply, decode_request, encode_reply, encode_request
from specdec.api.reply import Usage
from specdec.api.request import make_request
from specdec.api.responses import ResponsesExchange
from specdec.errors import InvalidRequestError
from tests.engine.test_agents import agent, bias, folder, thoughtful  # noqa: F401
from tests.replies import accepted, content, join_by_choice

HI = [{"role": "user", "content": "Tell me of foxes, and of lazy dogs."}]
ROUTES = {
    "chat": (ChatExchange, "messages"),
    "responses": (ResponsesExchange, "input"),
    "messages": (MessagesExchange, "messages"),
}
BENT = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.2, "presence_penalty": 0.5, "logit_bias": {70: 2}}
WANTED = {"return_token_ids": True, "logprobs": True, "seed": 3, "speculation": "drafter", "draft_tokens": 3}


def post(engine, kind, body):
    """The reply's JSON, or that of each event."""
    exchange = kind(body, 8)
    [request] = exchange.take_requests()
    fields = {name: getattr(request, name) for name in request.model_fields_set}
    if not exchange.is_streamed:
        return [json.loads("".join(exchange.whole(engine.generate(**fields))))]
    text = "".join(exchange.events(chunk, Usage(0, 0, 0)) for chunk in engine.stream(**fields))
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def gathered(bodies, key):
    holders = [holder for body in bodies for holder in (body, *body.get("choices", ()))]
    values = [holder[key] for holder in holders if holder.get(key)]
    return [item for value in values for item in (value["content"] if isinstance(value, dict) else value)]


def score(engine, token_ids, **fields):
    """From vLLM's form, the logprob of each token but the first."""
    body = {"prompt": token_ids, "prompt_logprobs": 0, "max_tokens": 0} | fields
    first, *places = gathered(post(engine, TextExchange, body), "prompt_logprobs")
    assert first is None
    return [place[str(token_id)]["logprob"] for place, token_id in zip(places, token_ids[1:], strict=True)]


def values(entries):
    return [(each.token_id, each.logprob, each.rank, values(each.top_logprobs)) for each in entries]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_every_protocol_gives_all_tokens_and_scores_them_alike(agent, thoughtful, route, stream, one_round_a_step):  # noqa: F811
    kind, key = ROUTES[route]
    fields = thoughtful | WANTED | {"reasoning_effort": "low", "prompt_logprobs": 1, "temperature": 0.9}
    expected = agent.generate(HI, **fields | {"speculation": "off"})
    assert expected.reasoning_content
    assert expected.tool_calls

    functions = [tool["function"] for tool in fields["tools"]]
    if route == "responses":
        fields["tools"] = [{"type": "function", **function} for function in functions]
    if route == "messages":
        fields["tools"] = [function | {"input_schema": function["parameters"]} for function in functions]
        fields["tool_choice"] = {"type": "any"}
    bodies = post(agent, kind, fields | {key: HI, "stream": stream})
    prompt, reply = gathered(bodies, "prompt_token_ids"), gathered(bodies, "token_ids")
    assert (len(prompt), reply) == (expected.usage.prompt_tokens, expected.token_ids)

    places = zip(gathered(bodies, "prompt_logprobs")[1:], prompt[1:], strict=True)
    logprobs = [place[str(token_id)]["logprob"] for place, token_id in places]
    logprobs += [entry["logprob"] for entry in gathered(bodies, "logprobs")]
    assert score(agent, prompt + reply) == logprobs
    scoring = {key: HI, "stream": stream, "prompt_token_ids": prompt + reply, "prompt_logprobs": 0, "max_tokens": 0}
    places = gathered(post(agent, kind, fields | scoring), "prompt_logprobs")[1:]
    assert [entry["logprob"] for place in places for entry in place.values()] == logprobs


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_tokens_without_text_are_told_and_nothing_is_told_unasked(engine, route, stream, one_round_a_step):
    kind, key = ROUTES[route]
    body = {key: HI, "stream": stream, "max_tokens": 4, "logit_bias": {0: 100}}
    assert gathered(post(engine, kind, body | WANTED), "token_ids") == [0] * 4
    assert not any(word in str(post(engine, kind, body)) for word in ("token_ids", "prompt_logprobs"))
    only_scored = post(engine, kind, body | {"max_tokens": 0, "prompt_logprobs": 0, "return_token_ids": True})
    assert len(gathered(only_scored, "prompt_logprobs")) == len(gathered(only_scored, "prompt_token_ids")) > 0


@pytest.mark.parametrize("stream", [False, True])
def test_completions_tell_each_choice_its_prompt(engine, stream, one_round_a_step):
    body = WANTED | BENT | {"prompt": "Once", "n": 3, "logprobs": 0, "prompt_logprobs": 2, "stream": stream}
    bodies = post(engine, TextExchange, body | {"stream_options": {"include_usage": True}})
    for index in range(3):
        own = [choice for body in bodies for choice in body["choices"] if choice["index"] == index]
        assert len(gathered(own, "prompt_logprobs")) == 4
        logprobs = [logprob for choice in own for logprob in choice["logprobs"]["token_logprobs"]]
        assert score(engine, gathered(own, "prompt_token_ids") + gathered(own, "token_ids"))[3:] == logprobs


def test_a_chat_tells_its_prompt_beside_the_choices(engine):
    body = {"messages": HI, "max_tokens": 1, "return_token_ids": True, "prompt_logprobs": 0}
    [whole] = post(engine, ChatExchange, body | {"n": 2})
    assert len(whole["prompt_token_ids"]) == len(whole["prompt_logprobs"]) == whole["usage"]["prompt_tokens"]
    assert [(len(each["token_ids"]), each["logprobs"]) for each in whole["choices"]] == [(1, None)] * 2
    first, usage = post(engine, ChatExchange, body | {"stream": True, "stream_options": {"include_usage": True}})
    assert (first["prompt_token_ids"], "prompt_token_ids" in usage) == (whole["prompt_token_ids"], False)


def test_prompt_logprobs_and_ranks_match_transformers(verifier):
    with Engine(verifier, precision="fp32", device="cpu") as engine:
        body = {"messages": HI, "max_tokens": 0, "prompt_logprobs": 3, "return_token_ids": True}
        [reply] = post(engine, ChatExchange, body)
    token_ids = reply["prompt_token_ids"]
    rows = AutoModelForCausalLM.from_pretrained(verifier)(torch.tensor([token_ids])).logits[0].log_softmax(1)
    for place, token_id, row in zip(reply["prompt_logprobs"][1:], token_ids[1:], rows.detach(), strict=False):
        order = row.argsort(descending=True).tolist()
        assert list(map(int, place)) == list(dict.fromkeys([token_id, *order[:3]]))
        for key, entry in place.items():
            assert entry["rank"] == order.index(int(key)) + 1
            assert entry["logprob"] == pytest.approx(row[int(key)].item(), abs=2e-4)
    places = zip(reply["prompt_logprobs"][1:], token_ids[1:], strict=True)
    assert HI[0]["content"] in "".join(place[str(token_id)]["decoded_token"] for place, token_id in places)


@pytest.mark.parametrize(
    ("ending", "reason"),
    [({"stop": list("aeiou")}, "stop"), ({"logit_bias": {1: 3}}, "stop"), ({"ignore_eos": True}, "length")],
    ids=["stop string", "end token", "full context"],
)
def test_scoring_gives_a_groups_logprobs_however_it_was_sampled(either_device, verifier, drafter, ending, reason):
    fields = WANTED | BENT | ending | {"n": 3, "top_logprobs": 2, "prompt_logprobs": 1, "min_tokens": 6}
    with Engine({"model": verifier, "device": "cpu"}, {"model": drafter, "device": "cpu"}, max_rows=40) as engine:
        choices = engine.generate(HI, **fields).choices
        assert list(map(content, join_by_choice(engine.stream(HI, **fields)))) == list(map(content, choices))
        assert accepted(choices) > 0
        assert reason in [choice.finish_reason for choice in choices]
        for choice in choices:
            token_ids = choice.prompt_token_ids + choice.token_ids
            key = uuid.uuid4().hex
            for is_cached in False, True:
                scored = engine.generate(
                    prompt_token_ids=token_ids, prompt_logprobs=2, max_tokens=0, prompt_cache_key=key
                )
                assert values(scored.prompt_logprobs[len(choice.prompt_token_ids) :]) == values(choice.logprobs)
                assert (scored.specdec.cached_tokens > 0, scored.usage.total_tokens) == (is_cached, len(token_ids))


def test_grpc_carries_both(engine):
    request = make_request(HI, WANTED | {"prompt_logprobs": 0, "max_tokens": 3, "n": 2})
    assert decode_request(encode_request(request).SerializeToString()).model_dump() == request.model_dump()
    [reply] = engine.generate_many([request])
    assert len(reply.choices[1].prompt_token_ids) == len(reply.choices[1].prompt_logprobs) > 0
    assert decode_reply(encode_reply(reply)) == reply


def test_a_batch_job_records_both(run, verifier, engine, tmp_path):
    fields = {"messages": HI, "max_tokens": 3, "prompt_logprobs": 0, "return_token_ids": True, "seed": 1}
    (tmp_path / "in").write_text(f"{json.dumps(fields)}\n{json.dumps({'body': fields})}\n")
    _, printed = run("generate", "--model", verifier, "--device", "cpu", "--input", tmp_path / "in")
    ours, openais = map(json.loads, printed.splitlines())
    expected = engine.generate(**fields)
    assert [entry["logprob"] for entry in ours["prompt_logprobs"]] == [e.logprob for e in expected.prompt_logprobs]
    assert ours["prompt_token_ids"] == openais["response"]["body"]["prompt_token_ids"] == expected.prompt_token_ids


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"prompt": "Hi", "prompt_logprobs": -1}, "prompt_logprobs"),
        ({"prompt": "Hi", "prompt_logprobs": 21}, "prompt_logprobs"),
        ({"prompt": "Hi", "max_tokens": 0}, "0 with echo or prompt_logprobs"),
        ({"messages": HI, "prompt_token_ids": [0], "prompt_logprobs": 0}, "both with max_tokens: 0"),
        (
            {"messages": HI, "prompt_token_ids": [0] * 99, "prompt_logprobs": 0, "max_tokens": 0},
            "begin with the 53 tokens",
        ),
        ({"prompt": "x" * 256, "prompt_logprobs": 0}, "has 256 tokens"),
        ({"prompt": "x" * 257, "prompt_logprobs": 0, "max_tokens": 0}, "has 257 tokens"),
    ],
)
def test_what_cannot_be_scored_is_refused(engine, fields, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        engine.generate(**fields)
