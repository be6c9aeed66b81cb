"""The ranks of one tensor-parallel worker. Rank 0 decides everything, and tells the others which calls to join.

Torch's ports admit anyone, so the ranks share a secret. Each proves that it has it, and rank 0 signs every call.
"""

import hmac
import ipaddress
import itertools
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

from specdec.kernels.leaves import add_in_pairs

# Idle ranks wait in a collective. Whether one hangs is for the router and the health check to say.
_COLLECTIVE_TIMEOUT = timedelta(days=3650)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
_LARGE_MESSAGE = 1 << 22  # numbers, enough for NCCL to use all its channels
_SIGNATURE_BYTES = 32
_TEXT_BYTES = 2048


def open_rendezvous(host: str) -> tuple[dist.Store, int]:
    """Rank 0's store, and its port. Left to itself, a store would listen on every interface."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    options: dict[str, Any] = {
        "timeout": _RENDEZVOUS_TIMEOUT,
        "wait_for_workers": False,
        "master_listen_fd": listener.detach(),
    }
    return dist.TCPStore(host, port, is_master=True, **options), port


def join_rendezvous(host: str, port: int) -> dist.Store:
    return dist.TCPStore(host, port, timeout=_RENDEZVOUS_TIMEOUT)


class RankGroup:
    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        device: torch.device,
        secret: bytes,
        host: str = "127.0.0.1",
        *,
        are_threads: bool = False,
    ) -> None:
        """`host` is the address on which this rank listens for the others."""
        # NCCL warns that captured collectives may deadlock in a process with several GPUs.
        self.can_be_captured = device.type == "cuda" and not are_threads
        self.rank = rank
        self.size = size
        self._secret = secret
        self._call_numbers = itertools.count()  # signed too, so that no call can be replayed
        self._members: list[Any] = []
        self._is_broken = False
        if "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = _interface_of(host)
        self._control: Any = dist.ProcessGroupGloo(dist.PrefixStore("control", store), rank, size, _COLLECTIVE_TIMEOUT)
        self._check_members()
        self._data: Any = self._control
        if device.type == "cuda":
            if "NCCL_SOCKET_IFNAME" not in os.environ:
                os.environ["NCCL_SOCKET_IFNAME"] = f"={os.environ['GLOO_SOCKET_IFNAME']}"  # or it would be a prefix
            options = dist.ProcessGroupNCCL.Options()
            self._data = dist.ProcessGroupNCCL(dist.PrefixStore("data", store), rank, size, options)
            # NCCL takes its buffers on first use, which has to be before the KV cache takes the rest.
            self.gather(self.broadcast(torch.zeros(_LARGE_MESSAGE, device=device)))

    def enrol(self, member: object) -> None:
        """Lets `leading` name an object. Every rank enrols its own, in one order."""
        self._members.append(member)

    @contextmanager
    def leading(self, member: object, method: str, *arguments: object) -> Iterator[None]:
        """On rank 0, has the others call this method of their member meanwhile."""
        if self._is_broken:
            raise RuntimeError("the ranks are out of step since an earlier failure")
        if self.rank == 0:
            self._send((self._members.index(member), method, arguments))
        self._is_broken = True  # and stays so if the call raises, since the others are then left in a collective
        yield
        self._is_broken = False

    def follow(self) -> None:
        """On the other ranks, runs the calls that rank 0 sends, until it dismisses them."""
        while call := self._receive():
            index, method, arguments = call
            getattr(self._members[index], method)(*arguments)

    def dismiss(self) -> None:
        """On rank 0, ends the others' `follow`."""
        if not self._is_broken:
            self._send(None)

    def broadcast(self, tensor: Tensor, root: int = 0) -> Tensor:
        self._data.broadcast(tensor, root).wait()
        return tensor

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor, in rank order."""
        gathered = list(tensor.new_empty(self.size, *tensor.shape))
        self._data.allgather([gathered], [tensor]).wait()
        return gathered

    def add_up(self, part: Tensor) -> Tensor:
        """The sum of every rank's part, which finishes the tree of leaves. An all-reduce has an order of its own."""
        return add_in_pairs(self.gather(part))

    def least(self, number: int) -> int:
        """The smallest of the ranks' numbers."""
        numbers = [torch.tensor([number]) for _ in range(self.size)]
        self._control.allgather([numbers], [torch.tensor([number])]).wait()
        return int(min(numbers))

    def gather_text(self, text: str) -> list[str]:
        """Every rank's, in rank order, and cut short if need be."""
        padded = bytearray(text.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0"))
        texts = list(torch.empty(self.size, _TEXT_BYTES, dtype=torch.uint8))
        self._control.allgather([texts], [torch.frombuffer(padded, dtype=torch.uint8)]).wait()
        return [bytes(each.numpy()).rstrip(b"\0").decode(errors="ignore") for each in texts]

    def _check_members(self) -> None:
        expected = [torch.tensor(list(self._sign(f"rank {rank}"))) for rank in range(self.size)]
        shown = [torch.empty_like(proof) for proof in expected]
        self._control.allgather([shown], [expected[self.rank]]).wait()
        if not all(map(torch.equal, shown, expected)):
            raise ConnectionError("a process without the ranks' secret has joined them")

    def _sign(self, purpose: str, content: bytes | memoryview = b"") -> bytes:
        signer = hmac.new(self._secret, f"{purpose}:".encode(), "sha256")
        signer.update(content)
        return signer.digest()

    def _send(self, call: tuple[int, str, tuple[object, ...]] | None) -> None:
        pickled = pickle.dumps(call)
        message = bytearray(self._sign(f"call {next(self._call_numbers)}", pickled)) + pickled
        self._control.broadcast(torch.tensor([len(message)]), 0).wait()
        self._control.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0).wait()

    def _receive(self) -> Any:
        length = torch.tensor([0])
        self._control.broadcast(length, 0).wait()
        message = bytearray(int(length))
        self._control.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0).wait()
        signature, pickled = message[:_SIGNATURE_BYTES], memoryview(message)[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._sign(f"call {next(self._call_numbers)}", pickled)):
            raise ConnectionError("a call has arrived that rank 0 did not sign")
        return pickle.loads(pickled)


def _interface_of(host: str) -> str:
    wanted = "127.0.0.1" if ipaddress.ip_address(host).is_loopback else host
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == wanted for entry in entries):
            return name
    raise RuntimeError(f"no network interface has the address {host}; set GLOO_SOCKET_IFNAME")
