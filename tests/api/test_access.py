import pytest

from specdec.api.access import Gate, grpc_peer_host
from specdec.errors import AuthenticationError

LOCAL = ["ipv4:127.0.0.1:5", "ipv4:127.8.9.1:5", "ipv6:[::1]:5", "ipv6:%5B::1%5D:5", "ipv6:[::ffff:127.0.0.1]:5"]
REMOTE = ["ipv4:192.0.2.1:5", "ipv6:%5B2001:db8::1%5D:5", "ipv6:[::ffff:192.0.2.1]:5", "unix:/x", ""]


@pytest.mark.parametrize("key", [None, ""])
def test_without_a_key_only_this_machine_is_served(key):
    for peer in LOCAL:
        Gate(key).check("", grpc_peer_host(peer))
    for peer in REMOTE:
        Gate(key, allow_remote=True).check("", grpc_peer_host(peer))
        with pytest.raises(AuthenticationError, match="only its own machine"):
            Gate(key).check("Bearer ", grpc_peer_host(peer))


@pytest.mark.parametrize(
    "header", ["", "secret", "Basic secret", "Bearer", "Bearer secre", "Bearer secrets", "Bearer é"]
)
def test_a_key_is_required_of_everyone(header):
    gate = Gate("secret\n", allow_remote=True)
    gate.check("bearer secret", "192.0.2.1")
    with pytest.raises(AuthenticationError):
        gate.check(header, "127.0.0.1")
