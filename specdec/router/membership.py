"""Which replicas of a deployment there are. A regular check says who belongs, and a closed connection who has died."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from specdec.protocol.steps import SupersededError
from specdec.router.links import Directory, Link

logger = logging.getLogger("specdec")

MEMBERSHIP_CHECK_SECONDS = 1.5
_ALLOWED_ABSENCES = 1  # a busy machine can miss a membership check


@dataclass(eq=False)
class Member:
    name: str
    link: Link
    info: Any  # a `VerifierInfo` or a `DrafterInfo`
    num_absences: int = 0  # in a row

    @property
    def is_leaving(self) -> bool:
        return self.num_absences > _ALLOWED_ABSENCES


class Observer(Protocol):
    def on_join(self, member: Member) -> None: ...

    def on_loss(self, member: Member) -> None: ...

    def is_needed(self, member: Member) -> bool:
        """Whether a replica that is leaving has work which no other could take over."""


class Membership:
    def __init__(self, role: str, directory: Directory, load: Callable[[], int]) -> None:
        self.members: dict[str, Member] = {}
        self._role = role
        self._directory = directory
        self._load = load
        self._tasks: dict[str, asyncio.Task[None]] = {}  # one for each member, and for each that is connecting
        self._is_due = asyncio.Event()
        self._is_superseded = False

    async def wait_until_listed(self) -> None:
        while not await self._directory.check_membership(0):
            await asyncio.sleep(0.1)

    async def start(self, observer: Observer) -> None:
        """Takes the replicas over one by one, since each times itself. Raises what keeps one from running."""
        self._observer = observer
        while not self.members:
            for name, link in (await self._directory.check_membership(0)).items():
                with suppress(ConnectionError):  # it has just died, and Serve will replace it
                    member = await self._join(name, link)
                    self._tasks[name] = asyncio.create_task(self._watch_connection(member))
            await asyncio.sleep(0 if self.members else 0.1)

    async def reconcile_forever(self) -> None:
        """Returns once a newer router has taken a replica over."""
        while not self._is_superseded:
            with suppress(TimeoutError):
                async with asyncio.timeout(MEMBERSHIP_CHECK_SECONDS):
                    await self._is_due.wait()
            self._is_due.clear()
            await self._reconcile()

    def drop(self, member: Member, reason: str) -> None:
        """If it is still listed, the next membership check takes it over afresh."""
        if self.members.get(member.name) is not member:
            return
        logger.warning("lost the %s %s: %s", self._role, member.name, reason)
        self._remove(member)

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        for member in self.members.values():
            member.link.close()
        self.members.clear()

    async def _reconcile(self) -> None:
        listed = await self._directory.check_membership(self._load())
        for name, link in listed.items():
            if name not in self._tasks:
                self._tasks[name] = asyncio.create_task(self._join_and_watch(name, link))
        for name in self._tasks.keys() - self.members.keys() - listed.keys():
            self._tasks.pop(name).cancel()  # it left while it was connecting
        for member in self.members.values():
            member.num_absences = 0 if member.name in listed else member.num_absences + 1
        for member in list(self.members.values()):
            if member.is_leaving and not self._observer.is_needed(member):
                logger.info("the %s %s has left", self._role, member.name)
                self._remove(member)

    def _remove(self, member: Member) -> None:
        del self.members[member.name]
        self._tasks.pop(member.name).cancel()
        member.link.close()
        self._observer.on_loss(member)
        self._is_due.set()

    async def _join_and_watch(self, name: str, link: Link) -> None:
        try:
            member = await self._join(name, link)
        except Exception as error:
            del self._tasks[name]
            if isinstance(error, SupersededError):
                self._is_superseded = True
                self._is_due.set()
            elif not isinstance(error, ConnectionError):
                logger.warning("the %s %s cannot run: %s", self._role, name, error)
        else:
            await self._watch_connection(member)

    async def _join(self, name: str, link: Link) -> Member:
        try:
            info = await link.connect()
        except BaseException:
            link.close()
            raise
        member = Member(name, link, info)
        self.members[name] = member
        self._observer.on_join(member)
        return member

    async def _watch_connection(self, member: Member) -> None:
        await member.link.wait_closed()
        self.drop(member, "the connection closed")
