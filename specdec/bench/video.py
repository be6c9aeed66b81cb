"""SpecVLM on real clips: time to the first token, then decoding with each way of pruning.

Run as `python -m specdec.bench.video CONFIG CLIP...`.
"""

import time
import uuid
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata

from specdec.api.reply import Reply, join
from specdec.engine.engine import Engine
from specdec.models.files import model_folder
from specdec.models.vision.families import load_adapter
from specdec.plan.config_file import find_model, read_config
from specdec.protocol.media import MediaLimits, MediaRequest
from specdec.video.decoding import decode

_QUESTIONS = (
    "Describe this video in detail.",
    "What objects can you see, and how do they move? Explain at length.",
    "Write a short story that is inspired by this video.",
)
_ONE_DRAFT = {"speculation": "drafter", "draft_tokens": 1}  # so that acceptance is that of a first token
_SIDES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "off": ({"speculation": "off"}, {}),
    "auto": ({"speculation": "auto"}, {}),
    "drafter": ({"speculation": "drafter"}, {}),
    "1 draft, two stages": (_ONE_DRAFT, {}),
    "1 draft, even spread": (_ONE_DRAFT, {"guided": False}),
    "1 draft, unpruned": (_ONE_DRAFT, {"keep_ratio": 1}),
    "1 draft, no video": (_ONE_DRAFT, {"keep_ratio": 0}),
}


def ask(engine: Engine, clip: bytes, question: str, **fields: Any) -> tuple[Reply, float, float]:
    """The reply, the seconds to its first token, and the seconds after that."""
    messages = [{"role": "user", "content": [{"type": "video", "video": clip}, {"type": "text", "text": question}]}]
    started = time.perf_counter()
    timed = [(chunk, time.perf_counter() - started) for chunk in engine.stream(messages, temperature=0, **fields)]
    return join([chunk for chunk, _ in timed]), timed[0][1], timed[-1][1] - timed[0][1]


def _draft_steps(engine: Engine) -> Counter[str]:
    samples = [sample for family in text_string_to_metric_families(engine.metrics()) for sample in family.samples]
    values: Any = {sample.name.removeprefix("specdec_drafter_pass_seconds_"): sample.value for sample in samples}
    return Counter({"steps": values["count"], "step seconds": values["sum"]})


def transformers_seconds(model: str, clip: bytes, frames: int, dtype: str) -> tuple[int, float]:
    """The prompt's length, and the time of one pass over it with SDPA. Decoding the clip is left out."""
    folder = model_folder(model, with_weights=True)
    network: Any = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
    media = decode(clip, MediaRequest(True, None, frames, 10**6), load_adapter(model), MediaLimits())
    pixels = torch.cat([torch.from_numpy(piece.pixels) for piece in media.pieces])
    metadata = VideoMetadata(
        round(1000 * media.duration),
        1000,
        duration=media.duration,
        frames_indices=[round(1000 * t) for t in media.timestamps],
    )
    processor = AutoProcessor.from_pretrained(folder)
    messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": _QUESTIONS[0]}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = processor(
        text=[text], videos=[pixels], video_metadata=[metadata], do_sample_frames=False, return_tensors="pt"
    )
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
    model, totals = find_model(read_config(config), None, needs_vision=True), defaultdict[str, Counter[str]](Counter)
    with Engine.from_config(config, model.name) as engine:
        for path in clips:
            clip, video = path.read_bytes(), {"max_frames": frames}
            ask(engine, clip, _QUESTIONS[0], video={"max_frames": 1}, max_tokens=1)  # starts the decoding process
            for mode in cold or ["auto"]:
                fields = {"prompt_cache_key": uuid.uuid4().hex, "max_tokens": max_tokens}
                reply, first, rest = ask(engine, clip, _QUESTIONS[0], speculation=mode, video=video, **fields)
                print(
                    f"{path.name}, {mode}: first token {first:.2f} s, whole {first + rest:.2f} s, {reply.usage}",
                    flush=True,
                )
            for dtype in transformers or ():
                tokens, seconds = transformers_seconds(model.verifier.model, clip, frames, dtype)
                print(
                    f"{path.name}, transformers in {dtype}: first token {seconds:.2f} s, {tokens} prompt tokens",
                    flush=True,
                )
            for question in _QUESTIONS:
                texts = set()
                for name in side or _SIDES:
                    extras, pruning = _SIDES[name]
                    before = _draft_steps(engine)
                    reply, first, rest = ask(engine, clip, question, video=video | pruning, **fields | extras)
                    totals[name].update(_draft_steps(engine) - before)
                    assert reply.specdec
                    counts: Any = {"tokens": len(reply.token_ids) - 1, "seconds": rest, "first": first, "requests": 1}
                    counts |= {"right": reply.specdec.accepted_tokens, "drafted": reply.specdec.drafted_tokens}
                    totals[name].update(counts, passes=reply.specdec.verifier_passes - 1)
                    texts.add(reply.text)
                if len(texts) > 1:
                    raise SystemExit(f"the replies to {question!r} differ: {texts}")

    print(f"{'with the clip cached':22} first s   tok/s  tokens/pass  ms/draft step  drafts right  tokens")
    for name, t in totals.items():
        speeds = f"{t['tokens'] / t['seconds']:7.2f} {t['tokens'] / t['passes']:12.2f}"
        costs = f"{1000 * t['step seconds'] / max(t['steps'], 1):14.1f} {t['right'] / max(t['drafted'], 1):13.3f}"
        print(f"{name:22} {t['first'] / t['requests']:7.2f} {speeds} {costs} {t['tokens']:7}")


if __name__ == "__main__":
    typer.run(main)
