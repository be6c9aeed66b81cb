"""One rank's part of a checkpoint, from its tensors to a runner."""

import logging
import threading
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from specdec.architectures.architecture import Architecture, Sharing
from specdec.checkpoints.sources import open_tensors
from specdec.checkpoints.tensors import TensorSource
from specdec.checkpoints.towers import text_tensors
from specdec.config import DrafterConfig, ModelConfig, WorkerConfig
from specdec.kernels.interface import Kernels, Matrix
from specdec.models.adapters import Adapters
from specdec.models.cache_layout import CacheLayout
from specdec.models.decoder import Decoder
from specdec.models.kv_cache import KVCache
from specdec.models.sharded_decoder import ShardedDecoder
from specdec.models.weights import Weights, load_weights
from specdec.models.workspace import SlotLists
from specdec.parallel.group import RankGroup
from specdec.parallel.sharding import WHOLE, Shard
from specdec.precision import Precision
from specdec.runtime.drafters import DraftRunner
from specdec.runtime.pages import PageAllocator
from specdec.runtime.runner import ModelRunner
from specdec.runtime.table import SequenceTable
from specdec.runtime.translation import TranslatingRunner, match_tokens, token_texts
from specdec.worker.cache_sizes import CacheDemand

if TYPE_CHECKING:
    from specdec.models.vision.tower import VisionTower
    from specdec.runtime.vision import Vision

logger = logging.getLogger("specdec")

# By checkpoint. They are read once, since a text model's rank would spend longer importing transformers than loading.
Architectures = Mapping[str, Architecture]

# Ranks may be threads, and transformers changes global settings while it builds a model.
_ONE_TOWER_AT_A_TIME = threading.Lock()


class Room(NamedTuple):
    """What a model has been given of its device's memory."""

    cache: KVCache
    pages: PageAllocator
    context_length: int
    max_sequences: int


@dataclass
class LoadedModel:
    settings: WorkerConfig
    architecture: Architecture
    tensors: TensorSource
    kernels: Kernels
    group: RankGroup | None
    sharing: Sharing | None  # with its self-drafter

    @classmethod
    def load(
        cls,
        settings: WorkerConfig,
        architectures: Architectures,
        kernels: Kernels,
        group: RankGroup | None,
        self_drafter: Precision | None = None,
        weights: str | None = None,
    ) -> "LoadedModel":
        """`weights` stand in for the checkpoint's own."""
        architecture = architectures[settings.checkpoint]
        sharing = architecture.sharing(settings.precision, self_drafter) if self_drafter else None
        tensors = open_tensors(weights or settings.checkpoint, architecture, settings.adapter)
        return cls(settings, architecture, tensors, kernels, group, sharing)

    def __post_init__(self) -> None:
        self.precision = self.architecture.precision(self.settings.precision)
        self.tower_precision = self.settings.precision_of_tower(self.precision)
        self.shard = Shard(self.group.rank, self.group.size) if self.group else WHOLE
        self._fixed_matrices: dict[str, Matrix] = {}
        self.weights = self._read(self.architecture, self.precision)
        self.vision = self._load_vision() if self.architecture.vision_family else None

    def with_tensors(self, tensors: TensorSource, kernels: Kernels) -> "LoadedModel":
        """A copy whose decoder has been loaded from these."""
        other = copy(self)
        other.tensors, other.kernels, other._fixed_matrices = tensors, kernels, {}
        other.weights = other._read(self.architecture, self.precision)
        return other

    def load_tower(self, tensors: TensorSource) -> "VisionTower":
        # Imported here: transformers' vision code takes seconds, which a text model need not wait.
        from specdec.models.vision.tower import load_tower

        with _ONE_TOWER_AT_A_TIME:
            return load_tower(self.settings.checkpoint, tensors, self.kernels, self.tower_precision)

    @cached_property
    def adapters(self) -> Adapters:
        dtype = torch.float32 if self.precision is Precision.FP32 else torch.bfloat16
        return Adapters(self.architecture, self.weights.pieces(), self.kernels, dtype)

    def drafting_weights(self, precision: Precision) -> Weights:
        if self.sharing is not Sharing.OWN_COPY:
            weights = self.weights.for_drafting(precision)
            weights.tune(self.kernels)
            return weights
        # As if the checkpoint were dense, so that quantised matrices are rounded anew too.
        return self._read(replace(self.architecture, quantization=None), precision)

    def max_rows(self, config: ModelConfig) -> int:
        return config.max_rows or self.kernels.default_max_rows

    def cache_demand(self, config: ModelConfig, verifier: Architecture) -> CacheDemand:
        layout = CacheLayout.of(self.architecture, self.shard, self.precision, self.settings.cache_precision)
        context_length = min(self.architecture.context_length, config.context_length or verifier.context_length)
        max_rows = self.max_rows(config) + self.architecture.max_image_tokens
        return CacheDemand(layout, max_rows, context_length, self.kernels.cache_width)

    def decoder(self, config: ModelConfig, weights: Weights, room: Room, lists: SlotLists | None = None) -> Decoder:
        build = partial(ShardedDecoder, self.group) if self.group else Decoder
        adapters = None if isinstance(self.settings, DrafterConfig) else self.adapters  # a self-drafter has them too
        sizes = self._sizes(config, room)
        return build(self.architecture, weights, self.kernels, room.cache, **sizes, slot_lists=lists, adapters=adapters)

    def verifier(self, config: ModelConfig, room: Room) -> ModelRunner:
        decoder = self.decoder(config, self.weights, room)
        table = SequenceTable(decoder, self.architecture.vocab_size, room.context_length, verifies=True)
        return ModelRunner(decoder, room.pages, table, self.vision)

    def drafter(
        self, config: ModelConfig, room: Room, verifier: Architecture, beside: ModelRunner | None
    ) -> DraftRunner:
        """`beside` is the verifier's, for a drafter on its device."""
        decoder = self.decoder(config, self.weights, room)
        context_length = config.context_length or verifier.context_length
        table = beside.table if beside else SequenceTable(decoder, verifier.vocab_size, context_length, verifies=False)
        if isinstance(self.settings, DrafterConfig) and self.settings.translate_tokens:
            verifier_texts = token_texts(config.verifier.checkpoint, verifier.vocab_size)
            own_texts = token_texts(self.settings.checkpoint, self.architecture.vocab_size)
            return TranslatingRunner(match_tokens(verifier_texts, own_texts), decoder, room.pages, table)
        return DraftRunner(decoder, room.pages, table, self.vision)

    def _sizes(self, config: ModelConfig, room: Room) -> dict[str, int]:
        return {
            "max_rows": self.max_rows(config),
            "max_sequences": room.max_sequences,
            "context_length": room.context_length,
        }

    def _read(self, architecture: Architecture, precision: Precision) -> Weights:
        logger.info("loading %s in %s on %s", self.tensors.name, architecture.label(precision), self.kernels.name)
        return load_weights(
            text_tensors(self.tensors, architecture),
            architecture,
            self.kernels,
            precision,
            self.shard,
            self._fixed_matrices,
            splits_bytes=self.sharing is Sharing.HIGH_NIBBLES,
        )

    def _load_vision(self) -> "Vision":
        from specdec.runtime.vision import Vision

        return Vision(self.load_tower(self.tensors), self.kernels, self.architecture.visual_width, self.group)
