"""Whole video requests, from sending the clip to the last token. Give each side the machine to itself.

Run as `python -m benchmarks.clips COMMAND`.
"""

import base64
import io
import time
import uuid
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import httpx
import torch
import typer
from PIL import Image
from torch import Tensor

from benchmarks.video import QUESTIONS, read_clip, transformers_inputs, transformers_model
from specdec.config import ModelConfig
from specdec.plan.checks import read_architectures
from specdec.protocol.requests import DraftSettings, PlacedInput, Prompt, Sampling, TokenizedRequest
from specdec.protocol.steps import NewSequence, Step
from specdec.text.tokenizer import ModelTokenizer
from specdec.video.prompt import PromptBuilder
from specdec.worker.loading import load_verifier
from specdec.worker.verifier import Verifier

_SHORT_QUESTIONS = (
    "Is there a person in the video? Answer yes or no.",
    "Does the camera move? Answer yes or no.",
    "Is this indoors? Answer yes or no.",
    "Does anything fall over? Answer yes or no.",
    "Is there an animal in the video? Answer yes or no.",
    "Is anything picked up? Answer yes or no.",
    "What is the main object? Answer in one word.",
    "What colour is the background? Answer in one word.",
    "How many objects are there at the start? Answer with a number.",
    "How many objects are there at the end? Answer with a number.",
    "What is the main object made of? Answer in one word.",
    "What moves in the video? Answer in one word.",
)

app = typer.Typer(help=__doc__)


@app.command()
def server(
    url: str,
    clips: list[Path],
    name: Annotated[list[str], typer.Option(help="A served model. Several take turns.")],
    frames: int = 16,
    max_tokens: int = 128,
    skip_static: Annotated[float | None, typer.Option(help="Time it too, and compare its short answers.")] = None,
    as_images: Annotated[str | None, typer.Option(help="For llama.cpp: send this model's frames as images.")] = None,
) -> None:
    """Times a running server, with nothing cached."""
    thresholds = [None, skip_static] if skip_static else [None]
    sides = [(model, skipping) for model in name for skipping in thresholds]
    with httpx.Client(base_url=url, timeout=None) as http:

        def ask(model: str, media: list[Any], question: str, tokens: int, **fields: Any) -> Any:
            messages = [{"role": "user", "content": [*media, {"type": "text", "text": question}]}]
            body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": tokens, **fields}
            return http.post("/v1/chat/completions", json=body).raise_for_status().json()

        def settings(count: int, skipping: float | None) -> dict[str, Any]:
            if as_images:
                return {"cache_prompt": False}
            return {"video": {"max_frames": count, "skip_static": skipping}, "prompt_cache_key": uuid.uuid4().hex}

        for model in name:  # so that no start-up is timed
            ask(model, _parts(clips[0], 1, as_images), QUESTIONS[0], 8, **settings(1, None))
        for clip in clips:
            media = _parts(clip, frames, as_images)
            answers = {}
            for model, skipping in sides:
                fields = settings(frames, skipping)
                started = time.perf_counter()
                usage = ask(model, media, QUESTIONS[0], max_tokens, ignore_eos=True, **fields)["usage"]
                seconds = time.perf_counter() - started
                tokens = f"{usage['prompt_tokens']} + {usage['completion_tokens']} tokens"
                print(f"{clip.name}, {model}, skip_static {skipping}: {seconds:.1f} s, {tokens}", flush=True)
                replies = [ask(model, media, each, 8, **fields) for each in _SHORT_QUESTIONS if skip_static]
                answers[skipping] = [reply["choices"][0]["message"]["content"] for reply in replies]
                if skipping:
                    pairs = list(zip(answers[None], answers[skipping], strict=True))
                    differing = [(whole, skipped) for whole, skipped in pairs if whole != skipped]
                    print(f"  {len(pairs) - len(differing)} of {len(pairs)} answers agree; the others: {differing}")


@app.command()
def transformers(
    model: str, clips: list[Path], frames: int = 16, max_tokens: int = 128, dtype: str = "bfloat16"
) -> None:
    """Times `generate` with SDPA, on frames that our decoder has read."""
    network = transformers_model(model, dtype)
    for clip, count, tokens in [(clips[0], 1, 8), *((clip, frames, max_tokens) for clip in clips)]:
        started = time.perf_counter()
        inputs = transformers_inputs(model, clip.read_bytes(), count).to(getattr(torch, dtype))
        network.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        seconds = time.perf_counter() - started
        print(f"{clip.name}, {count} frames: {seconds:.1f} s, {inputs['input_ids'].shape[1]} + {tokens} tokens")


@app.command()
def tower(model: str, clips: list[Path], frames: int = 16, max_tokens: int = 128) -> None:
    """How far an 8-bit tower moves the predictions, along bf16's own greedy reply."""
    tokenizer = ModelTokenizer(model)
    builder = PromptBuilder(model, tokenizer)
    verifiers = [_verifier(model, precision) for precision in ("bf16", "w8a8")]
    chat = tokenizer.escape_chat(
        [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTIONS[0]}]}]
    )
    rows: list[list[Tensor]] = [[], []]
    for clip in clips:
        built = builder.build(chat, [read_clip(model, clip.read_bytes(), frames)])
        inputs = [PlacedInput(*placed) for placed in built.encoder_inputs]
        prompt = Prompt(built.token_ids, b"one", inputs, built.positions)
        reply: list[int] = []
        while len(reply) < max_tokens and not set(reply[-1:]) & tokenizer.end_token_ids:
            for verifier, own_rows in zip(verifiers, rows, strict=True):
                own_rows.append(_next_logits(verifier, prompt, reply))
            reply.append(int(rows[0][-1].argmax()))
    exact, rounded = (torch.cat(own_rows).log_softmax(1) for own_rows in rows)
    divergence = (exact.exp() * (exact - rounded)).sum(1).mean()
    agreement = (exact.argmax(1) == rounded.argmax(1)).float().mean()
    print(f"KL {divergence:.4f}  same top token {agreement:.3f}  over {len(exact)} tokens")


def _verifier(model: str, tower_precision: str) -> Verifier:
    config = ModelConfig.parse({"name": model, "verifier": {"model": model, "tower_precision": tower_precision}})
    return load_verifier(config, read_architectures(config))


def _next_logits(verifier: Verifier, prompt: Prompt, reply: list[int]) -> Tensor:
    """All but the last few tokens come from the prefix cache."""
    verifier.reset()
    request = TokenizedRequest(prompt, Sampling(), DraftSettings(), len(prompt) + len(reply) + 1)
    step = Step(admitted=[NewSequence(0, 0, request, output_token_ids=reply)], prefills={0: verifier.runner.max_rows})
    with patch.object(verifier.runner, "adjust") as adjust:
        while not adjust.called:
            verifier.step(step)
            step.admitted = []
    return adjust.call_args.args[0].cpu()


def _parts(clip: Path, frames: int, as_images: str | None) -> list[dict[str, Any]]:
    if not as_images:
        return [{"type": "video_url", "video_url": {"url": _data_url("video/mp4", clip.read_bytes())}}]
    parts = []
    for encoder_input in read_clip(as_images, clip.read_bytes(), frames).encoder_inputs:
        file = io.BytesIO()
        Image.fromarray(encoder_input.pixels[0].transpose(1, 2, 0)).save(file, "BMP")
        parts.append({"type": "image_url", "image_url": {"url": _data_url("image/bmp", file.getvalue())}})
    return parts


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


if __name__ == "__main__":
    app()
