"""How far a precision's, an int8 cache's or a quantised checkpoint's predictions lie from bf16's.

Run as `python -m benchmarks.quality MODEL`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from torch import Tensor

from specdec.bench.prompts import BUILT_IN, by_category, read_prompts
from specdec.config import ModelConfig
from specdec.engine.engine import Engine
from specdec.models.segments import Segment, run_segments
from specdec.plan.checks import read_architectures
from specdec.precision import CachePrecision, Precision
from specdec.text.tokenizer import ModelTokenizer
from specdec.worker.loading import load_verifier

# The logits of the last `count` of these tokens.
Predictor = Callable[[list[int], int], Tensor]


def our_predictor(
    model: str, precision: Precision | None, max_length: int, cache: CachePrecision = "bf16"
) -> Predictor:
    worker = {"model": model, "precision": precision, "cache_precision": cache, "cache_tokens": max(max_length, 16)}
    config = ModelConfig.parse({"name": model, "verifier": worker, "max_rows": max_length})
    decoder = load_verifier(config, read_architectures(config)).runner.decoder

    def predict(token_ids: list[int], count: int) -> Tensor:
        segment = Segment(np.arange(len(token_ids), dtype=np.int32), range(len(token_ids)))
        hidden = run_segments(decoder, token_ids, [segment])
        return decoder.logits(hidden[-count:]).cpu()

    return predict


def main(
    model: str,
    precision: Annotated[
        list[Precision] | None, typer.Option(help="By default w4a8, unless something else is scored.")
    ] = None,
    prompts: Path = BUILT_IN,
    per_category: int = 2,
    max_tokens: int = 96,
    checkpoint: Annotated[list[str] | None, typer.Option(help="A quantised copy, such as a GGUF file.")] = None,
    int8_cache: Annotated[bool, typer.Option(help="Scores bf16 with `cache_precision: int8`.")] = False,
) -> None:
    """Scores bf16's own greedy replies."""
    tokenizer = ModelTokenizer(model)
    groups = by_category(read_prompts(prompts), per_category).values()
    questions = [tokenizer.encode_chat([{"role": "user", "content": p.text}]) for group in groups for p in group]
    with Engine(model) as engine:
        requests = [{"prompt_token_ids": ids, "temperature": 0, "max_tokens": max_tokens} for ids in questions]
        texts = []
        for question, reply in zip(questions, engine.generate_many(requests), strict=True):
            if isinstance(reply, Exception):
                raise reply
            texts.append((question + reply.token_ids[:-1], len(reply.token_ids)))
    max_length = max(len(token_ids) for token_ids, _ in texts)

    def logprobs(predict: Predictor) -> Tensor:
        return torch.cat([predict(*text) for text in texts]).log_softmax(1)

    def report(name: str, predicted: Tensor) -> None:
        divergence = (expected.exp() * (expected - predicted)).sum(1).mean()
        agreement = (expected.argmax(1) == predicted.argmax(1)).float().mean()
        print(f"{name:10} KL {divergence:.5f}  same top token {agreement:.3f}  over {len(expected)} tokens", flush=True)

    expected = logprobs(our_predictor(model, Precision.BF16, max_length))
    for choice in precision or ([] if checkpoint or int8_cache else [Precision.W4A8]):
        report(choice, logprobs(our_predictor(model, choice, max_length)))
    if int8_cache:
        report("int8 cache", logprobs(our_predictor(model, Precision.BF16, max_length, "int8")))
    for copy in checkpoint or ():
        report(copy, logprobs(our_predictor(copy, None, max_length)))


if __name__ == "__main__":
    typer.run(main)
