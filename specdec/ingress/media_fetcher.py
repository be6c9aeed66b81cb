"""Fetches a request's images and clips by their URLs, from the hosts that the operator has listed and no others."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from functools import cache

import httpx

from specdec.config import Limits
from specdec.errors import InvalidRequestError, SpecdecError
from specdec.validation import quote

_MAX_REDIRECTS = 5
_CONNECTIONS = 4  # of one request
_HEADERS = {"Accept": "*/*", "Accept-Encoding": "identity", "User-Agent": "specdec"}
_USUAL_PORTS = {"http": 80, "https": 443}
_tls_settings = cache(httpx.create_ssl_context)


class MediaFetcher:
    """For one request, so that a slow host holds no connection that another request needs.

    It uses httpx's transport without a client, which would keep cookies, follow redirects and log URLs.
    """

    def __init__(self, hosts: Sequence[str], limits: Limits, hold: Callable[[int], None]) -> None:
        """`hold` is told the total of the bytes as they arrive, and may refuse them."""
        self._hosts = hosts
        self._limits = limits
        self._hold = hold
        self._num_bytes = 0

    async def fetch(self, urls: Iterable[str]) -> dict[str, bytes]:
        waiting = {url: self._allowed(url) for url in urls}
        files: dict[str, bytes] = {}
        if not waiting:
            return files

        async def work(transport: httpx.AsyncHTTPTransport) -> None:
            while waiting:
                url, address = waiting.popitem()
                files[url] = await self._get(transport, address)

        seconds = self._limits.max_fetch_seconds
        transport = httpx.AsyncHTTPTransport(await asyncio.to_thread(_tls_settings))
        try:
            async with transport, asyncio.timeout(seconds), asyncio.TaskGroup() as workers:
                for _ in range(_CONNECTIONS):
                    workers.create_task(work(transport))
        except TimeoutError:
            raise InvalidRequestError(f"messages: their URLs took more than max_fetch_seconds ({seconds:g})") from None
        except ExceptionGroup as failures:
            if isinstance(first := failures.exceptions[0], SpecdecError):
                raise first from None
            raise
        return files

    def _allowed(self, location: str, origin: httpx.URL | None = None) -> httpx.URL:
        """The parser that decides this is the one that connects."""
        try:
            url = origin.join(location) if origin else httpx.URL(location)
            name = f"[{url.host}]" if ":" in url.host else url.host
        except (httpx.InvalidURL, ValueError):
            raise InvalidRequestError("messages: a URL, or one that it redirects to, is not valid") from None
        port = _USUAL_PORTS.get(url.scheme) if url.port is None else url.port
        if url.scheme not in _USUAL_PORTS or not 0 < (port or 0) < 1 << 16:
            raise InvalidRequestError("messages: a URL, or one that it redirects to, is not http(s) to a valid port")
        if name not in self._hosts and f"{name}:{port}" not in self._hosts:
            raise InvalidRequestError(
                f"messages: a URL {'redirects to' if origin else 'names'} {quote(f'{name}:{port}')}, which is not "
                "among the server's media_hosts, so nothing is fetched from it; send the file itself, as a data URL"
            )
        return url

    async def _get(self, transport: httpx.AsyncHTTPTransport, url: httpx.URL) -> bytes:
        for _ in range(1 + _MAX_REDIRECTS):
            try:
                request = httpx.Request("GET", url, headers=_HEADERS)
                async with aclosing(await transport.handle_async_request(request)) as response:
                    if response.status_code == httpx.codes.OK:
                        return await self._read(response)
            except httpx.TransportError as error:
                cause = quote(str(error) or type(error).__name__)
                raise InvalidRequestError(f"messages: the fetch from {url.host} failed: {cause}") from None
            if not response.has_redirect_location:
                raise InvalidRequestError(f"messages: {url.host} answered a URL with status {response.status_code}")
            url = self._allowed(response.headers["Location"], url)
        raise InvalidRequestError(f"messages: a URL redirects more than {_MAX_REDIRECTS} times")

    async def _read(self, response: httpx.Response) -> bytes:
        """Nothing is decompressed, so the bytes that are counted are all that it takes."""
        self._check_size(self._num_bytes + int(response.headers.get("Content-Length", "0").partition(",")[0]))
        blocks = []
        async for block in response.aiter_raw():
            self._num_bytes += len(block)
            self._check_size(self._num_bytes)
            self._hold(self._num_bytes)
            blocks.append(block)
        return await asyncio.to_thread(b"".join, blocks)

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > (limit := self._limits.max_request_bytes):
            raise InvalidRequestError(f"messages: their URLs hold more than max_request_bytes ({limit})")
