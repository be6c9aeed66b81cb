"""Speculative decoding that never changes a token."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from specdec.api.reply import Reply
from specdec.errors import SpecdecError

if TYPE_CHECKING:
    from specdec.api.client import AsyncClient, Client
    from specdec.engine.engine import Engine

__all__ = ["AsyncClient", "Client", "Engine", "Reply", "SpecdecError"]
__version__ = "0.2.0"

# Imported on first use: a client should not wait for torch, nor an engine need gRPC.
_HOMES = {"AsyncClient": "specdec.api.client", "Client": "specdec.api.client", "Engine": "specdec.engine.engine"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'specdec' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
