"""Replays an agent's requests to one server, and times each from its first byte to its last.

Run as `python -m benchmarks.agent URL`, with no other server on the machine.
"""

import json
import time
import uuid
from collections import Counter
from typing import Annotated

import httpx
import typer

from benchmarks import agent_workload
from specdec.bench.sides import first_model, parse_target
from specdec.progress import LoggedProgress, show_log


def main(
    target: Annotated[str, typer.Argument(help="An OpenAI-compatible server, as URL or 'URL?field=value'.")],
    conversations: int = 6,
    seed: int = 0,
    max_tokens: int = 96,
    calls_as_text: Annotated[bool, typer.Option(help="For a template that drops a history's tool_calls.")] = False,
) -> None:
    show_log()
    url, _, own_fields = parse_target(target)
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    workload = list(agent_workload.requests(conversations, seed, calls_as_text=calls_as_text))
    totals: Counter[str] = Counter()
    seconds = []
    with httpx.Client(timeout=3600) as http:
        fields = {
            "model": first_model(http, base),
            "tools": agent_workload.TOOLS,
            "temperature": 0,
            "max_tokens": max_tokens,
            "chat_template_kwargs": {"enable_thinking": False},
            "prompt_cache_key": uuid.uuid4().hex,  # so that a run finds nothing of an earlier one
        }
        for messages in LoggedProgress(workload, desc="replaying", unit="requests"):
            started = time.perf_counter()
            response = http.post(f"{base}/chat/completions", json=fields | own_fields | {"messages": messages})
            seconds.append(time.perf_counter() - started)
            if response.is_error:
                raise SystemExit(f"{base} answered {response.status_code}: {response.text}")
            reply = response.json()
            totals.update({key: reply["usage"][key] for key in ("prompt_tokens", "completion_tokens")})
            totals["cached_tokens"] += (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
            totals["verifier_passes"] += reply.get("specdec", {}).get("verifier_passes", 0)
            totals["tool_calls"] += len(reply["choices"][0]["message"].get("tool_calls") or ())
    times = {"seconds": round(sum(seconds), 1), "first_request_seconds": round(seconds[0], 1)}
    print(json.dumps({"requests": len(workload), **times, **totals}))


if __name__ == "__main__":
    typer.run(main)
