"""The memory that requests may hold in bodies and decoded media."""

import asyncio

from specdec.errors import QueueFullError

# A body passes through the proxy, ingress and a parser. Pixels lie in ingress, the router and a verifier.
_COPIES = 3
# Small bodies have an allowance of their own, so that large ones never shut an ordinary request out.
SMALL_BODY_BYTES = 64 << 10
_SMALL_BODIES_SHARE = 0.25


class ByteBudget:
    """Belongs to one event loop. A request that is alone may exceed it, so every legal request can be served."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._small_bodies: dict[object, int] = {}  # by their owner
        self._large_bodies: dict[object, int] = {}
        self._pixels: dict[object, int] = {}
        self._num_small_bytes = 0
        self._has_shrunk = asyncio.Event()

    @property
    def num_bytes(self) -> int:
        return _COPIES * (sum(self._large_bodies.values()) + sum(self._pixels.values()))

    def hold_body(self, owner: object, num_bytes: int) -> None:
        """In place of what the owner held. Raises if that is too much."""
        self._forget_body(owner)
        if num_bytes <= SMALL_BODY_BYTES:
            held = self._num_small_bytes
            limit = max(_SMALL_BODIES_SHARE * self.max_bytes, SMALL_BODY_BYTES)
            wanted = num_bytes
        else:
            held = self.num_bytes
            limit = self.max_bytes
            wanted = _COPIES * num_bytes
        if held and held + wanted > limit:
            raise QueueFullError(f"other requests fill max_buffered_bytes ({self.max_bytes}); try again shortly")
        if num_bytes <= SMALL_BODY_BYTES:
            self._small_bodies[owner] = num_bytes
            self._num_small_bytes += num_bytes
        else:
            self._large_bodies[owner] = num_bytes

    async def wait_for_room(self) -> None:
        """For decoding. Only pixels are waited for: those belong to requests that need nothing more to end."""
        while self._pixels and self.num_bytes >= self.max_bytes:
            self._has_shrunk.clear()
            await self._has_shrunk.wait()

    def hold_pixels(self, owner: object, num_bytes: int) -> None:
        self._pixels[owner] = self._pixels.get(owner, 0) + num_bytes

    def release_body(self, owner: object) -> None:
        self._forget_body(owner)
        self._has_shrunk.set()

    def release(self, owner: object) -> None:
        self._pixels.pop(owner, None)
        self.release_body(owner)

    def _forget_body(self, owner: object) -> None:
        self._num_small_bytes -= self._small_bodies.pop(owner, 0)
        self._large_bodies.pop(owner, None)
