"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

DEFAULT_CONFIG = Path("serve_config.yaml")

Config = Annotated[Path, Option(help="The Serve config that names the model.")]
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
