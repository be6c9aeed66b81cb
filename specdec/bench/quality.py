"""How far a precision's predictions lie from bf16's, beside llama.cpp's Q4_0 rule on the same tokens.

Run as `python -m specdec.bench.quality MODEL`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from torch import Tensor
from transformers import AutoModelForCausalLM

from specdec.bench.prompts import BUILT_IN, by_category, read_prompts
from specdec.config import ModelConfig
from specdec.engine.engine import Engine
from specdec.kernels.quantization import round_activations
from specdec.models.batch import Segment
from specdec.models.files import model_folder
from specdec.models.tokenizer import ModelTokenizer
from specdec.plan.checks import read_architectures
from specdec.precision import Precision
from specdec.worker.loading import load_verifier

# The logits of the last `count` of these tokens.
Predictor = Callable[[list[int], int], Tensor]


def our_predictor(model: str, precision: Precision, max_length: int) -> Predictor:
    worker = {"model": model, "precision": precision, "cache_tokens": max(max_length, 16)}
    config = ModelConfig.parse({"name": model, "verifier": worker, "max_rows": max_length})
    decoder = load_verifier(config, read_architectures(config)).runner.decoder

    def predict(token_ids: list[int], count: int) -> Tensor:
        segment = Segment(np.arange(len(token_ids), dtype=np.int32), range(len(token_ids)))
        hidden = decoder.forward(decoder.kernels.upload(np.array(token_ids, np.int32)), [segment])
        return decoder.logits(hidden[-count:]).cpu()

    return predict


def q4_0_predictor(model: str) -> Predictor:
    """transformers in fp32, with 4-bit weights in groups of 32, a 6-bit output layer and 8-bit activations."""
    network: Any = AutoModelForCausalLM.from_pretrained(model_folder(model, with_weights=True), dtype=torch.float32)
    network.requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear):
            bits, group_size = (6, 16) if layer is network.lm_head else (4, 32)
            for groups in layer.weight.view(-1, group_size).split(1 << 14):
                groups.copy_(_peak_to_lowest_code(groups, bits))
            layer.register_forward_pre_hook(_round_activations)
    return lambda token_ids, count: network(torch.tensor([token_ids]), logits_to_keep=count).logits[0]


def _round_activations(_: torch.nn.Module, arguments: tuple[Tensor]) -> Tensor:
    [rows] = arguments[0]  # a batch of one
    return round_activations(rows)[None]


def _peak_to_lowest_code(groups: Tensor, bits: int) -> Tensor:
    lowest = -(2 ** (bits - 1))
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / lowest
    return (groups / scales).nan_to_num().round().clamp(lowest, -lowest - 1) * scales.half()


def main(
    model: str,
    precision: Annotated[list[Precision] | None, typer.Option(help="By default w4a8.")] = None,
    prompts: Path = BUILT_IN,
    per_category: int = 2,
    max_tokens: int = 96,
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
        print(f"{name:10} KL {divergence:.4f}  same top token {agreement:.3f}  over {len(expected)} tokens", flush=True)

    expected = logprobs(our_predictor(model, Precision.BF16, max_length))
    for choice in precision or [Precision.W4A8]:
        report(choice, logprobs(our_predictor(model, choice, max_length)))
    report("Q4_0 rule", logprobs(q4_0_predictor(model)))


if __name__ == "__main__":
    typer.run(main)
