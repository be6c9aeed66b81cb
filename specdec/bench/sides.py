"""The things that a benchmark compares: a server or an in-process engine, plus request fields."""

import json
import shlex
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import httpx

import specdec
from specdec.bench.servers import Server
from specdec.errors import InvalidRequestError, SpecdecError, UnavailableError


class Chunk(NamedTuple):
    """A chunk of a streamed reply. The counts come with the last."""

    text: str
    num_tokens: int | None = None
    statistics: dict[str, Any] | None = None  # the reply's `specdec`


@dataclass(frozen=True)
class Measurement:
    text: str
    num_tokens: int
    statistics: dict[str, Any]
    first_token_seconds: float
    decode_seconds: float


@dataclass(frozen=True, eq=False)
class Side:
    name: str
    stream: Callable[[dict[str, Any]], Iterator[Chunk]]
    fields: dict[str, Any]
    server: Server | None = None  # if the benchmark runs it

    def measure(self, prompt: str, fields: dict[str, Any]) -> Measurement:
        # A key of its own keeps the request from finding its prompt cached by another side's.
        request: dict[str, Any] = {
            "messages": [{"role": "user", "content": prompt}],
            "prompt_cache_key": uuid.uuid4().hex,
        }
        if self.server:
            request["model"] = self.server.model
        request |= fields | self.fields
        started = time.perf_counter()
        texts = []
        totals = None
        first_token_seconds = None
        last_seconds = 0.0
        for chunk in self.stream(request):
            last_seconds = time.perf_counter() - started
            texts.append(chunk.text)
            # Some servers send an empty chunk before they have a token.
            if chunk.text and first_token_seconds is None:
                first_token_seconds = last_seconds
            if chunk.num_tokens is not None:
                totals = chunk
        if totals is None or totals.num_tokens is None:
            raise SpecdecError(f"{self.name} did not report its usage, so its tokens cannot be counted")
        if first_token_seconds is None:
            first_token_seconds = last_seconds
        return Measurement(
            text="".join(texts),
            num_tokens=totals.num_tokens,
            statistics=totals.statistics or {},
            first_token_seconds=first_token_seconds,
            decode_seconds=last_seconds - first_token_seconds,
        )


def open_sides(
    urls: list[str], configs: list[str], api_key: str | None, resources: ExitStack, commands: Sequence[str] = ()
) -> list[Side]:
    """A target may end in `?field=value&...`: request fields for that side, and `name` for its label."""
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    http = resources.enter_context(httpx.Client(headers=headers, timeout=3600, limits=httpx.Limits()))
    sides = _sides_to_start(commands, http)
    for target in urls:
        url, name, fields = parse_target(target)
        base = _api_base(url)
        if "model" not in fields:
            fields["model"] = first_model(http, base)
        sides.append(Side(name, partial(_stream_http, http, base), fields))
    engines: dict[tuple[str, str | None], specdec.Engine] = {}
    for target in configs:
        path, name, fields = parse_target(target)
        key = (path, fields.get("model"))
        if key not in engines:
            engines[key] = resources.enter_context(specdec.Engine.from_config(*key))
        sides.append(Side(name, partial(stream_engine, engines[key]), fields))
    return sides


def _sides_to_start(commands: Sequence[str], http: httpx.Client) -> list[Side]:
    """Each is a target, then the command that starts its server. Without one, it shares the last server at its URL."""
    sides = []
    servers: dict[str, Server] = {}
    for text in commands:
        try:
            target, *command = shlex.split(text)
        except ValueError:
            target, command = "", []
        url, name, fields = parse_target(target)
        base = _api_base(url)
        if not url.startswith(("http://", "https://")) or not (command or base in servers):
            raise InvalidRequestError(f"--server: expected a URL and then a command, not {text!r}")
        if command:
            servers[base] = Server(command, base, partial(first_model, http, base))
        sides.append(Side(name, partial(_stream_http, http, base), fields, servers[base]))
    return sides


def _api_base(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1") + "/v1"


def parse_target(target: str) -> tuple[str, str, dict[str, Any]]:
    location, _, query = target.partition("?")
    fields = {
        key: value if key in ("name", "model", "prompt_cache_key") else _literal(value)
        for key, value in parse_qsl(query)
    }
    return location, fields.pop("name", target), fields


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def stream_engine(engine: "specdec.Engine", request: dict[str, Any]) -> Iterator[Chunk]:
    for chunk in engine.stream(**request):
        if chunk.usage and chunk.specdec:
            yield Chunk(chunk.reasoning_content + chunk.text, chunk.usage.completion_tokens, asdict(chunk.specdec))
        else:
            yield Chunk(chunk.reasoning_content + chunk.text)


def first_model(http: httpx.Client, base: str) -> str:
    try:
        return http.get(f"{base}/models").raise_for_status().json()["data"][0]["id"]
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError) as error:
        raise UnavailableError(f"{base} does not list its models: {error}") from None


def _stream_http(http: httpx.Client, base: str, request: dict[str, Any]) -> Iterator[Chunk]:
    body = request | {"stream": True, "stream_options": {"include_usage": True}}
    try:
        with http.stream("POST", f"{base}/chat/completions", json=body) as response:
            if response.is_error:
                raise SpecdecError(
                    f"{base} answered {response.status_code}: {response.read().decode(errors='replace')}"
                )
            for line in response.iter_lines():
                field, _, data = line.partition(":")
                if field == "data" and data.strip() not in ("", "[DONE]"):
                    yield _parse_chunk(json.loads(data), base)
    except httpx.HTTPError as error:
        raise UnavailableError(f"{base}: {error}") from None


def _parse_chunk(chunk: dict[str, Any], base: str) -> Chunk:
    if "error" in chunk:
        raise SpecdecError(f"{base} failed in mid-stream: {chunk['error']}")
    deltas = [choice["delta"] for choice in chunk["choices"]]
    text = "".join(delta.get(key) or "" for delta in deltas for key in ("reasoning_content", "content"))
    usage = chunk.get("usage") or {}
    return Chunk(text, usage.get("completion_tokens"), chunk.get("specdec"))
