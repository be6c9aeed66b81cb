"""The ranks of one tensor-parallel worker. Rank 0 decides everything, and tells the others which calls to join."""

import ipaddress
import os
import pickle
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

# Idle ranks wait in a collective. Whether one hangs is for the router and the health check to say.
_PATIENCE = timedelta(days=3650)
_JOINING_PATIENCE = timedelta(minutes=10)


def open_meeting(host: str) -> tuple[dist.Store, int]:
    """Rank 0's store, and its port. Left to itself, a store would listen on every interface."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    options: dict[str, Any] = {
        "timeout": _JOINING_PATIENCE,
        "wait_for_workers": False,
        "master_listen_fd": listener.detach(),
    }
    return dist.TCPStore(host, port, is_master=True, **options), port


def join_meeting(host: str, port: int) -> dist.Store:
    return dist.TCPStore(host, port, timeout=_JOINING_PATIENCE)


class Gang:
    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, host: str = "127.0.0.1") -> None:
        """`host` is the address on which this rank meets the others."""
        self.rank = rank
        self.size = size
        self._members: list[Any] = []
        self._is_broken = False
        if "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = _interface_of(host)
        self._control: Any = dist.ProcessGroupGloo(dist.PrefixStore("control", store), rank, size, _PATIENCE)
        self._data: Any = self._control
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            self._data = dist.ProcessGroupNCCL(dist.PrefixStore("data", store), rank, size, options)

    def enrol(self, member: object) -> None:
        """Lets `leading` name an object. Every rank enrols its own, in one order."""
        self._members.append(member)

    @contextmanager
    def leading(self, member: object, method: str, *arguments: object) -> Iterator[None]:
        """On rank 0, has the others call this method of their member meanwhile."""
        if self._is_broken:
            raise RuntimeError("the ranks are out of step since an earlier failure")
        if self.rank == 0:
            self._tell((self._members.index(member), method, arguments))
        self._is_broken = True
        yield
        self._is_broken = False

    def follow(self) -> None:
        """The life of every rank but the first, until that dismisses it."""
        while order := self._tell(None):
            index, method, arguments = order
            getattr(self._members[index], method)(*arguments)

    def dismiss(self) -> None:
        if not self._is_broken:
            self._tell(None)

    def broadcast(self, tensor: Tensor, root: int = 0) -> Tensor:
        self._data.broadcast(tensor, root).wait()
        return tensor

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor, in rank order."""
        gathered = list(tensor.new_empty(self.size, *tensor.shape))
        self._data.allgather([gathered], [tensor]).wait()
        return gathered

    def add_up(self, part: Tensor, total: Tensor) -> Tensor:
        """Adds every rank's part to `total`. An all-reduce would change its order with the size."""
        for term in self.gather(part):
            total += term
        return total

    def least(self, number: int) -> int:
        numbers = [torch.tensor([number]) for _ in range(self.size)]
        self._control.allgather([numbers], [torch.tensor([number])]).wait()
        return int(min(numbers))

    def _tell(self, order: Any) -> Any:
        """Rank 0's `order`, on every rank."""
        message = bytearray(pickle.dumps(order))
        self._control.broadcast(length := torch.tensor([len(message)]), 0).wait()
        if self.rank:
            message = bytearray(int(length))
        self._control.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0).wait()
        return pickle.loads(message) if self.rank else order


def _interface_of(host: str) -> str:
    wanted = "127.0.0.1" if ipaddress.ip_address(host).is_loopback else host
    return next(name for name, entries in psutil.net_if_addrs().items() if wanted in [e.address for e in entries])
