"""Gumbel noise as a pure function of the seed, the output position and the token.

The drafter sees the verifier's noise, so it tends to draw the same token (Daliri et al., arXiv
2408.07978), and no random state exists for batching or speculation to disturb.
"""

import hashlib
import struct

import numpy as np


def noise_key(seed: int, position: int, choice: int = 0) -> int:
    """The 64-bit key of one output position of one of a request's choices."""
    counter = struct.pack("<QQQ", seed % 2**64, choice, position)
    return int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest(), "little")


def gumbel_noise(key: int, vocab_size: int) -> np.ndarray:
    """The fp32 noise of every token under one key. Each back end has its own copy of this function."""
    tokens = np.arange(vocab_size, dtype=np.uint32)
    bits = _mix(_mix(tokens ^ np.uint32(key % 2**32)) + np.uint32(key >> 32))
    uniform = ((bits >> 9).astype(np.float32) + np.float32(0.5)) * np.float32(2**-23)
    return -np.log(-np.log(uniform))


def _mix(x: np.ndarray) -> np.ndarray:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
