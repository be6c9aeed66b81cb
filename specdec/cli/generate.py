"""`specdec generate`."""

import json
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import specdec
from specdec.api.reply import Reply
from specdec.api.request import make_request
from specdec.cli.fields import Fields, given, media_parts, system_messages, user_message, with_defaults
from specdec.cli.options import (
    DEFAULT_CONFIG,
    Config,
    Fps,
    Images,
    KeepRatio,
    MaxFrames,
    MaxTokens,
    Model,
    Seed,
    Speculation,
    System,
    Temperature,
    Videos,
)
from specdec.cli.printing import print_stream
from specdec.errors import InvalidRequestError
from specdec.jsonl import read_objects


def generate(
    prompt: Annotated[str | None, Argument(help="Leave it out to answer JSON Lines.")] = None,
    config: Config = DEFAULT_CONFIG,
    model: Model = None,
    requests: Annotated[typer.FileBinaryRead | None, Option("--input", help="JSON Lines; by default stdin.")] = None,
    output: Annotated[Path | None, Option(help="Where JSON Lines go; by default stdout.")] = None,
    system: System = None,
    video: Videos = None,
    image: Images = None,
    fps: Fps = None,
    max_frames: MaxFrames = None,
    keep_ratio: KeepRatio = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    speculation: Speculation = None,
) -> None:
    """Answer a prompt, or a file of requests, without a server."""
    from specdec.plan.config_file import find_model, read_config

    fields = given(
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
        speculation=speculation,
        video=given(fps=fps, max_frames=max_frames, keep_ratio=keep_ratio),
    )
    media = media_parts(video, image)
    make_request("", fields)  # a bad option should not wait for the weights
    if prompt is None:
        if system or media:
            raise InvalidRequestError(
                "--system, --video and --image need a prompt; in JSON Lines, put them in `messages`"
            )
        _answer_lines(requests or sys.stdin.buffer, fields, config, model, output)
        return

    if requests or output:
        raise InvalidRequestError("--input and --output are for JSON Lines; leave out the prompt")
    name = find_model(read_config(config), model, needs_vision=bool(media)).name
    messages = [*system_messages(system), user_message(prompt, media)]
    with specdec.Engine.from_config(config, name) as engine:
        print_stream(engine.stream(messages, **fields))


def _answer_lines(
    source: Iterable[bytes], defaults: Fields, config: Path, model: str | None, output: Path | None
) -> None:
    """Writes a line for each request, in their order. One that fails does not stop the others."""
    lines = dict(read_objects(source))
    requests = [with_defaults(line, defaults) for line in lines.values() if isinstance(line, dict)]
    num_failed = 0
    with ExitStack() as resources:
        engine = resources.enter_context(specdec.Engine.from_config(config, model))
        file = resources.enter_context(output.open("w", encoding="utf-8")) if output else sys.stdout
        replies = engine.generate_many(requests)
        for number, line in lines.items():
            result = next(replies) if isinstance(line, dict) else line
            if isinstance(result, Reply):
                record = {"line": number, **asdict(result)}
            else:
                record = {"line": number, "error": str(result)}
                num_failed += 1
            print(json.dumps(record, ensure_ascii=False), file=file, flush=True)
    if num_failed:
        raise InvalidRequestError(f"{num_failed} of {len(lines)} requests failed; see `error` in their lines of output")
