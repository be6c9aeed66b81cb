"""Keeps each model's state in Ray's head, where it outlasts the router, ingress and the verifiers."""

import pickle

from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from specdec.protocol.changes import ModelState, Store

_NAMESPACE = b"specdec"


class RayStore(Store):
    """Under its build's name, so an application that is built anew starts from its config."""

    def __init__(self, model: str, initial: ModelState) -> None:
        super().__init__(initial)
        self._key = f"{initial.build}/{model}".encode()

    def read(self) -> ModelState:
        stored = _internal_kv_get(self._key, namespace=_NAMESPACE)
        return pickle.loads(stored) if stored else super().read()

    def write(self, state: ModelState) -> None:
        _internal_kv_put(self._key, pickle.dumps(state), namespace=_NAMESPACE)
