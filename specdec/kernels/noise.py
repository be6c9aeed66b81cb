"""Gumbel noise as a pure function of a key and the token.

round/tokens.h makes the key of the seed and the text so far. The drafter sees the verifier's noise, so it tends to
draw the same token (Daliri et al., arXiv 2408.07978). No random state exists for batching or speculation to disturb.
"""

import numpy as np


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
