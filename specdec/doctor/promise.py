"""The promise, bit for bit: of a decoder's logits, and of the engine's replies."""

import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import specdec
from specdec.checkpoints.configs import describe
from specdec.doctor.checks import Check, all_same, compare_bits
from specdec.doctor.decoders import logits_of, random_decoder
from specdec.doctor.random_weights import save_random_checkpoint
from specdec.doctor.sizes import Sizes
from specdec.kernels.interface import Kernels
from specdec.models.decoder import Decoder
from specdec.models.segments import Segment

_LAYERS = 2  # the second reads what the first one's attention wrote
_DEPTH = 2
_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "logit_bias": {3: 1.5}},
]


def check_logits(kernels: Kernels, sizes: Sizes) -> Iterator[Check]:
    """Plain decoding without graphs gives the logits that every other way must give."""
    whole = describe(sizes.model)
    length = sizes.prompt_length + _DEPTH
    shape = replace(whole, layers=whole.layers[:_LAYERS])
    token_ids = np.random.default_rng(0).integers(shape.vocab_size, size=length).tolist()
    for precision in sizes.precisions:
        build = partial(random_decoder, architecture=shape, precision=precision, rows=2 * length, slots=2 * length)
        if kernels.is_asynchronous:
            from specdec.kernels.cuda.backend import TritonKernels

            eager = build(TritonKernels(graphs=False))
            graphed = build(kernels)
            ways = {
                "chunks and a tree, without graphs": _speculate(eager, token_ids),
                "plain decoding, with graphs": _decode(graphed, token_ids),
                "chunks and a tree, with graphs": _speculate(graphed, token_ids),
            }
        else:
            eager = build(kernels)
            ways = {"chunks and a tree": _speculate(eager, token_ids)}
        expected = _decode(eager, token_ids)
        for way, logits in ways.items():
            yield compare_bits(f"logits in {precision}: {way}", zip(logits, expected, strict=True))


def _decode(decoder: Decoder, token_ids: list[int]) -> Tensor:
    """The prompt in one pass, and then a token at a time."""
    _spoil_cache(decoder)
    stem = len(token_ids) - _DEPTH
    borders = [0, *range(stem, len(token_ids) + 1)]
    return _run_chunks(decoder, token_ids, np.arange(len(token_ids)), borders)


def _speculate(decoder: Decoder, token_ids: list[int]) -> Tensor:
    """In scattered slots: the prompt in uneven chunks, then the rest as a tree's branch, beside another sequence."""
    _spoil_cache(decoder)
    stem = len(token_ids) - _DEPTH
    slots = np.random.default_rng(1).permutation(decoder.cache.sizes.slots)
    borders = sorted({0, stem // 50, stem // 10, stem // 3, stem // 2, stem})
    prompt_logits = _run_chunks(decoder, token_ids, slots, borders)
    tree = Segment(slots[: stem + 3], [stem, stem, stem + 1], [-1, -1, 1])
    other_sequence = Segment(slots[-1:], [0])
    tree_logits = logits_of(decoder, [0, 1, *token_ids[stem:]], other_sequence, tree)
    return torch.cat([prompt_logits, tree_logits[-_DEPTH:]])


def _run_chunks(decoder: Decoder, token_ids: list[int], slots: np.ndarray, borders: list[int]) -> Tensor:
    """The logits of a pass from each border to the next."""
    logits = []
    for start, stop in pairwise(borders):
        logits.append(logits_of(decoder, token_ids[start:stop], Segment(slots[:stop], range(start, stop))))
    return torch.cat(logits)


def check_replies(kernels: Kernels, sizes: Sizes) -> Iterator[Check]:
    """The drafter is the verifier in 8 bits, so even on random weights it is often right."""
    random = np.random.default_rng(0)
    requests = [
        {
            "prompt_token_ids": random.integers(sizes.engine_model.vocab_size, size=sizes.prompt_length).tolist(),
            "max_tokens": sizes.reply_length,
            "ignore_eos": True,
            "seed": seed,
            "logprobs": True,
            "top_logprobs": 2,
            **settings,
        }
        for seed, settings in enumerate(_SETTINGS * sizes.repeats)
    ]
    with tempfile.TemporaryDirectory() as folder:
        save_random_checkpoint(sizes.engine_model, Path(folder), kernels.device)
        model = {"model": folder, "cache_tokens": len(requests) * (sizes.prompt_length + sizes.reply_length + 32)}
        verifier = model | {"device": "cuda" if kernels.is_asynchronous else "cpu"}
        drafter = model | {"precision": "w8a8", "placement": "colocated"}
        with specdec.Engine(verifier, drafter, max_rows=sizes.max_rows) as engine:
            plain = [engine.generate(**request, speculation="off") for request in requests]
            batched = list(engine.generate_many(request | {"speculation": "drafter"} for request in requests))
            replies = [reply for reply in batched if isinstance(reply, specdec.Reply)]
            matches = [
                (a.token_ids, a.logprobs) == (b.token_ids, b.logprobs) for a, b in zip(plain, replies, strict=True)
            ]
            yield all_same("replies: plain and alone, drafted and in a batch", matches)
            accepted = sum(reply.specdec.accepted_tokens for reply in replies if reply.specdec)
            yield Check("replies: drafts are accepted", accepted > 0, f"{accepted} tokens")
            if kernels.device.type == "cuda":
                yield _check_waits(engine, requests[-1] | {"speculation": "drafter", "draft_tokens": 4})


def _check_waits(engine: "specdec.Engine", request: dict[str, Any]) -> Check:
    for _ in range(2):  # the first of each shape is captured, and a prompt that is cached takes other row counts
        engine.generate(**request)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            engine.generate(**request)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # Waiting for a round's reports is no such call, since it waits for their event and not for all that is launched.
    waits = sum("called a synchronizing" in str(warning.message) for warning in caught)
    return Check("the host never waits for the GPU to run dry", not waits, f"{waits} waits")


def _spoil_cache(decoder: Decoder) -> None:
    for group in decoder.cache.groups.values():
        group.fill_(torch.nan)
