"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

DEFAULT_CONFIG = Path("serve_config.yaml")

Target = Annotated[str, Argument(metavar="MODEL_OR_CONFIG", help="A hub id, a folder, a GGUF file or a Serve config.")]
Config = Annotated[Path | None, Option(help=f"A Serve config; by default {DEFAULT_CONFIG}, if there is one.")]
Model = Annotated[str | None, Option(help="A served model's name; by default the first that will do.")]
LocalModel = Annotated[str | None, Option(help="A hub id, a folder, a GGUF file, or a model's name in the config.")]
Drafter = Annotated[str | None, Option(help="A model, a head, self, mtp or none; by default one that fits the memory.")]
Precision = Annotated[str | None, Option(help="bf16 (the default), w8a8, w5a8, w4a8, w4a16, nf4 or fp32.")]
Adapter = Annotated[str | None, Option(help="A LoRA adapter's folder or hub id, merged on load.")]
ContextLength = Annotated[int | None, Option(help="The most tokens in a prompt and its reply; by default the model's.")]
CacheTokens = Annotated[int | None, Option(help="The KV cache's size; by default it follows the free memory.")]
MaxSequences = Annotated[int | None, Option(help="How many sequences run at once; by default 64.")]
Threads = Annotated[int | None, Option(help="CPU threads for each rank; by default the cores are shared out.")]
TensorParallel = Annotated[int | None, Option(help="How many ranks the model is split among.")]
Device = Annotated[str | None, Option(help="cpu or cuda; by default a GPU, if there is one.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any other model key, such as verifier.revision=abc.")
]
ReasoningEffort = Annotated[str | None, Option(help="none turns thinking off; low, medium or high.")]
System = Annotated[str | None, Option(help="A system message.")]
MaxTokens = Annotated[int | None, Option(help="The longest reply.")]
Temperature = Annotated[float | None, Option(help="0 is greedy; by default the model's own, or 1.")]
Videos = Annotated[list[Path] | None, Option(help="A clip to ask about.", exists=True, dir_okay=False)]
Images = Annotated[list[Path] | None, Option(help="A picture to ask about.", exists=True, dir_okay=False)]
Fps = Annotated[float | None, Option(help="Frames to take each second; by default the model chooses.")]
MaxFrames = Annotated[int | None, Option(help="The most frames to take.")]
VideoTokens = Annotated[int | None, Option(help="The most tokens that a clip may take; by default what fits.")]
Start = Annotated[float | None, Option(help="The second at which to start a clip.")]
End = Annotated[float | None, Option(help="The second at which to end a clip.")]
SkipStatic = Annotated[float | None, Option(help="Drops frames that differ less than this, from 0 to 1; try 0.05.")]
KeepRatio = Annotated[float | None, Option(help="The share of the video tokens that the drafter sees.")]
Seed = Annotated[int | None, Option(help="Makes a sampled reply repeatable.")]
Speculation = Annotated[str | None, Option(help="auto, off, drafter or retrieval.")]
