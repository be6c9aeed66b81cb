"""A draft head beside the verifier's first rank."""

import logging
from dataclasses import replace

import torch

from specdec.architectures.architecture import Architecture
from specdec.checkpoints.towers import text_tensors
from specdec.config import ModelConfig, WorkerConfig
from specdec.kernels.round.structs import MAX_RUN
from specdec.models.aux_states import AuxStates
from specdec.models.heads.decoders import ContextWriter, FeedbackDecoder, HeadDecoder
from specdec.models.heads.weights import HeadWeights, Lender, load_head
from specdec.precision import Precision
from specdec.runtime.drafters import DraftRunner
from specdec.runtime.heads import BlockRunner, FeedbackRunner
from specdec.runtime.runner import ModelRunner
from specdec.worker.cache_sizes import CacheDemand
from specdec.worker.loaded_model import LoadedModel, Room

logger = logging.getLogger("specdec")


class LoadedHead(LoadedModel):
    weights: HeadWeights

    def __init__(self, settings: WorkerConfig, architecture: Architecture, verifier: LoadedModel) -> None:
        assert architecture.head
        self._spec = architecture.head
        self._dtype = torch.float32 if settings.precision is Precision.FP32 else torch.bfloat16
        of_text = text_tensors(verifier.tensors, verifier.architecture)
        is_whole = verifier.group is None
        self._lender = Lender(verifier.architecture, verifier.tensors, of_text, verifier.weights, is_whole)
        settings = settings.model_copy(update={"cache_tokens": self._cache_tokens(settings, verifier)})
        super().__init__(settings, architecture, verifier.tensors, verifier.kernels, group=None, sharing=None)

    def max_rows(self, config: ModelConfig) -> int:
        return max(super().max_rows(config), self._spec.block_size)

    def cache_demand(self, config: ModelConfig, verifier: Architecture) -> CacheDemand:
        feature_bytes = self.architecture.hidden_size * self._dtype.itemsize
        return replace(super().cache_demand(config, verifier), other_bytes_per_slot=feature_bytes)

    def drafter(
        self, config: ModelConfig, room: Room, verifier: Architecture, beside: ModelRunner | None
    ) -> DraftRunner:
        """Also has the verifier keep its auxiliary hidden states."""
        assert beside
        num_rows = beside.decoder.cache.sizes.slots + 1 + room.max_sequences * MAX_RUN
        features = torch.empty(num_rows, self.architecture.hidden_size, dtype=self._dtype, device=self.kernels.device)
        beside.decoder.aux_states = AuxStates(self.weights.aux_states, self.kernels, features)

        parts = self.architecture, self.weights, self.kernels, room.cache
        sizes = self._sizes(config, room)
        if self._spec.block_size:
            return BlockRunner(ContextWriter(*parts, **sizes), HeadDecoder(*parts, **sizes), room.pages, beside)
        return FeedbackRunner(FeedbackDecoder(*parts, **sizes), room.pages, beside)

    def _read(self, architecture: Architecture, precision: Precision) -> HeadWeights:
        logger.info("loading the %s head %s in %s", self._spec.kind, self.settings.checkpoint, precision)
        return load_head(self.settings.checkpoint, architecture, self.kernels, precision, self._lender)

    def _cache_tokens(self, settings: WorkerConfig, verifier: LoadedModel) -> int | None:
        """It holds no sequence that the verifier does not."""
        of_verifier = verifier.settings.cache_tokens
        return settings.cache_tokens or (of_verifier and of_verifier + self._spec.block_size)
