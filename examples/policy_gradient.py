"""Teaches SmolLM2-135M to avoid the letter e: specdec samples groups of replies, and PyTorch learns from them.

Run as `python examples/policy_gradient.py`. On one machine every run ends with the same weights, with drafting or not.
"""

from typing import Any

import torch
import typer
from torch.func import functional_call
from transformers import AutoModelForCausalLM

from specdec import Engine, Reply

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Describe a cat.", "Why is the sky blue?", "How do I boil an egg?", "Tell me about Rome."]
LEARNING_RATE = 2e-4


def reward(reply: Reply) -> float:
    words = reply.text.lower().split()
    return sum("e" not in word for word in words) / max(len(words), 1)


def sample(engine: Engine, prompts: list[str], **fields: Any) -> list[list[Reply]]:
    """A group of replies to each prompt. At temperature 1 they come from the distribution that their logprobs give."""
    groups = []
    for reply in engine.generate_many(prompts, temperature=1, logprobs=True, return_token_ids=True, **fields):
        if isinstance(reply, Exception):
            raise reply
        groups.append(reply.choices or [reply])
    return groups


def rounded_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Both sides compute with these. Only the optimiser sees fp32, in which its small steps add up."""
    return {name: weight.bfloat16() for name, weight in model.named_parameters()}


def trainers_logprobs(model: torch.nn.Module, group: list[Reply]) -> list[torch.Tensor]:
    """Of each reply's tokens. Padding follows them, so it needs no mask."""
    rows = [torch.tensor(reply.prompt_token_ids + reply.token_ids) for reply in group]
    token_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    targets = token_ids[:, len(group[0].prompt_token_ids) :]
    weights = {name: weight.float() for name, weight in rounded_weights(model).items()}
    logits = functional_call(model, weights, token_ids[:, :-1], {"logits_to_keep": targets.shape[1]}).logits
    logprobs = logits.log_softmax(2).gather(2, targets[..., None])[..., 0]
    return [row[: len(reply.token_ids)] for row, reply in zip(logprobs, group, strict=True)]


def learn(model: torch.nn.Module, optimizer: torch.optim.Optimizer, groups: list[list[Reply]]) -> torch.Tensor:
    """One step towards the better replies of each group. Returns how far apart each token's two logprobs were."""
    gaps = []
    for group in groups:
        rewards = torch.tensor([reward(reply) for reply in group])
        losses = []
        for reply, ours, advantage in zip(
            group, trainers_logprobs(model, group), rewards - rewards.mean(), strict=True
        ):
            gap = ours - torch.tensor([entry.logprob for entry in reply.logprobs])
            losses.append(-advantage * gap.exp().mean())  # the ratio makes up for what still differs
            gaps.append(gap.detach().abs())
        torch.stack(losses).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return torch.cat(gaps)


def main(
    steps: int = 5, prompts: int = 4, group_size: int = 8, max_tokens: int = 48, speculation: str = "auto"
) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    with Engine(MODEL, speculation=speculation) as engine:
        for step in range(steps):
            groups = sample(engine, PROMPTS[:prompts], n=group_size, max_tokens=max_tokens, seed=step)
            gaps = learn(model, optimizer, groups)
            engine.update_weights(rounded_weights(model).items())
            rewards = torch.tensor([reward(reply) for group in groups for reply in group])
            print(f"step {step}: reward {rewards.mean():.3f}, logprobs {gaps.mean():.4f} apart", end=", ")
            print(f"weights {engine.model_digest}")


if __name__ == "__main__":
    typer.run(main)
