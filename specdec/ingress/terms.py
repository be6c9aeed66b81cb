"""All but its own fields that a request is admitted under."""

import hashlib
from dataclasses import dataclass
from datetime import date

from specdec.api.caller import Caller
from specdec.api.request import Request
from specdec.config import Limits, ModelConfig


@dataclass(frozen=True)
class Terms:
    """Fixed on arrival, so that its fingerprint names what it got, at midnight or in a reconfiguration."""

    caller: Caller
    config: ModelConfig
    limits: Limits
    today: date
    context_length: int
    room: int  # the part of that which a verifier's cache holds. It follows free memory, so it shapes no prompt.
    fingerprint: str  # ingress's part
    name: str  # of the model or its adapter
    adapter: str | None  # its digest

    def tenant(self, request: Request) -> bytes:
        """Only requests that agree in this share a cache."""
        return hashlib.sha256(hashlib.sha256(self.caller.tenant).digest() + request.prompt_cache_key.encode()).digest()
