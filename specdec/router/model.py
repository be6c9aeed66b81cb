"""The router's parts for one model, wired together."""

from collections.abc import Callable, Mapping

from specdec.config import Limits
from specdec.protocol.changes import Store
from specdec.protocol.submissions import CountArriving, ModelStatus
from specdec.router.drafters import DrafterPool
from specdec.router.keeper import Keeper
from specdec.router.links import Directory
from specdec.router.membership import Membership
from specdec.router.metrics import ModelMetrics
from specdec.router.placement import Placement
from specdec.router.pruning import new_score_memory


class RoutedModel:
    def __init__(
        self,
        directories: Mapping[str, Directory],
        limits: Callable[[], Limits],
        metrics: ModelMetrics,
        on_change: Callable[[], None],
        store: Store,
    ) -> None:
        """`directories` holds its verifiers and, if they are apart, its drafters."""
        self.metrics = metrics
        self.scores = new_score_memory()
        self.arriving: dict[object, CountArriving] = {}  # at each ingress
        self.memberships = {
            role: Membership(role, directory, lambda: self.placement.num_sequences)
            for role, directory in directories.items()
        }
        self._drafters = DrafterPool(self.memberships["drafter"], limits) if "drafter" in directories else None

        def on_join_or_loss() -> None:
            self.keeper.wake()
            on_change()

        verifiers = self.memberships["verifier"]
        self.placement: Placement = Placement(verifiers, self._drafters, limits, metrics, on_join_or_loss)
        self.keeper: Keeper = Keeper(store, self.placement, self._adapters_in_use, on_change)
        self._context_length = 0

        metrics.waiting.set_function(self._num_waiting)
        metrics.running.set_function(self._num_running)
        metrics.cache_use.set_function(self._cache_use)
        metrics.verifiers.set_function(lambda: len(self.placement.loops))
        if self._drafters:
            metrics.drafters.set_function(lambda: len(self.memberships["drafter"].members))

    async def start(self) -> None:
        if self._drafters:
            await self.memberships["drafter"].start(self._drafters)
        await self.memberships["verifier"].start(self.placement)

    def close(self) -> None:
        self.placement.close()
        for membership in self.memberships.values():
            membership.close()

    def status(self) -> ModelStatus:
        loops = self.placement.loops.values()
        if loops:
            self._context_length = max(loop.info.context_length for loop in loops)
        adapters = {name: str(source.digest) for name, source in self.keeper.state.adapters.items()}
        return ModelStatus(self._context_length, self.keeper.has_verifier, adapters)

    def _adapters_in_use(self) -> set[str | None]:
        submitted = {group.request.prompt.adapter for group in self.placement.groups}
        return submitted.union(*(each.adapters for each in self.arriving.values()))

    def _num_running(self) -> int:
        return sum(len(loop.queues.running) for loop in self.placement.loops.values())

    def _num_waiting(self) -> int:
        return self.placement.num_sequences - self._num_running() + sum(each.count for each in self.arriving.values())

    def _cache_use(self) -> float:
        loops = self.placement.loops.values()
        num_pages = sum(loop.info.num_pages for loop in loops)
        return 1 - sum(loop.num_free_pages for loop in loops) / num_pages if num_pages else 0
