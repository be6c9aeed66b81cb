"""Does the work that takes a model the most memory beside its weights and its KV cache, so that it can be measured."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.kernels.interface import Kernels
from specdec.models.cache_layout import CacheLayout
from specdec.models.decoder import Decoder
from specdec.models.kv_cache import KVCache
from specdec.models.segments import Segment, run_segments
from specdec.models.weights import Weights

if TYPE_CHECKING:
    from specdec.runtime.vision import Vision

# While the ranks' parts are joined. Or the logits, their copy for logprobs, and what sampling works in.
# The graphs keep two more for good.
_COPIES_OF_LOGITS = 5


def warm_up(
    architecture: Architecture,
    weights: Weights,
    kernels: Kernels,
    layout: CacheLayout,
    rows: int,
    vision: "Vision | None",
) -> tuple[Decoder, Tensor]:
    """One rank alone, whose results mean nothing. It returns what would stay in memory between passes."""
    cache = KVCache(layout, layout.sizes(rows, 1, rows), kernels)
    decoder = Decoder(architecture, weights, kernels, cache, max_rows=rows, max_sequences=1, context_length=rows)
    # For each running sequence's tokens, n-grams and penalties' counts. There are never more of those than rows.
    counts = torch.empty(rows, architecture.vocab_size + 1, device=kernels.device)
    if vision:
        vision.warm_up()
    logits = decoder.logits(run_segments(decoder, [0] * rows, [Segment(np.arange(rows, dtype=np.int32), range(rows))]))
    kernels.top_tokens(logits, kernels.greedy(rows))
    torch.empty(_COPIES_OF_LOGITS - 1, rows, architecture.vocab_size, device=kernels.device)
    return decoder, counts
