"""Who has sent a request, as far as it decides what the request shares with others."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Caller:
    tenant: bytes = b""  # a digest of its API key; empty on a server that has none
    is_sole_user: bool = False  # in process, or on a server that has no key and answers only its own machine


SOLE_USER = Caller(is_sole_user=True)
