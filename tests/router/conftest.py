import pytest

from specdec.ingress import router_client
from specdec.router import drafters, membership
from tests.router.cluster import Cluster


@pytest.fixture
def cluster(verifier, drafter, monkeypatch, one_round_a_step):
    monkeypatch.setattr(membership, "MEMBERSHIP_CHECK_SECONDS", 0.02)
    monkeypatch.setattr(router_client, "_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(drafters, "_PATIENCE_SECONDS", 0.5)
    return Cluster(verifier, drafter)
