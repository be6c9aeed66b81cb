"""Seeded kernel inputs, and how to run them on any back end."""

from dataclasses import replace

import numpy as np
import torch

from specdec.kernels.interface import Draw, Norm
from specdec.models.batch import Segment, flatten, view_batch
from specdec.models.weights import pack_matrix

ATTENTION_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}  # bf16 rounds queries and softmax weights too


def randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def run_linear(kernels, precision, x, outputs, *, fused=False, gated=False, activations=None):
    device, inputs = kernels.device, x.shape[1]
    weight = pack_matrix(kernels, [randn(1, outputs, inputs) / inputs**0.5], precision)
    weight = replace(weight, precision=activations or weight.precision)
    out = torch.ones(len(x), outputs // 2 if gated else outputs, device=device)
    extras = {"norm": Norm(randn(2, inputs).to(device), 1e-5), "bias": randn(3, outputs).to(device), "accumulate": True}
    kernels.linear(x.to(device), weight, out, gated=gated, **(extras if fused else {}))
    return out.cpu()


class AttentionProblem:
    """One cache layer. A token's query, key and value are a function of its id."""

    NUM_SLOTS = 700

    def __init__(self, kernels, heads, kv_heads, head_dim, dtype, qk_norm=False):
        self.kernels = kernels
        self.width = heads * head_dim
        self.qkv = randn(4, 256, (heads + 2 * kv_heads) * head_dim)
        self.cache = kernels.new_cache(1, kv_heads, self.NUM_SLOTS + 1, head_dim, dtype)[0].fill_(torch.nan)
        angles = randn(5, self.NUM_SLOTS, head_dim // 2)
        self.rotation = torch.cat([angles.cos(), angles.sin()], 1).to(kernels.device)
        names = ["query_norm", "key_norm"] if qk_norm else []
        self.norms = {name: Norm(randn(seed, head_dim).to(kernels.device), 1e-6) for seed, name in enumerate(names)}

    def slots(self, seed):
        return np.random.default_rng(seed).permutation(self.NUM_SLOTS).astype(np.int32)

    def run(self, token_ids, segments, padding=0):
        device, rows = self.kernels.device, len(token_ids) + padding
        batch = view_batch(torch.from_numpy(flatten(segments, rows, self.NUM_SLOTS)).to(device), rows)
        qkv, out = self.qkv[[*token_ids, *[0] * padding]].to(device), torch.empty(rows, self.width, device=device)
        self.kernels.attention(qkv, self.cache, batch, self.rotation, out, **self.norms)
        return out[: len(token_ids)].cpu()

    def run_chain(self, token_ids, slots, start=0):
        stop = start + len(token_ids)
        return self.run(token_ids, [Segment(slots[:stop], range(start, stop))])


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


def tree_segment(slots, stem, parents):
    positions = [stem + len(path_to(node, parents)) - 1 for node in range(len(parents))]
    return Segment(slots[: stem + len(parents)], positions, parents)


def mixed_draws(count):
    settings = [
        {},
        {"temperature": 1.0},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 1.5, "top_k": 5},
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.5, "min_p": 0.01},
        {"temperature": 1.0, "top_k": 10**6, "top_p": 1e-6},
    ]
    return [Draw(**settings[row % len(settings)], noise_key=row * 0x9E3779B97F4A7C15 % 2**64) for row in range(count)]
