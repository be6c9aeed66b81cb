"""`specdec chat`."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Annotated

from typer import Argument, Option

import specdec
from specdec.api.reply import Reply, join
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
    is_conversation = prompt is None and sys.stdin.isatty()
    turns = _typed_turns() if is_conversation else [sys.stdin.read() if prompt is None else prompt]
    for text in turns:
        question = user_message(text, media)
        received: list[Reply] = []
        with specdec.Client(address) as client, _on_ctrl_c(client.close) if is_conversation else nullcontext():
            chunks = _noting(client.stream([*messages, question], **fields), received)
            print_stream(with_a_clock(chunks, "encoding the media") if media else chunks)
        if received:  # a question that was stopped before its answer began is forgotten
            messages += [question, join(received).message]
            media = []  # they go with the first turn only


@contextmanager
def _on_ctrl_c(stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` on another thread: a KeyboardInterrupt inside gRPC can leave one of its locks held for good."""
    stoppers: list[threading.Thread] = []

    def handle(*_: object) -> None:
        stoppers.append(threading.Thread(target=stop))
        stoppers[-1].start()

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield
    except Exception:
        if not stoppers:
            raise
        print()
    finally:
        for stopper in stoppers:
            stopper.join()
        signal.signal(signal.SIGINT, previous)


def _noting(stream: Iterator[Reply], received: list[Reply]) -> Iterator[Reply]:
    for chunk in stream:
        received.append(chunk)
        yield chunk


def _typed_turns() -> Iterator[str]:
    """Until Ctrl-D. Ctrl-C drops the line, as in a shell."""
    import readline  # noqa: F401  (which gives `input` line editing and a history)

    while True:
        try:
            text = input("> ").strip()
        except KeyboardInterrupt:
            print("\nCtrl-D ends the chat.")
        except EOFError:
            print()
            return
        else:
            if text:
                yield text
