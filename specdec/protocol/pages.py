"""The KV cache's unit, and the hash under which a page is shared."""

import hashlib
from array import array

import numpy as np

from specdec.protocol.requests import Prompt

PAGE_SIZE = 16


def pages_for(num_tokens: int) -> int:
    return (num_tokens + PAGE_SIZE - 1) // PAGE_SIZE


def page_hash(prompt: Prompt, token_ids: list[int], start: int, previous_hash: bytes) -> bytes:
    """Names all that decides the keys and values of these tokens, which begin at `start`."""
    digest = hashlib.blake2b(previous_hash + array("i", [len(token_ids), *token_ids]), digest_size=16)
    if not prompt.encoder_inputs:
        return digest.digest()
    stop = start + len(token_ids)
    positions = prompt.original_positions(np.arange(start, stop))
    indices = prompt.inputs_within(positions[0], positions[-1] + 1)
    for index in indices:
        digest.update(prompt.encoder_inputs[index].content.digest)
    if indices:
        digest.update(positions.tobytes())
        axes = prompt.axes_at(np.arange(start, stop))
        digest.update(b"" if axes is None else axes.tobytes())
    return digest.digest()


def prompt_page_hashes(prompt: Prompt) -> list[bytes]:
    """Of its full pages."""
    if prompt.cache_key is None:
        return []
    hashes = [prompt.cache_key]
    for start in range(0, len(prompt) - PAGE_SIZE + 1, PAGE_SIZE):
        hashes.append(page_hash(prompt, prompt.token_ids[start : start + PAGE_SIZE], start, hashes[-1]))
    return hashes[1:]
