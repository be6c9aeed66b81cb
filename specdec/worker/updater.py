"""Changes what a verifier holds, on all of its ranks or on none."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Any

from specdec.checkpoints.adapters import adapter_digest
from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.digests import unchanged
from specdec.checkpoints.files import TOKENIZER_FILES, model_folder
from specdec.checkpoints.given import GivenTensors
from specdec.checkpoints.sources import open_tensors
from specdec.checkpoints.tensors import TensorSource
from specdec.errors import ConfigError, SpecdecError
from specdec.kernels.machine import available_memory
from specdec.models.adapters import Adapter
from specdec.models.overwrite import Overwrite, staging
from specdec.precision import Precision
from specdec.protocol.changes import Change, Source
from specdec.runtime.runner import ModelRunner
from specdec.text.description import describe_model
from specdec.worker.loaded_head import LoadedHead
from specdec.worker.loaded_model import LoadedModel

if TYPE_CHECKING:
    from specdec.models.vision.tower import VisionTower

logger = logging.getLogger("specdec")


@dataclass
class _Staged:
    overwrite: Overwrite
    tower: "VisionTower | None"
    digest: str


class Updater:
    """Every rank has one. Only rank 0 reads all of the weights' bytes, so only it knows their digest."""

    # Once they have been made.
    runners: list[ModelRunner]  # the verifier's, and any colocated drafter's
    drafts_with: Precision | LoadedModel | None = None  # its own weights in a precision, or a model

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self.adapters: set[str] = set()
        self._group = model.group
        self._is_leader = not model.group or model.group.rank == 0
        self._description = describe_model(model.settings.checkpoint) if self._is_leader else None
        self._staged: _Staged | None = None
        self.is_torn = False  # whether a swap has failed half-way
        self.digest = model.tensors.digest() if self._is_leader else ""
        if self._group:
            self._group.enrol(self)

    def run(self, change: Change) -> Any:
        """Returns what the method does, or the error with which every rank has left things as they were."""
        with self._group.leading(self, "run", change) if self._group else nullcontext():
            try:
                return getattr(self, change.method)(*change.arguments)
            except SpecdecError as error:
                return ConfigError(str(error))  # whose traceback would hold what was loaded

    def start_with(self, adapters: Iterable[Source]) -> None:
        """Every rank calls it. One whose files have changed is left to the router, which keeps asking for it."""
        for source in adapters:
            try:
                self._together(partial(_check_adapter, source))
            except ConfigError:
                continue
            self.add_adapter(source)

    def add_adapter(self, source: Source) -> str:
        """Returns its digest."""
        adapters = self._model.adapters

        def read() -> Adapter:
            digest = _check_adapter(source)
            if (adapter := adapters.read(source.path)).digest != digest:
                raise ConfigError(f"{source.path} was written to while it was being loaded")
            return adapter

        adapter = self._together(read)
        if self._group and len(set(self._group.gather_text(adapter.digest))) > 1:
            raise ConfigError(f"the ranks found different files at {source.path}")
        adapters.add(adapter)
        self.adapters.add(adapter.digest)
        return adapter.digest

    def remove_adapter(self, digest: str) -> None:
        self._model.adapters.remove(digest)
        self.adapters.remove(digest)

    def check_weights(self, source: Source) -> None:
        """What shows without loading them, and so before any request has to wait."""

        def check() -> None:
            if self._is_leader and isinstance(source.path, str):
                self._check_small_files(source.path)
            tensors = self._open(source.path)
            if self._is_leader and source.digest and tensors.digest() != source.digest:
                raise _changed(source)
            self._check_memory()

        self._together(check)

    def stage_weights(self, source: Source) -> str:
        """Loads them beside the running ones, and returns their digest."""
        self._staged = None
        self._staged = staged = self._together(lambda: self._stage(source))
        return staged.digest

    def drop_staged(self) -> None:
        self._staged = None

    def swap_weights(self) -> None:
        """No sequence may be running."""
        staged, self._staged = self._staged, None
        assert staged
        keeps_programs = int(staged.overwrite.keeps_programs)
        if self._group:  # a capture runs the collectives once more
            keeps_programs = self._group.least(keeps_programs)
        self.is_torn = True
        staged.overwrite.apply()
        for runner in self.runners:
            runner.pages.forget_prefixes()
            if not keeps_programs:
                runner.forget_programs()
        if self._model.vision and staged.tower:
            self._model.vision.use(staged.tower)
        self.digest = staged.digest
        self.is_torn = False

    def _stage(self, source: Source) -> _Staged:
        model = self._model
        overwrite = Overwrite()
        with unchanged(source.path if isinstance(source.path, str) else None), ThreadPoolExecutor(1) as thread:
            tensors = self._open(source.path)
            digest = thread.submit(tensors.digest if self._is_leader else str)
            new = model.with_tensors(tensors, staging(model.kernels))
            overwrite.add(model.weights, new.weights)
            if isinstance(self.drafts_with, Precision):
                overwrite.add(self.runners[1].decoder.weights, new.drafting_weights(self.drafts_with))
            elif isinstance(head := self.drafts_with, LoadedHead):
                # A trainer's tensors lack the MTP layer. The old one then goes on drafting, which changes no token.
                with suppress(ConfigError):
                    overwrite.add(head.weights, LoadedHead(head.settings, head.architecture, new).weights)
            tower = model.load_tower(tensors) if model.vision else None
        if self._is_leader and source.digest not in (None, digest.result()):
            raise _changed(source)
        return _Staged(overwrite, tower, digest.result())

    def _open(self, path: str | GivenTensors) -> TensorSource:
        model = self._model
        if isinstance(path, str):
            return open_tensors(path, model.architecture, model.settings.adapter)
        given = path.named_as(model.tensors)
        return open_tensors(model.settings.checkpoint, model.architecture, model.settings.adapter, given)

    def _check_small_files(self, path: str) -> None:
        """Ingress and the caches were made for the running ones. What a folder lacks stays as it is."""
        assert self._description
        checkpoint = self._model.settings.model_copy(update={"model": path, "revision": None}).checkpoint
        folder = model_folder(checkpoint)
        if (folder / "config.json").is_file():
            _require_same(path, "config", self._description.architecture, read_architecture(checkpoint))
        if any((folder / name).is_file() for name in TOKENIZER_FILES):
            description = describe_model(checkpoint)
            _require_same(path, "tokenizer", self._description.tokenizer, description.tokenizer)
            _require_same(path, "generation config or processor", self._description, description)

    def _check_memory(self) -> None:
        """Or the system would end the process, and the old weights with it."""
        model = self._model
        tensors = {
            id(tensor): tensor.nbytes
            for runner in self.runners
            for matrix in (runner.decoder.weights.embedding, *(each for each, _ in runner.decoder.weights.matrices()))
            for tensor in matrix.tensors
        }
        needed = sum(tensors.values()) * (1 if model.settings.spans_nodes else model.shard.size)
        if needed > (available := available_memory()):
            raise ConfigError(
                f"the new weights need {needed / 2**30:.1f} GiB of the host's memory until they have replaced "
                f"the old ones, and {available / 2**30:.1f} GiB are free"
            )

    def _together(self, attempt: Callable[[], Any]) -> Any:
        """Raises on every rank if it fails on any, so they stay in step."""
        result, problem = None, ""
        try:
            result = attempt()
        except SpecdecError as error:
            problem = str(error)
        except Exception as error:
            logger.exception("a change of weights or adapters failed")
            problem = f"{type(error).__name__}: {error}"
        if problem := next(filter(None, self._group.gather_text(problem) if self._group else [problem]), ""):
            raise ConfigError(problem)
        return result


def _check_adapter(source: Source) -> str:
    digest = adapter_digest(source.path)
    if source.digest not in (None, digest):
        raise _changed(source)
    return digest


def _changed(source: Source) -> ConfigError:
    return ConfigError(f"{source.path} has changed since it was loaded")


def _require_same(path: str, part: str, running: Any, found: Any) -> None:
    if differing := [each.name for each in fields(running) if getattr(running, each.name) != getattr(found, each.name)]:
        raise ConfigError(
            f"{path} has another {part} than the running model, and only weights can be replaced without a restart: "
            f"they differ in {', '.join(differing)}"
        )
