"""SpecVLM on real clips: time to the first token, then decoding with each way of pruning.

Run as `python -m benchmarks.video CONFIG CLIP...`.
"""

import time
import uuid
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForImageTextToText
from transformers.video_utils import VideoMetadata

from specdec.api.reply import Reply, join
from specdec.checkpoints.files import model_folder
from specdec.config import ClipSettings
from specdec.engine.engine import Engine
from specdec.models.vision.families import load_family
from specdec.plan.config_file import find_model, read_config
from specdec.protocol.media import Media, MediaLimits, MediaRequest
from specdec.video.decoding import decode

QUESTIONS = (
    "Describe this video in detail.",
    "What objects can you see, and how do they move? Explain at length.",
    "Write a short story that is inspired by this video.",
)
_vision = cache(load_family)
_ONE_DRAFT = {"speculation": "drafter", "draft_tokens": 1}  # so that acceptance is that of a first token
# Each way of decoding: its request fields, and its `video` fields.
_SIDES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "off": ({"speculation": "off"}, {}),
    "auto": ({"speculation": "auto"}, {}),
    "drafter": ({"speculation": "drafter"}, {}),
    "1 draft, two stages": (_ONE_DRAFT, {}),
    "1 draft, even spread": (_ONE_DRAFT, {"guided": False}),
    "1 draft, unpruned": (_ONE_DRAFT, {"keep_ratio": 1}),
    "1 draft, no video": (_ONE_DRAFT, {"keep_ratio": 0}),
}


class _TimedReply(NamedTuple):
    reply: Reply
    first_token_seconds: float
    decode_seconds: float


@dataclass
class _Totals:
    """Of one way of decoding. Tokens and passes are those after each reply's first."""

    requests: int = 0
    first_token_seconds: float = 0
    decode_seconds: float = 0
    tokens: int = 0
    passes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    draft_steps: float = 0
    draft_seconds: float = 0

    def add(self, timed: _TimedReply) -> None:
        statistics = timed.reply.specdec
        assert statistics
        self.requests += 1
        self.first_token_seconds += timed.first_token_seconds
        self.decode_seconds += timed.decode_seconds
        self.tokens += len(timed.reply.token_ids) - 1
        self.passes += statistics.verifier_passes - 1
        self.drafted_tokens += statistics.drafted_tokens
        self.accepted_tokens += statistics.accepted_tokens

    def cells(self) -> str:
        first_token_seconds = self.first_token_seconds / self.requests
        speed = self.tokens / self.decode_seconds
        per_pass = self.tokens / self.passes
        step_ms = 1000 * self.draft_seconds / max(self.draft_steps, 1)
        acceptance = self.accepted_tokens / max(self.drafted_tokens, 1)
        speeds = f"{first_token_seconds:7.2f} {speed:7.2f} {per_pass:12.2f}"
        return f"{speeds} {step_ms:14.1f} {acceptance:13.3f} {self.tokens:7}"


def _ask(engine: Engine, clip: bytes, question: str, **fields: Any) -> _TimedReply:
    messages = [{"role": "user", "content": [{"type": "video", "video": clip}, {"type": "text", "text": question}]}]
    chunks = []
    arrival_times = []
    started = time.perf_counter()
    for chunk in engine.stream(messages, temperature=0, **fields):
        chunks.append(chunk)
        arrival_times.append(time.perf_counter())
    return _TimedReply(join(chunks), arrival_times[0] - started, arrival_times[-1] - arrival_times[0])


def _draft_steps(engine: Engine) -> tuple[float, float]:
    """How many passes the drafter has made so far, and their seconds."""
    families = text_string_to_metric_families(engine.metrics())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return values["specdec_drafter_pass_seconds_count"], values["specdec_drafter_pass_seconds_sum"]


def _time_sides(engine: Engine, clip: bytes, question: str, fields: dict[str, Any], totals: dict[str, _Totals]) -> None:
    """Asks in each of the ways that `totals` names, which must all give the same reply."""
    texts = set()
    for name, total in totals.items():
        speculation, pruning = _SIDES[name]
        side_fields = fields | speculation | {"video": fields["video"] | pruning}
        steps_before, seconds_before = _draft_steps(engine)
        timed = _ask(engine, clip, question, **side_fields)
        steps_after, seconds_after = _draft_steps(engine)
        total.add(timed)
        total.draft_steps += steps_after - steps_before
        total.draft_seconds += seconds_after - seconds_before
        texts.add(timed.reply.text)
    if len(texts) > 1:
        raise SystemExit(f"the replies to {question!r} differ: {texts}")


def read_clip(model: str, clip: bytes, frames: int) -> Media:
    request = MediaRequest(True, ClipSettings(max_frames=frames), 10**6, 10**6)
    return decode(clip, request, _vision(model), MediaLimits())


def transformers_model(model: str, dtype: str) -> Any:
    folder = model_folder(model, with_weights=True)
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")


def transformers_inputs(model: str, clip: bytes, frames: int) -> Any:
    media = read_clip(model, clip, frames)
    pixels = torch.cat([torch.from_numpy(encoder_input.pixels) for encoder_input in media.encoder_inputs])
    metadata = VideoMetadata(
        round(1000 * media.duration),
        1000,
        duration=media.duration,
        frames_indices=[round(1000 * t) for t in media.timestamps],
    )
    processor = _vision(model).processor
    messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTIONS[0]}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(
        text=[text], videos=[pixels], video_metadata=[metadata], do_sample_frames=False, return_tensors="pt"
    )


def transformers_seconds(model: str, clip: bytes, frames: int, dtype: str) -> tuple[int, float]:
    """The prompt's length, and the time of one pass over it with SDPA. Decoding the clip is left out."""
    network = transformers_model(model, dtype)
    inputs = transformers_inputs(model, clip, frames)
    started = time.perf_counter()
    with torch.inference_mode():
        network(**inputs.to(getattr(torch, dtype)), logits_to_keep=1)
    return inputs["input_ids"].shape[1], time.perf_counter() - started


def main(
    config: Path,
    clips: list[Path],
    frames: int = 16,
    max_tokens: int = 64,
    side: Annotated[list[str] | None, typer.Option(help="Only these ways of decoding.")] = None,
    cold: Annotated[
        list[str] | None, typer.Option(help="Speculation modes to time from cold; by default auto.")
    ] = None,
    transformers: Annotated[list[str] | None, typer.Option(help="Time transformers too, in this dtype.")] = None,
) -> None:
    model = find_model(read_config(config), None, needs_vision=True)
    totals = {name: _Totals() for name in side or _SIDES}
    fields: dict[str, Any] = {"max_tokens": max_tokens, "video": {"max_frames": frames}}
    with Engine.from_config(config, model.name) as engine:
        for path in clips:
            clip = path.read_bytes()
            _ask(engine, clip, QUESTIONS[0], video={"max_frames": 1}, max_tokens=1)  # starts the decoding process
            for mode in cold or ["auto"]:
                # A new key finds nothing cached. The questions below keep the last one, and so find the clip.
                fields["prompt_cache_key"] = uuid.uuid4().hex
                reply, first, rest = _ask(engine, clip, QUESTIONS[0], speculation=mode, **fields)
                times = f"first token {first:.2f} s, whole {first + rest:.2f} s"
                print(f"{path.name}, {mode}: {times}, {reply.usage}", flush=True)
            for dtype in transformers or ():
                tokens, seconds = transformers_seconds(model.verifier.checkpoint, clip, frames, dtype)
                figures = f"first token {seconds:.2f} s, {tokens} prompt tokens"
                print(f"{path.name}, transformers in {dtype}: {figures}", flush=True)
            for question in QUESTIONS:
                _time_sides(engine, clip, question, fields, totals)

    print(f"{'with the clip cached':22} first s   tok/s  tokens/pass  ms/draft step  drafts right  tokens")
    for name, total in totals.items():
        print(f"{name:22} {total.cells()}")


if __name__ == "__main__":
    typer.run(main)
