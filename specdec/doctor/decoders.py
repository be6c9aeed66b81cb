"""A decoder on random weights, with nothing of the engine around it."""

from collections.abc import Sequence

from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.doctor.random_weights import RandomWeights
from specdec.kernels.interface import Kernels
from specdec.models.cache_layout import CacheLayout
from specdec.models.decoder import Decoder
from specdec.models.kv_cache import KVCache
from specdec.models.segments import Segment, run_segments
from specdec.models.weights import load_weights
from specdec.parallel.sharding import WHOLE
from specdec.precision import Precision


def random_decoder(
    kernels: Kernels,
    architecture: Architecture,
    precision: Precision,
    rows: int,
    slots: int,
    *,
    has_biases: bool = True,
) -> Decoder:
    source = RandomWeights(architecture if has_biases else None, kernels.device)
    weights = load_weights(source, architecture, kernels, precision)
    layout = CacheLayout.of(architecture, WHOLE, precision)
    cache = KVCache(layout, layout.sizes(slots, 2, rows), kernels)
    return Decoder(architecture, weights, kernels, cache, max_rows=rows, max_sequences=2, context_length=slots)


def logits_of(decoder: Decoder, token_ids: Sequence[int], *segments: Segment) -> Tensor:
    return decoder.logits(run_segments(decoder, token_ids, segments))
