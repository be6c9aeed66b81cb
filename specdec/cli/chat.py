"""`specdec chat`."""

import sys
from collections.abc import Iterable
from typing import Annotated

from typer import Argument, Option

import specdec
from specdec.cli.fields import given, media_parts, system_messages, user_message
from specdec.cli.options import (
    End,
    Fps,
    Images,
    KeepRatio,
    MaxFrames,
    MaxTokens,
    Model,
    ReasoningEffort,
    Seed,
    SkipStatic,
    Speculation,
    Start,
    System,
    Temperature,
    Videos,
    VideoTokens,
)
from specdec.cli.printing import print_stream, with_a_clock


def chat(
    prompt: Annotated[str | None, Argument(help="Leave it out for a conversation.")] = None,
    address: Annotated[str, Option(help="The server's gRPC address.")] = "127.0.0.1:9000",
    model: Model = None,
    system: System = None,
    video: Videos = None,
    image: Images = None,
    fps: Fps = None,
    max_frames: MaxFrames = None,
    video_tokens: VideoTokens = None,
    start: Start = None,
    end: End = None,
    skip_static: SkipStatic = None,
    keep_ratio: KeepRatio = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    speculation: Speculation = None,
    reasoning_effort: ReasoningEffort = None,
    verification: Annotated[str | None, Option(help="exact, or conditional, which may change the reply.")] = None,
    color: Annotated[bool, Option("--color", "--colour", help="Show where each token came from.")] = False,
) -> None:
    """Stream replies from a running server. The API key is read from SPECDEC_API_KEY."""
    fields = given(
        model=model,
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
        speculation=speculation,
        reasoning_effort=reasoning_effort,
        verification=verification,
        token_origins=color or None,
        video=given(
            fps=fps,
            max_frames=max_frames,
            max_tokens=video_tokens,
            start=start,
            end=end,
            skip_static=skip_static,
            keep_ratio=keep_ratio,
        ),
    )
    messages = system_messages(system)
    media = media_parts(video, image)
    turns = _user_turns() if prompt is None else [prompt]
    with specdec.Client(address) as client:
        for text in turns:
            messages.append(user_message(text, media))
            chunks = client.stream(messages, **fields)
            reply = print_stream(with_a_clock(chunks, "encoding the media") if media else chunks)
            media = []  # they go with the first turn only
            messages.append(reply.message)


def _user_turns() -> Iterable[str]:
    """Lines from a terminal until Ctrl-D, or all of a pipe as one turn."""
    if not sys.stdin.isatty():
        yield sys.stdin.read()
        return
    try:
        while True:
            text = input("> ").strip()
            if text:
                yield text
    except EOFError:
        print()
