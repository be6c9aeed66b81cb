"""`specdec generate`."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO

import typer
from typer import Argument, Option

from specdec.api.request import make_request
from specdec.cli.batch.job import Job
from specdec.cli.batch.lines import read_lines
from specdec.cli.batch.outputs import Output, open_output
from specdec.cli.fields import Fields, given, media_parts, system_messages, user_message
from specdec.cli.model_flags import with_model_flags
from specdec.cli.models import ModelOptions, Models
from specdec.cli.options import (
    Config,
    End,
    Fps,
    Images,
    KeepRatio,
    LocalModel,
    MaxFrames,
    MaxTokens,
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
from specdec.cli.printing import print_stream
from specdec.errors import InvalidRequestError
from specdec.progress import logger


@with_model_flags()
def generate(
    prompt: Annotated[str | None, Argument(help="Leave it out to answer JSON Lines.")] = None,
    config: Config = None,
    model: LocalModel = None,
    *,
    options: ModelOptions,
    requests: Annotated[typer.FileBinaryRead | None, Option("--input", help="JSON Lines; by default stdin.")] = None,
    output: Annotated[Path | None, Option(help="Where JSON Lines go; by default stdout.")] = None,
    resume: Annotated[bool, Option("--resume", help="Keep the answers that --output has, and do the rest.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output of a job that did not finish.")] = False,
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
) -> None:
    """Answer a prompt, or a file of requests, without a server."""
    models = Models(config, options)
    fields = given(
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
        speculation=speculation,
        reasoning_effort=reasoning_effort,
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
    media = media_parts(video, image)
    make_request("", fields)  # a bad option should not wait for the weights
    if prompt is None:
        if system or media:
            raise InvalidRequestError(
                "--system, --video and --image need a prompt; in JSON Lines, put them in `messages`"
            )
        _run_job(requests or sys.stdin.buffer, fields, output, partial(Job, models, model), resume, overwrite)
        return

    if requests or output or resume or overwrite:
        raise InvalidRequestError(
            "--input, --output, --resume and --overwrite are for JSON Lines; leave out the prompt"
        )
    messages = [*system_messages(system), user_message(prompt, media)]
    found = models.find(model, needs_vision=bool(media))
    with models.load(found) as engine:
        print_stream(engine.stream(messages, model=model if model in found.adapters else None, **fields))


def _run_job(
    source: BinaryIO,
    defaults: Fields,
    path: Path | None,
    make_job: Callable[[Path, Output], Job],
    resume: bool,
    overwrite: bool,
) -> None:
    if resume and overwrite:
        raise InvalidRequestError("give --resume or --overwrite, not both")
    if (resume or overwrite) and not path:
        raise InvalidRequestError(f"{'--resume' if resume else '--overwrite'} needs --output")
    if path and path.is_file() and _is_open_as(path, source):
        raise InvalidRequestError("--output would overwrite --input")
    source_path = Path(str(getattr(source, "name", "")))
    lines = list(read_lines(source.read(), defaults))
    with open_output(lines, path, resume=resume, overwrite=overwrite) as output:
        try:
            make_job(source_path.parent if source_path.is_file() else Path(), output).run(lines)
        except KeyboardInterrupt:
            if path:
                done = len(output.has_failed)
                logger.info("%d of %d lines are in %s; add --resume to go on", done, len(lines), path)
            raise


def _is_open_as(path: Path, source: BinaryIO) -> bool:
    """Standard input may be that file too."""
    try:
        return os.path.samestat(path.stat(), os.fstat(source.fileno()))
    except OSError:
        return False
