"""Requests, legal or not, that are as hard on a server as one request can be."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from specdec.api import inference_pb2 as pb

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
GENERATE = "/specdec.v1.Inference/Generate"
_MB = 10**6


@dataclass(frozen=True)
class HardRequest:
    name: str
    route: str
    make_body: Callable[[], bytes]
    is_legal: bool = False


def linked_arrays(length: int) -> dict[str, Any]:
    """A schema that is shallow as JSON, and as deep as it is long for its compiler."""
    links = {f"{n}": {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$defs": links | {f"{length}": {"type": "null"}}, "$ref": "#/$defs/0"}


def optional_properties(count: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(count)}}


def hard_requests(model: str, prompt_tokens: int, large_bytes: int = 100 * _MB) -> list[HardRequest]:
    """`prompt_tokens` should nearly fill the model's context, and `large_bytes` be within `max_request_bytes`."""

    def http(name: str, make_fields: Callable[[], dict[str, Any]], *, is_legal: bool = False) -> HardRequest:
        def make_body() -> bytes:
            fields = {"model": model, "max_tokens": 8} | make_fields()
            return json.dumps(fields, separators=(",", ":")).encode()

        return HardRequest(name, CHAT if "messages" in name else COMPLETIONS, make_body, is_legal)

    def grpc(name: str, make_bytes: Callable[[], bytes], *, is_legal: bool = False) -> HardRequest:
        header = pb.GenerateRequest(model=model, max_tokens=8).SerializeToString()
        return HardRequest(f"gRPC: {name}", GENERATE, lambda: header + make_bytes(), is_legal)

    def message(**fields: Any) -> Callable[[], bytes]:
        return lambda: pb.GenerateRequest(**fields).SerializeToString()

    def schema(body: dict[str, Any], **fields: Any) -> Callable[[], dict[str, Any]]:
        return lambda: (
            {"prompt": "Hi", "response_format": {"type": "json_schema", "json_schema": {"schema": body}}} | fields
        )

    def long_prompt(salt: int) -> list[int]:
        return [20 + (salt + position * position) % 199 for position in range(prompt_tokens)]

    def video() -> dict[str, Any]:
        part = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64," + "A" * large_bytes}}
        return {"messages": [{"role": "user", "content": [part]}]}

    hello = [{"role": "user", "content": "Hi"}]
    scoring = {"echo": True, "logprobs": 5, "n": 64, "max_tokens": 1}
    slow_sampling = {"top_p": 0.99, "repetition_penalty": 1.1, "logprobs": 20, "stop": ["a" * 255 + "b"] * 32}
    return [
        http("the first schema", schema({"type": "object"}), is_legal=True),
        http("1,600 linked $defs", schema(linked_arrays(1600))),
        http("3,000 optional properties, n: 4", schema(optional_properties(3000), n=4)),
        http("400 optional properties, n: 64", schema(optional_properties(400), n=64), is_legal=True),
        http("300,000 token ids of -100", lambda: {"prompt": [-100] * 300_000}),
        http("2,000,000 token ids", lambda: {"prompt": [1] * 2_000_000}),
        http("empty lists in metadata", lambda: {"prompt": "Hi", "metadata": [[]] * (large_bytes // 10)}),
        http("400,000 unknown fields", lambda: dict.fromkeys(map(str, range(400_000)), 0) | {"prompt": "Hi"}),
        http("400,000 biases", lambda: {"prompt": "Hi", "logit_bias": dict.fromkeys(map(str, range(400_000)), "x")}),
        HardRequest("lists nested 100,000 deep", COMPLETIONS, lambda: b'{"prompt":' + b"[" * 100_000),
        http("a huge prompt", lambda: {"prompt": "word " * (large_bytes // 5)}),
        http("one word of 600,000 letters", lambda: {"prompt": "a" * 600_000}),
        http("16,384 messages", lambda: {"messages": hello * 16_384}),
        http("messages with a huge data URL", video),
        http("n: 128", lambda: {"prompt": "Once upon a time", "n": 128} | slow_sampling, is_legal=True),
        http("128 prompts", lambda: {"prompt": [long_prompt(salt)[:20] for salt in range(128)]}, is_legal=True),
        http("a long prompt, echoed with logprobs, n: 64", lambda: {"prompt": long_prompt(0)} | scoring, is_legal=True),
        http("the same prompt, n: 64", lambda: {"prompt": long_prompt(0), "n": 64, "max_tokens": 3}, is_legal=True),
        grpc("300,000 token ids of -100", message(prompt_token_ids=[-100] * 300_000)),
        grpc("millions of empty messages", lambda: message(messages=[{}])() * (large_bytes // 4)),
        grpc("a huge prompt", lambda: message(prompt="word " * (large_bytes // 5))()),
    ]
