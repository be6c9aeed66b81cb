"""The `specdec` command. Each subcommand imports only what it needs, since torch takes seconds."""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import specdec
from specdec.api.reply import Reply, join
from specdec.api.request import make_request
from specdec.errors import InvalidRequestError, SpecdecError
from specdec.jsonl import read_objects
from specdec.progress import show_log

app = typer.Typer(help=specdec.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

DEFAULT_CONFIG = Path("serve_config.yaml")
_COLORS = {"drafter": "green", "retrieval": "cyan", "alignment": "magenta", "grammar": "yellow"}
Model = Annotated[str | None, Option(help="A model's name in the config; by default the first that will do.")]
System = Annotated[str | None, Option(help="A system message.")]
MaxTokens = Annotated[int | None, Option(help="The longest reply.")]
Temperature = Annotated[float | None, Option(help="0 is greedy; by default the model's own, or 1.")]
Videos = Annotated[list[Path] | None, Option(help="A clip to ask about.", exists=True, dir_okay=False)]
Images = Annotated[list[Path] | None, Option(help="A picture to ask about.", exists=True, dir_okay=False)]
Fps = Annotated[float | None, Option(help="Frames to take each second; by default the model chooses.")]
MaxFrames = Annotated[int | None, Option(help="The most frames to take.")]
KeepRatio = Annotated[float | None, Option(help="The share of the video tokens that the drafter sees.")]
Seed = Annotated[int | None, Option(help="Makes a sampled reply repeatable.")]
Speculation = Annotated[str | None, Option(help="auto, off, drafter or retrieval.")]


@app.command()
def chat(
    prompt: Annotated[str | None, Argument(help="Leave it out for a conversation.")] = None,
    address: Annotated[str, Option(help="The server's gRPC address.")] = "127.0.0.1:9000",
    model: Model = None,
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
    verification: Annotated[str | None, Option(help="exact, or conditional, which may change the reply.")] = None,
    color: Annotated[bool, Option("--color", "--colour", help="Show where each token came from.")] = False,
) -> None:
    """Stream replies from a running server. The API key is read from SPECDEC_API_KEY."""
    fields = _given(model=model, max_tokens=max_tokens, temperature=temperature, seed=seed, speculation=speculation)
    fields |= _given(verification=verification, token_origins=color or None)
    fields["video"] = _given(fps=fps, max_frames=max_frames, keep_ratio=keep_ratio)
    messages, media = _opening(system), _media(video, image)
    with specdec.Client(address) as client:
        for text in _user_turns() if prompt is None else [prompt]:
            messages.append(_question(text, media))
            media = []
            messages.append({"role": "assistant", "content": _print_stream(client.stream(messages, **fields)).text})


@app.command()
def generate(
    prompt: Annotated[str | None, Argument(help="Leave it out to answer JSON Lines.")] = None,
    config: Annotated[Path, Option(help="The Serve config that names the model.")] = DEFAULT_CONFIG,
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

    fields = _given(max_tokens=max_tokens, temperature=temperature, seed=seed, speculation=speculation)
    fields["video"], media = _given(fps=fps, max_frames=max_frames, keep_ratio=keep_ratio), _media(video, image)
    make_request("", fields)  # a bad option should not wait for the weights
    if prompt is not None:
        if requests or output:
            raise InvalidRequestError("--input and --output are for JSON Lines; leave out the prompt")
        name = find_model(read_config(config), model, needs_vision=bool(media)).name
        with specdec.Engine.from_config(config, name) as engine:
            _print_stream(engine.stream([*_opening(system), _question(prompt, media)], **fields))
        return
    if system or media:
        raise InvalidRequestError("--system, --video and --image need a prompt; in JSON Lines, put them in `messages`")

    lines = dict(read_objects(requests or sys.stdin.buffer))
    failures = 0
    with ExitStack() as resources:
        engine = resources.enter_context(specdec.Engine.from_config(config, model))
        file = resources.enter_context(output.open("w", encoding="utf-8")) if output else sys.stdout
        replies = engine.generate_many(fields | line for line in lines.values() if isinstance(line, dict))
        for number, line in lines.items():
            result = next(replies) if isinstance(line, dict) else line
            record = asdict(result) if isinstance(result, Reply) else {"error": str(result)}
            failures += "error" in record
            print(json.dumps({"line": number, **record}, ensure_ascii=False), file=file, flush=True)
    if failures:
        raise InvalidRequestError(f"{failures} of {len(lines)} requests failed; see `error` in their lines of output")


@app.command()
def plan(config: Annotated[Path, Argument(help="A Serve config.")] = DEFAULT_CONFIG) -> None:
    """Check a config and estimate its memory, without loading any weights."""
    from specdec.plan.checks import check_model
    from specdec.plan.config_file import check_config_file
    from specdec.plan.memory import describe

    for model in check_config_file(config).models:
        check_model(model)
        print(model.name, *describe(model), sep="\n  ")
    print(f"{config} is valid")


@app.command()
def prune(
    clip: Annotated[Path, Argument(exists=True, dir_okay=False)],
    prompt: Annotated[str, Argument(help="The question, which the attention depends on.")] = "Describe this video.",
    config: Annotated[Path, Option(help="The Serve config that names the model.")] = DEFAULT_CONFIG,
    model: Model = None,
    output: Annotated[Path | None, Option(help="The picture; by default CLIP's name with .kept.png, here.")] = None,
    fps: Fps = None,
    max_frames: MaxFrames = None,
    keep_ratio: KeepRatio = None,
) -> None:
    """Draw a clip's frames with the tokens that each stage of pruning keeps."""
    from specdec.cli import picture
    from specdec.engine.inspection import score_clip
    from specdec.plan.config_file import find_model, read_config
    from specdec.router import token_selection as pruning

    video = _given(fps=fps, max_frames=max_frames, keep_ratio=keep_ratio)
    request, server = make_request([_question(prompt, _media([clip], None))], {"video": video}), read_config(config)
    settings, output = find_model(server, model, needs_vision=True), output or Path(f"{clip.stem}.kept.png")
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise InvalidRequestError(f"--output {output}: expected a .png, .jpg or .webp file")
    media, scores = score_clip(settings, server.limits, request)
    kept = pruning.prune(scores, video.get("keep_ratio", settings.video.keep_ratio))
    picture.draw_kept(media, kept, output)
    print(f"{output}: of {len(scores)} tokens, {len(kept.by_score)} kept by attention and {len(kept.by_spread)} spread")


@app.command()
def bench(
    url: Annotated[list[str] | None, Option(help="An OpenAI-compatible server, as URL or 'URL?field=value'.")] = None,
    config: Annotated[list[str] | None, Option(help="Run in process, as FILE or 'FILE?field=value'.")] = None,
    prompts: Annotated[Path | None, Option(help="A Spec-Bench file; by default a small built-in set.")] = None,
    category: Annotated[list[str] | None, Option(help="Only these categories.")] = None,
    per_category: Annotated[int | None, Option(min=1, help="How many prompts of each category.")] = None,
    concurrency: Annotated[list[int] | None, Option(min=1, help="Requests at once; by default 1.")] = None,
    max_tokens: Annotated[int, Option(min=2, help="The longest reply.")] = 128,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0,
    warm: Annotated[bool, Option(help="Cache the prompts first, to measure decoding alone.")] = False,
    api_key: Annotated[str | None, Option(help="Sent to every --url.")] = None,
    output: Annotated[Path | None, Option(help="Also write the results here, as JSON Lines.")] = None,
    plot: Annotated[Path | None, Option(help="Also draw the decode speeds, as an SVG file.")] = None,
    include: Annotated[
        list[Path] | None, Option(help="An earlier --output to draw too. With no side, nothing is run.", exists=True)
    ] = None,
) -> None:
    """Compare speeds. Repeat --url and --config for each side; with neither, speculation off against auto."""
    from specdec.bench import chart, compare, report, sides
    from specdec.bench.prompts import BUILT_IN, by_category, read_prompts

    if (plot.suffix.lower() != ".svg") if plot else include:
        raise InvalidRequestError("--plot: expected the name of an .svg file")
    runs = {path.stem: report.read_results(path) for path in include or ()}
    groups = by_category(read_prompts(prompts or BUILT_IN), per_category, category)
    if not (url or config or include):
        config = [f"{DEFAULT_CONFIG}?speculation={mode}&name={mode}" for mode in ("off", "auto")]
    fields = {"max_tokens": max_tokens, "temperature": temperature, "seed": 0}
    with ExitStack() as resources:
        # Opened first, so that a bad path does not cost a whole run.
        file, picture = (path and resources.enter_context(path.open("w", encoding="utf-8")) for path in (output, plot))
        opened = sides.open_sides(url or [], config or [], api_key, resources)
        for streams in concurrency or [1] if opened else ():
            report.print_table(summaries := list(compare.compare(opened, groups, streams, fields, warm=warm)))
            runs.setdefault(output.stem if output else "this run", []).extend(summaries)
            if file:
                file.writelines(f"{json.dumps(asdict(summary))}\n" for summary in summaries)
        if picture:
            picture.write(chart.draw(runs))


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    show_log()
    try:
        app()
    except (SpecdecError, OSError) as error:
        sys.exit(f"specdec: {error}")


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _opening(system: str | None) -> list[dict[str, Any]]:
    return [{"role": "system", "content": system}] if system else []


def _media(videos: list[Path] | None, images: list[Path] | None) -> list[dict[str, Any]]:
    paths = [("video", path) for path in videos or ()] + [("image", path) for path in images or ()]
    return [{"type": kind, kind: path.read_bytes()} for kind, path in paths]


def _question(text: str, media: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*media, {"type": "text", "text": text}]}


def _user_turns() -> Iterable[str]:
    """Lines from a terminal until Ctrl-D, or all of a pipe as one turn."""
    if not sys.stdin.isatty():
        yield sys.stdin.read()
        return
    try:
        while True:
            if text := input("> ").strip():
                yield text
    except EOFError:
        print()


def _print_stream(stream: Iterable[Reply]) -> Reply:
    chunks, times = [], []
    for chunk in stream:
        colored = "".join(typer.style(origin.text, _COLORS.get(origin.source)) for origin in chunk.token_origins)
        print(colored or chunk.text, end="", flush=True)
        chunks.append(chunk)
        times.append(time.perf_counter())
    print(flush=True)
    reply = join(chunks)
    if counts := Counter(origin.source for origin in reply.token_origins):
        typer.echo(", ".join(typer.style(f"{n} {s}", _COLORS.get(s)) for s, n in counts.most_common()), err=True)
    if reply.specdec and len(chunks) > 1:
        count = len(reply.token_ids)
        speed = (count - len(chunks[0].token_ids)) / (times[-1] - times[0])
        per_pass = count / reply.specdec.verifier_passes
        typer.secho(f"{count} tokens, {speed:.1f} a second, {per_pass:.2f} a verifier pass", dim=True, err=True)
    return reply
