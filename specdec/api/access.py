"""Who may use the server."""

import hashlib
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Iterable, Mapping
from typing import Self
from urllib.parse import unquote

from specdec.api.caller import Caller
from specdec.config import ServerConfig
from specdec.errors import AuthenticationError, ConfigError, PermissionDeniedError

API_KEY_VARIABLE = "SPECDEC_API_KEY"
FURTHER_KEYS_VARIABLE = "SPECDEC_API_KEYS"
ADMIN_KEY_VARIABLE = "SPECDEC_ADMIN_KEY"

_FORWARDING_HEADER = re.compile(r"(x-)?forwarded(-.+)?|via|.+-(real|client|connecting)-ip|x-envoy-external-address")
_LOCAL_NAME = re.compile(r"(.+\.)?localhost|localhost\.localdomain|host\.docker\.internal")  # no site owns these
_APPLICATION_ORIGIN = re.compile(r"(?!https?:)[a-z][a-z0-9+.-]*://.*")  # an editor's or an extension's, never a page's


def read_api_keys() -> list[str]:
    """The operator's comes first."""
    for name in API_KEY_VARIABLE, FURTHER_KEYS_VARIABLE:
        if re.fullmatch(r"[\s,]+", os.environ.get(name, "")):
            raise ConfigError(f"{name} holds only blanks or commas; put a key in it, or unset it")
    keys = [os.environ.get(API_KEY_VARIABLE, ""), *re.split("[,\n]", os.environ.get(FURTHER_KEYS_VARIABLE, ""))]
    return [key for key in keys if key.strip()]


def read_admin_key() -> str:
    key = os.environ.get(ADMIN_KEY_VARIABLE, "")
    if key.isspace():
        raise ConfigError(f"{ADMIN_KEY_VARIABLE} holds only blanks; put a key in it, or unset it")
    return key


class Gate:
    """With keys, those who send one. Without, this machine's programs, and whoever else the config allows."""

    def __init__(
        self, api_keys: Iterable[str], *, allow_remote: bool = False, origins: Iterable[str] = (), admin_key: str = ""
    ) -> None:
        self._admin = _digest(admin_key) if admin_key else None
        self._tenants = [_digest(key) for key in api_keys]
        self._allow_remote = allow_remote
        self._origins = {origin.lower() for origin in origins}

    @classmethod
    def from_environment(cls, config: ServerConfig) -> Self:
        allow_remote = config.allow_remote_clients_without_api_key
        return cls(
            read_api_keys(), allow_remote=allow_remote, origins=config.cors.allow_origins, admin_key=read_admin_key()
        )

    @property
    def admits_other_machines(self) -> bool:
        return bool(self._tenants) or self._allow_remote

    @property
    def has_admin(self) -> bool:
        return self._admin is not None

    def check(self, headers: Mapping[str, str], peer_host: str) -> Caller:
        """`headers` are HTTP's or gRPC's metadata, by their names in lower case."""
        if self._tenants:
            return Caller(self._find_tenant(headers))
        if not self._allow_remote and (sign := _sign_of_another_machine(headers, peer_host)):
            raise AuthenticationError(
                f"this server has no API key, so it serves only its own machine, and {sign}; "
                f"start it with {API_KEY_VARIABLE} set"
            )
        if "*" in self._origins:
            return Caller()
        if _is_from_another_site(headers) and headers["origin"].lower() not in self._origins:
            raise AuthenticationError(
                "this server has no API key, so it serves only the web pages whose Origin is in cors.allow_origins"
            )
        return Caller(is_sole_user=not self._allow_remote)

    def check_operator(self, caller: Caller) -> None:
        if self._tenants and caller.tenant != self._tenants[0]:
            raise PermissionDeniedError("this route covers every tenant, so it takes only the server's first API key")

    def check_admin(self, headers: Mapping[str, str]) -> None:
        if not (self._admin and hmac.compare_digest(_shown_key(headers, "admin key"), self._admin)):
            self._find_tenant(headers, "admin key")
            raise PermissionDeniedError(f"this route takes only the key in {ADMIN_KEY_VARIABLE}")

    def _find_tenant(self, headers: Mapping[str, str], wanted: str = "API key") -> bytes:
        digest = _shown_key(headers, wanted)
        if not any(hmac.compare_digest(digest, tenant) for tenant in self._tenants):
            raise AuthenticationError(f"the {wanted} is wrong")
        return digest


def grpc_peer_host(peer: str) -> str:
    """The address in a gRPC peer name such as `ipv6:%5B::1%5D:50000`."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def _shown_key(headers: Mapping[str, str], wanted: str) -> bytes:
    """Its digest. Those have one length, so the time that a comparison takes does not even reveal the key's."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if not scheme and "x-api-key" in headers:  # as Anthropic's clients send it
        key = headers["x-api-key"]
    elif scheme.lower() != "bearer":
        raise AuthenticationError(f"the {wanted} is missing: send it as `authorization: Bearer KEY`")
    return _digest(key)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode(errors="replace")).digest()


def _sign_of_another_machine(headers: Mapping[str, str], peer_host: str) -> str | None:
    # Whatever they say: the web server takes the peer's address from them.
    if any(_FORWARDING_HEADER.fullmatch(name) for name in headers):
        return "a proxy has forwarded this request"
    if not is_loopback(peer_host):
        return "this request comes from another"
    # A site can point its own name at this machine, and its pages then read the replies.
    host = re.sub(r":\d*$", "", headers.get("host", "localhost")).strip("[]").removesuffix(".").lower()
    own_names = ("0.0.0.0", "::", socket.gethostname().lower())
    if not (is_loopback(host) or host in own_names or _LOCAL_NAME.fullmatch(host)):
        return "this request's Host header names another"
    return None


def _is_from_another_site(headers: Mapping[str, str]) -> bool:
    """Browsers let a page post anywhere unasked. They only keep the reply from it."""
    if "origin" not in headers or _APPLICATION_ORIGIN.fullmatch(headers["origin"].lower()):
        return False
    return headers["origin"].partition("://")[2] != headers.get("host")
