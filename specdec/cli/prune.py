"""`specdec prune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from specdec.api.request import make_request
from specdec.cli.fields import given, media_parts, user_message
from specdec.cli.models import Models
from specdec.cli.options import Config, End, Fps, KeepRatio, LocalModel, MaxFrames, SkipStatic, Start, VideoTokens
from specdec.errors import InvalidRequestError


def prune(
    clip: Annotated[Path, Argument(exists=True, dir_okay=False)],
    prompt: Annotated[str, Argument(help="The question, which the attention depends on.")] = "Describe this video.",
    config: Config = None,
    model: LocalModel = None,
    output: Annotated[Path | None, Option(help="The picture; by default CLIP's name with .kept.png, here.")] = None,
    fps: Fps = None,
    max_frames: MaxFrames = None,
    video_tokens: VideoTokens = None,
    start: Start = None,
    end: End = None,
    skip_static: SkipStatic = None,
    keep_ratio: KeepRatio = None,
) -> None:
    """Draw a clip's frames with the tokens that each stage of pruning keeps."""
    from specdec.cli import picture
    from specdec.engine.inspection import score_clip
    from specdec.router import token_selection

    video = given(
        fps=fps,
        max_frames=max_frames,
        max_tokens=video_tokens,
        start=start,
        end=end,
        skip_static=skip_static,
        keep_ratio=keep_ratio,
    )
    request = make_request([user_message(prompt, media_parts([clip]))], {"video": video})
    models = Models(config)
    settings = models.find(model, needs_vision=True, needs_drafter=False)
    output = output or Path(f"{clip.stem}.kept.png")
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise InvalidRequestError(f"--output {output}: expected a .png, .jpg or .webp file")

    media, scores = score_clip(settings, models.limits, request)
    kept = token_selection.prune(scores, video.get("keep_ratio", settings.video.keep_ratio))
    picture.draw_kept(media, kept, output)
    print(f"{output}: of {len(scores)} tokens, {len(kept.by_score)} kept by attention and {len(kept.by_spread)} spread")
    if skipped := media.skipped_timestamps:
        times = ", ".join(f"{timestamp:.2f}" for timestamp in skipped)
        print(f"{len(skipped)} of {len(skipped) + len(media.timestamps)} frames were static, at these seconds: {times}")
