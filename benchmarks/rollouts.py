"""The rollouts of examples/policy_gradient.py: their speed with and without drafting, and their logprobs' error.

Run as `python -m benchmarks.rollouts`. Each step samples the same replies both ways, and then learns from them.
"""

import gc
import time
from collections import Counter

import torch
import typer
from transformers import AutoModelForCausalLM

from examples.policy_gradient import LEARNING_RATE, MODEL, PROMPTS, learn, rounded_weights, sample
from specdec import Engine
from specdec.precision import Precision


def main(
    steps: int = 5,
    prompts: int = 4,
    group_size: int = 8,
    max_tokens: int = 48,
    model: str = MODEL,
    precision: Precision = Precision.BF16,
    drafter: str | None = None,
) -> None:
    trained = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    optimizer = torch.optim.Adam(trained.parameters(), LEARNING_RATE, fused=True)
    seconds = {"off": 0.0, "auto": 0.0}
    sources = Counter[str]()
    gaps = []
    with Engine(model, drafter, precision=precision) as engine:
        gc.freeze()  # or one full collection of the libraries' objects would decide which side wins
        for step in range(steps):
            engine.update_weights(rounded_weights(trained).items())
            fields = {"n": group_size, "max_tokens": max_tokens, "seed": step, "token_origins": True}
            groups = {}
            for mode in sorted(seconds, reverse=step % 2 == 0):  # they take turns to go first, and share no prefix
                started = time.perf_counter()
                groups[mode] = sample(engine, PROMPTS[:prompts], speculation=mode, prompt_cache_key=mode, **fields)
                seconds[mode] += time.perf_counter() - started
            plain, drafted = ([reply for group in groups[mode] for reply in group] for mode in seconds)
            if [reply.logprobs for reply in plain] != [reply.logprobs for reply in drafted]:
                raise SystemExit(f"step {step}: drafting changed a reply")
            sources.update(origin.source for reply in drafted for origin in reply.token_origins)
            gaps.append(learn(trained, optimizer, groups["auto"]))

    speeds = ", ".join(f"{sources.total() / each:.1f} with {mode}" for mode, each in seconds.items())
    print(f"tokens a second: {speeds}, a ratio of {seconds['off'] / seconds['auto']:.2f}")
    print("tokens by source:", ", ".join(f"{count} {source}" for source, count in sources.most_common()))
    print(f"logprobs' distance from the trainer's: mean {torch.cat(gaps).mean():.2g}, most {torch.cat(gaps).max():.2g}")


if __name__ == "__main__":
    typer.run(main)
