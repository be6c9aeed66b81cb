"""What may change in a running model: its weights, and the adapters that requests can pick."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Source(NamedTuple):
    path: Any  # a folder, a file or a hub id. Within one process, weights may also be `GivenTensors`.
    digest: str | None = None  # that it must have, once a verifier has read it


@dataclass(frozen=True)
class ModelState:
    """What the router brings each of a model's verifiers to."""

    build: str = ""  # of the application. A rolling update shows a router the verifiers of another, which it lets be.
    weights: Source | None = None  # in place of the config's
    adapters: dict[str, Source] = field(default_factory=dict)  # by name
    retired: tuple[Source, ...] = ()  # adapters that have lost their name, but may still have requests

    @property
    def all_adapters(self) -> list[Source]:
        return [*self.adapters.values(), *self.retired]

    def has_weights(self, digest: str) -> bool:
        """Until they are replaced, any that the config has led a verifier to."""
        return not self.weights or self.weights.digest == digest


class Store:
    """Holds a model's state for longer than a router lives."""

    def __init__(self, state: ModelState | None = None) -> None:
        self._state = state or ModelState()

    def read(self) -> ModelState:
        return self._state

    def write(self, state: ModelState) -> None:
        self._state = state


class Change(NamedTuple):
    """For a verifier, between two rounds. The methods are those of `Updater`."""

    method: Literal["check_weights", "stage_weights", "swap_weights", "drop_staged", "add_adapter", "remove_adapter"]
    arguments: tuple[Any, ...] = ()
