"""Who may use the server."""

import hashlib
import hmac
import ipaddress
from urllib.parse import unquote

from specdec.errors import AuthenticationError

API_KEY_VARIABLE = "SPECDEC_API_KEY"


class Gate:
    """With a key, those who send it. Without one, this machine only, unless `allow_remote` says otherwise."""

    def __init__(self, api_key: str | None, *, allow_remote: bool = False) -> None:
        self._key_digest = _digest(api_key) if api_key else None
        self._allow_remote = allow_remote

    def check(self, authorization: str, peer_host: str) -> None:
        if self._key_digest:
            scheme, _, key = authorization.partition(" ")
            if scheme.lower() != "bearer":
                raise AuthenticationError("the API key is missing: send it as `authorization: Bearer KEY`")
            # Digests have one length, so the time taken does not even reveal the key's.
            if not hmac.compare_digest(_digest(key), self._key_digest):
                raise AuthenticationError("the API key is wrong")
        elif not self._allow_remote and not _is_loopback(peer_host):
            raise AuthenticationError(
                f"this server has no API key, so it serves only its own machine; start it with {API_KEY_VARIABLE} set"
            )


def grpc_peer_host(peer: str) -> str:
    """The address in a gRPC peer name such as `ipv6:%5B::1%5D:50000`."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode(errors="replace")).digest()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False
