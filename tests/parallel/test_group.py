"""That the ports between ranks obey nobody else."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from specdec.parallel.group import RankGroup


def join(*secrets):
    """A future of each rank."""
    store = dist.HashStore()
    with ThreadPoolExecutor(len(secrets)) as threads:
        return [threads.submit(RankGroup, store, rank, 2, torch.device("cpu"), key) for rank, key in enumerate(secrets)]


def test_a_process_without_the_secret_cannot_be_a_rank():
    for rank in join(b"ours", b"a stranger's"):
        with pytest.raises(ConnectionError, match="secret"):
            rank.result()


@pytest.mark.parametrize("kind", ["unsigned", "replayed"])
def test_a_follower_unpickles_only_what_its_leader_has_just_signed(kind):
    leader, follower = (rank.result() for rank in join(b"ours", b"ours"))
    heard = []
    leader.enrol(heard)
    follower.enrol(heard)
    message = pickle.dumps((0, "append", ("a call that is longer than a signature",)))
    if kind == "replayed":
        message = leader._sign("call 0", message) + message
    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(follower.follow)
        with leader.leading(heard, "append", "the leader's"):
            pass
        leader.broadcast(torch.tensor([len(message)]))
        leader.broadcast(torch.tensor(list(message), dtype=torch.uint8))
        with pytest.raises(ConnectionError, match="did not sign"):
            following.result(20)
    assert heard == ["the leader's"]
