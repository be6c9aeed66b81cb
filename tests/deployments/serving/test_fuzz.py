"""Random requests on both protocols. SPECDEC_FUZZ_EXAMPLES makes the run longer."""

import json
import os

import grpc
from google.protobuf.message import DecodeError
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

from benchmarks.bystander import send
from benchmarks.hard_requests import hard_requests, linked_arrays
from specdec.api import inference_pb2 as pb
from specdec.api.inference_pb2_grpc import InferenceStub
from specdec.api.request import Request
from tests.ingress.test_requests import SCHEMA, with_schema
from tests.ingress.test_schemas import outcome
from tests.schemas import DEAD_ENDS
from tests.servers import KEY, MAX_REQUEST_BYTES
from tests.video.clips import make_clip

FUZZ = settings(
    max_examples=int(os.environ.get("SPECDEC_FUZZ_EXAMPLES", 120)),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
WORDS = [
    "auto",
    "drafter",
    "retrieval",
    "conditional",
    "tree",
    "user",
    "assistant",
    "text",
    "image",
    "video",
    "video_url",
]
WORDS += ["json_object", "json_schema", "object", "integer", "tiny", "data:video/mp4;base64,AAAA", "<|end|>", "\ud800"]
KEYS = [
    "type",
    "role",
    "content",
    "text",
    "url",
    "video",
    "video_url",
    "json_schema",
    "schema",
    "fps",
    "keep_ratio",
    "7",
]
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-2, 9),
    st.integers(),
    st.floats(),
    st.floats(0, 1),
    st.text(max_size=5),
    st.sampled_from(WORDS),
)
VALUES = LEAVES | st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=8,
)
FIELDS = st.dictionaries(
    st.sampled_from([*Request.model_fields, "stream", "stream_options", "tools"]), VALUES, max_size=3
)
PARTS = st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3)
CLIP = make_clip(2)
# As JSON text, since Python's own encoder could not nest so deeply.
LARGE_OR_DEEP = st.one_of(
    st.sampled_from([30, 900, 20_000]).map(lambda depth: "[" * depth + "]" * depth),
    st.sampled_from([30, 900, 20_000]).map(lambda depth: '{"schema":' * depth + "1" + "}" * depth),
    st.tuples(VALUES, st.sampled_from([300, 100_000])).map(lambda pair: json.dumps([pair[0]] * pair[1])),
    st.sampled_from(['"' + "ab " * 10**6 + '"', "9" * 10**5, "0." + "1" * 10**6]),
)
SCHEMAS = st.recursive(
    st.sampled_from(
        [*DEAD_ENDS, SCHEMA, {"type": "integer"}, {"enum": ["a", "ab"]}, {"type": "string", "maxLength": 2}]
    ),
    lambda inner: st.one_of(
        inner.map(lambda item: {"type": "array", "items": item, "minItems": 1, "maxItems": 2}),
        inner.map(lambda value: {"type": "object", "properties": {"a": value}, "required": ["a"]}),
        st.lists(inner, min_size=2, max_size=2).map(lambda options: {"anyOf": options}),
    ),
    max_leaves=3,
) | st.integers(1, 40).map(linked_arrays)


def changed(data, edits):
    data = bytearray(data)
    for place, byte in edits:
        data[place % len(data)] = byte
    return bytes(data)


@FUZZ
@given(st.booleans(), FIELDS, st.lists(PARTS, max_size=1))
def test_no_json_gets_a_server_error(http, is_chat, fields, parts):
    prompt = {"messages": [{"role": "user", "content": parts or "Hi"}]} if is_chat else {"prompt": "Hi"}
    body = json.dumps({"max_tokens": 3} | prompt | fields)
    response = http.post("/v1/chat/completions" if is_chat else "/v1/completions", content=body)
    assert response.status_code in (200, 400, 404)
    assert ('"error": {' in response.text or '"error":{' in response.text) == (response.status_code != 200)


@FUZZ
@given(st.booleans(), st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=3))
def test_no_protobuf_gets_a_server_error(server, has_clip, edits):
    fields = {"max_tokens": 3, "temperature": 0.5, "top_p": 0.9, "top_k": 5, "n": 2, "logit_bias": {5: 1.0}, "seed": 1}
    fields |= {"stop": ["x"], "logprobs": True, "top_logprobs": 1, "draft_tokens": 2, "speculation": "drafter"}
    parts = [{"video": changed(CLIP, edits)}] if has_clip else [{"text": "Hi"}]
    message = pb.GenerateRequest(messages=[{"role": "user", "parts": parts}], **fields).SerializeToString()
    try:
        request = pb.GenerateRequest.FromString(message if has_clip else changed(message, edits))
    except DecodeError:
        reject()
    with grpc.insecure_channel(server.address) as channel:
        try:
            assert (
                InferenceStub(channel)
                .Generate(request, timeout=60, metadata=[("authorization", f"Bearer {KEY}")])
                .usage
            )
        except grpc.RpcError as error:
            assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), error.details()


@settings(FUZZ, max_examples=FUZZ.max_examples // 2)
@given(st.sampled_from([*Request.model_fields, "metadata", "tools", "stream_options"]), LARGE_OR_DEEP)
def test_no_large_or_deep_value_gets_a_server_error(http, field, value):
    body = f'{{"max_tokens": 3, "prompt": "Hi", "{field}": {value}}}'
    response = http.post("/v1/completions", content=body)
    assert response.status_code in (200, 400, 404, 413)
    assert response.status_code == 200 or len(response.json()["error"]["message"]) < 1000


@settings(FUZZ, max_examples=FUZZ.max_examples // 4)
@given(SCHEMAS, st.integers(0, 99), st.sampled_from(["auto", "drafter", "retrieval"]))
def test_a_drafted_reply_ends_as_the_plain_one_whatever_the_schema(client, schema, seed, speculation):
    request = with_schema(schema) | {"seed": seed, "max_tokens": 100}
    assert outcome(client, **request, speculation=speculation) == outcome(client, **request, speculation="off")


def test_the_hardest_requests_get_their_answers_and_change_no_other_stream(server, http, start_bystander):
    bystanders = []
    for request in hard_requests("tiny", prompt_tokens=200, large_bytes=MAX_REQUEST_BYTES - 1000):
        body, bystander = request.make_body(), start_bystander()
        status = send(request, body, server.url, server.address, KEY)
        assert status in (("200",) if request.is_legal else ("400", "413", "INVALID_ARGUMENT")), request.name
        assert http.get("/health").status_code == 200
        bystander.finish()
        bystanders.append(bystander)
    for bystander in sorted(bystanders, key=lambda bystander: len(bystander.tokens), reverse=True):
        bystander.check()


def test_nothing_was_lost_meanwhile(server, http):
    assert http.get("/health").status_code == 200
    assert "specdec: lost" not in server.log.read_text()
