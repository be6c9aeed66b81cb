"""Builds workers from a model's config. Every rank of a group builds the same one; rank 0 then drives it."""

import logging
from functools import partial

import torch

from specdec.architectures.architecture import Architecture
from specdec.checkpoints.digests import unchanged
from specdec.config import ModelConfig, WorkerConfig
from specdec.errors import ConfigError
from specdec.kernels.formats import INT8, SPLIT_INT8
from specdec.kernels.interface import Kernels
from specdec.kernels.selection import create_kernels
from specdec.models.kv_cache import KVCache
from specdec.parallel.group import RankGroup
from specdec.protocol.changes import ModelState
from specdec.protocol.fingerprint import fingerprint, software
from specdec.runtime.drafters import DraftRunner, SelfDraftRunner
from specdec.runtime.pages import PageAllocator
from specdec.text.description import describe_model
from specdec.worker.cache_sizes import affordable_sequences, affordable_tokens
from specdec.worker.drafter import Drafter
from specdec.worker.loaded_head import LoadedHead
from specdec.worker.loaded_model import Architectures, LoadedModel, Room
from specdec.worker.updater import Updater
from specdec.worker.verifier import Verifier
from specdec.worker.warm_up import warm_up

logger = logging.getLogger("specdec")

_PLAIN = ModelState()


def worker_kernels(settings: WorkerConfig, rank: int = 0) -> Kernels:
    """Unless they span nodes, a group's ranks divide the cores."""
    sharing = 1 if settings.spans_nodes else settings.tensor_parallel
    return create_kernels(settings.device, settings.threads, settings.instruction_set, rank % sharing, sharing)


def load_verifier(
    config: ModelConfig,
    architectures: Architectures,
    memory_share: float = 1,
    kernels: Kernels | None = None,
    group: RankGroup | None = None,
    state: ModelState = _PLAIN,
) -> Verifier:
    """`memory_share` is this rank's part of the device's default budget for KV caches.

    It starts from what the `state`'s paths hold now. Whether that is still right is for the router to see.
    """
    kernels = kernels or worker_kernels(config.verifier)
    drafter = config.drafter_at("colocated")
    self_precision = drafter.precision if drafter and drafter.is_self else None
    weights = state.weights.path if state.weights else None
    with unchanged(None if group and group.rank else weights or config.verifier.base):
        model = LoadedModel.load(config.verifier, architectures, kernels, group, self_precision, weights)
        return verifier_of(model, config, architectures, memory_share, state)


def verifier_of(
    model: LoadedModel,
    config: ModelConfig,
    architectures: Architectures,
    memory_share: float = 1,
    state: ModelState = _PLAIN,
) -> Verifier:
    """With its adapters, its caches, and any colocated drafter."""
    drafter = config.drafter_at("colocated")
    is_leader = not model.group or model.group.rank == 0
    draft_runner: DraftRunner | None = None
    updater = Updater(model)
    updater.start_with(state.adapters.values())  # before the caches take what memory is left
    if drafter and drafter.is_self:
        updater.drafts_with = drafter.precision
        weights = model.drafting_weights(drafter.precision)
        [room] = _rooms(config, [model], model.architecture, memory_share)
        runner = model.verifier(config, room)
        draft_runner = SelfDraftRunner(
            model.decoder(config, weights, room, runner.decoder.workspace.slot_lists), runner
        )
    else:
        has_drafter = drafter and (drafter.tensor_parallel > 1 or is_leader)
        models = [model, _load_colocated(drafter, architectures, model)] if drafter and has_drafter else [model]
        rooms = _rooms(config, models, model.architecture, memory_share)
        runner = model.verifier(config, rooms[0])
        if has_drafter:
            updater.drafts_with = models[1]
            draft_runner = models[1].drafter(config, rooms[1], model.architecture, runner)
    updater.runners = [runner, draft_runner] if draft_runner else [runner]
    return Verifier(
        runner,
        updater,
        model=config.verifier.checkpoint,
        fingerprint=_fingerprint(model),
        build=state.build,
        colocated_drafter=draft_runner,
    )


def load_drafter(
    config: ModelConfig,
    architectures: Architectures,
    memory_share: float = 1,
    kernels: Kernels | None = None,
    group: RankGroup | None = None,
) -> Drafter:
    assert config.drafter
    model = LoadedModel.load(config.drafter, architectures, kernels or worker_kernels(config.drafter), group)
    verifier = architectures[config.verifier.checkpoint]
    [room] = _rooms(config, [model], verifier, memory_share)
    return Drafter(model.drafter(config, room, verifier, None))


def _load_colocated(drafter: WorkerConfig, architectures: Architectures, verifier: LoadedModel) -> LoadedModel:
    architecture = architectures[drafter.checkpoint]
    if architecture.head:
        return LoadedHead(drafter, architecture, verifier)
    group = verifier.group if drafter.tensor_parallel > 1 else None
    return LoadedModel.load(drafter, architectures, verifier.kernels, group)


def _arithmetic(model: LoadedModel) -> tuple[str, int]:
    """The matrices' formats, and the fewest ranks that give these bits. Every rank calls it."""
    matrices = [matrix for matrix, _ in model.weights.matrices()]
    # A self-drafter has the verifier's bytes split, which changes no bit.
    kinds = [INT8 if matrix.format == SPLIT_INT8 else matrix.format for matrix in matrices]
    formats = fingerprint(kinds, [(matrix.activation_bits, matrix.is_rotated) for matrix in matrices])
    group = model.group
    if not group:
        return formats, 1
    own = fingerprint(formats, model.kernels.name, model.kernels.build)  # ranks may lie on unlike nodes
    number = int(own.removeprefix("fp_"), 16) >> 1
    departures = model.weights.departures
    if group.least(int(group.least(number) == number and not departures)):
        return formats, 1
    if group.rank == 0:
        reason = min(departures, default="its ranks have different formats or kernels")
        logger.info("%s has a fingerprint of its own on %d ranks: %s", model.settings.model, group.size, reason)
    return formats, group.size


def _fingerprint(model: LoadedModel) -> str:
    """Names all but the weights that decides the bits of what follows a given prompt. Every rank calls it."""
    arithmetic = _arithmetic(model)
    if model.shard.rank:
        return ""
    description = describe_model(model.settings.checkpoint)
    return fingerprint(
        model.architecture,
        description.digest,
        description.input_shape,
        model.precision.value,
        model.tower_precision.value,
        model.settings.cache_precision,
        arithmetic,
        model.kernels.name,
        model.kernels.build,
        # PyTorch runs the penalties, the quantiser and much of a vision tower, on code that it picks by the processor.
        str(torch.__version__),
        torch.backends.cpu.get_cpu_capability(),
        software(),
    )


def _rooms(config: ModelConfig, models: list[LoadedModel], verifier: Architecture, memory_share: float) -> list[Room]:
    """For models that share a device. Their caches are sized from what the weights have left."""
    kernels = models[0].kernels
    group = models[0].group
    demands = [model.cache_demand(config, verifier) for model in models]

    def warm_up_all() -> None:
        decoders = []  # whose buffers add up
        for model, demand in zip(models, demands, strict=True):
            run = partial(warm_up, model.architecture, model.weights, kernels, demand.layout, model.max_rows(config))
            if not model.settings.cache_tokens:
                decoders.append(run(model.vision))
            if not model.settings.cache_tokens and model.sharing:
                decoders.append(run(None))  # its self-drafter's

    budget = int(kernels.cache_budget(warm_up_all) * memory_share)
    num_sequences = affordable_sequences(demands, budget, config.max_sequences)
    num_sequences = group.least(num_sequences) if group else num_sequences
    affordable = affordable_tokens(demands, budget, num_sequences)
    affordable = group.least(affordable) if group else affordable

    rooms = []
    for model, demand in zip(models, demands, strict=True):
        name = model.settings.model
        tokens = model.settings.cache_tokens or min(affordable, num_sequences * demand.context_length)
        if tokens < 2:
            raise ConfigError(f"{name}: the weights leave no memory for a KV cache")
        sizes = demand.layout.sizes(tokens, num_sequences, demand.max_rows)
        cache = KVCache(demand.layout, sizes, kernels)
        pages = PageAllocator(demand.layout, sizes, num_sequences)
        room = Room(cache, pages, min(demand.context_length, sizes.slots), num_sequences)
        rooms.append(room)
        summary = "loaded %s: a context of %d tokens, a cache of %d tokens, %d sequences at once"
        logger.info(summary, name, room.context_length, sizes.slots, num_sequences)
    return rooms
