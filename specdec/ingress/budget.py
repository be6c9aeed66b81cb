"""The memory that requests may hold in bodies, decoded media and unsent replies."""

import asyncio

from specdec.errors import InvalidRequestError, QueueFullError

# A body passes through the proxy, ingress and a parser. Pixels lie in ingress, the router and a verifier.
_COPIES = 3
# Small bodies have an allowance of their own, so that large ones never shut an ordinary request out.
SMALL_BODY_BYTES = 64 << 10
_SMALL_BODIES_SHARE = 0.25
# Nor do large replies hold up a small one. Only running requests' replies grow, and a verifier runs 64 by default.
_SMALL_REPLY_SHARE = 1 / 64
_LEAST_SMALL_REPLY_BYTES = 1 << 20


class ByteBudget:
    """Belongs to one event loop. A lone request may exceed it with its body and pixels, which have their own limits."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._small_bodies: dict[object, int] = {}  # by their owner
        self._large_bodies: dict[object, int] = {}
        self._pixels: dict[object, int] = {}
        self._replies: dict[object, int] = {}
        self._num_small_bytes = 0
        self._has_shrunk = asyncio.Event()

    @property
    def num_bytes(self) -> int:
        return _COPIES * (sum(self._large_bodies.values()) + sum(self._pixels.values())) + sum(self._replies.values())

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

    async def reserve_reply(self, owner: object, num_bytes: int) -> None:
        """Before any of it is generated. Only replies are waited for: those need nothing more to end."""
        while self._is_large_reply(num_bytes) and self._is_crowded_out(owner, num_bytes):
            self._has_shrunk.clear()
            await self._has_shrunk.wait()
        self.hold_reply(owner, num_bytes)

    def hold_reply(self, owner: object, num_bytes: int) -> int:
        """In place of what the owner held. Returns the size that the reply may reach without asking again."""
        if not self._is_large_reply(num_bytes):
            return self._small_reply_bytes
        if num_bytes > self._replies.get(owner, 0):
            if self._is_crowded_out(owner, num_bytes):
                raise QueueFullError(
                    f"this reply and others fill max_buffered_bytes ({self.max_bytes}); stream it, or set max_tokens"
                )
            self._replies[owner] = num_bytes
        return self._replies[owner]

    def release_body(self, owner: object) -> None:
        self._forget_body(owner)
        self._has_shrunk.set()

    def release(self, owner: object) -> None:
        self._pixels.pop(owner, None)
        self._replies.pop(owner, None)
        self.release_body(owner)

    @property
    def _small_reply_bytes(self) -> int:
        return max(int(_SMALL_REPLY_SHARE * self.max_bytes), _LEAST_SMALL_REPLY_BYTES)

    def _is_large_reply(self, num_bytes: int) -> bool:
        """Raises if it could never fit."""
        if num_bytes > max(self.max_bytes, self._small_reply_bytes):
            raise InvalidRequestError(
                f"the reply could take {num_bytes} bytes or more, past max_buffered_bytes ({self.max_bytes}); "
                "ask for fewer tokens, choices or logprobs, or stream it without echo or prompt_logprobs"
            )
        return num_bytes > self._small_reply_bytes

    def _is_crowded_out(self, owner: object, num_bytes: int) -> bool:
        has_rivals = any(other is not owner for other in self._replies)
        return has_rivals and self.num_bytes - self._replies.get(owner, 0) + num_bytes > self.max_bytes

    def _forget_body(self, owner: object) -> None:
        self._num_small_bytes -= self._small_bodies.pop(owner, 0)
        self._large_bodies.pop(owner, None)
