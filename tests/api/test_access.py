import pickle
import socket

import pytest

from specdec.api.access import Gate, grpc_peer_host
from specdec.api.caller import SOLE_USER, Caller
from specdec.config import ServerConfig
from specdec.errors import AuthenticationError, ConfigError, PermissionDeniedError

LOCAL = ["ipv4:127.0.0.1:5", "ipv4:127.8.9.1:5", "ipv6:[::1]:5", "ipv6:%5B::1%5D:5", "ipv6:[::ffff:127.0.0.1]:5"]
REMOTE = ["ipv4:192.0.2.1:5", "ipv6:%5B2001:db8::1%5D:5", "ipv6:[::ffff:192.0.2.1]:5", "unix:/x", ""]
OWN_HOST = {"host": "127.0.0.1:8000"}


@pytest.fixture
def make_gate(monkeypatch):
    def make_gate(key="", further_keys="", **settings):
        monkeypatch.setenv("SPECDEC_API_KEY", key)
        monkeypatch.setenv("SPECDEC_API_KEYS", further_keys)
        models = [{"name": "tiny", "verifier": {"model": "tiny"}}]
        return Gate.from_environment(ServerConfig.parse({"models": models} | settings))

    return make_gate


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_without_a_key_only_this_machine_is_served(make_gate):
    for peer in LOCAL:
        assert make_gate().check({}, grpc_peer_host(peer)) == SOLE_USER
    for peer in LOCAL + REMOTE:
        assert make_gate(allow_remote_clients_without_api_key=True).check({}, grpc_peer_host(peer)) == Caller()
    for peer in REMOTE:
        with pytest.raises(AuthenticationError, match="only its own machine"):
            make_gate().check(bearer(""), grpc_peer_host(peer))


@pytest.mark.parametrize(
    "header", ["", "secret", "Basic secret", "Bearer", "Bearer ", "Bearer secre", "Bearer secrets", "Bearer é"]
)
def test_a_key_is_required_of_everyone(make_gate, header):
    gate = make_gate("secret\n", "other,,", allow_remote_clients_without_api_key=True)
    assert gate.check({"authorization": "bearer secret"}, "192.0.2.1") == gate.check({"x-api-key": "secret"}, "::1")
    with pytest.raises(AuthenticationError):
        gate.check({"authorization": header}, "127.0.0.1")


@pytest.mark.parametrize("variables", [("a", "b,c"), ("", " a , b,\r\nc,"), ("a", "b\nc\na\n")])
def test_each_key_is_a_tenant_and_the_first_is_the_operators(make_gate, variables):
    gate = make_gate(*variables)
    operator, *others = callers = [gate.check(bearer(key), "127.0.0.1") for key in "abc"]
    assert len({caller.tenant for caller in callers} - {b""}) == 3
    assert not any(caller.is_sole_user for caller in callers)
    gate.check_operator(operator)
    for caller in others:
        with pytest.raises(PermissionDeniedError):
            gate.check_operator(caller)


@pytest.mark.parametrize("value", [" ", ",", " , ,\n"])
def test_a_variable_without_a_key_in_it_is_a_mistake(make_gate, value):
    with pytest.raises(ConfigError, match="SPECDEC_API_KEY holds only"):
        make_gate(value)
    with pytest.raises(ConfigError, match="SPECDEC_API_KEYS holds only"):
        make_gate("", value)


@pytest.mark.parametrize(
    "headers",
    [
        *({"host": host} for host in ["localhost", "LocalHost.:80", "[::1]:8000", "0.0.0.0:8000", "llm.localhost:1"]),
        {"host": f"{socket.gethostname()}:8000"},
        {"origin": "http://127.0.0.1:8000"},
        {"origin": "vscode-webview://abc"},
    ],
)
def test_local_programs_need_no_key(make_gate, headers):
    assert make_gate().check(OWN_HOST | headers, "127.0.0.1") == SOLE_USER


@pytest.mark.parametrize(
    "headers",
    [
        *({"host": host} for host in ["site.example", "localhost.site.example:8000", "127.0.0.1.site.example", "["]),
        {"host": "192.0.2.1:8000"},
        {"host": "site.example:8000", "origin": "http://site.example:8000"},
        *({name: "127.0.0.1"} for name in ["x-forwarded-for", "x-forwarded-host", "x-real-ip", "cf-connecting-ip"]),
        {"forwarded": "for=192.0.2.1"},
        {"via": "1.1 proxy"},
    ],
)
def test_a_request_for_another_host_or_through_a_proxy_is_remote(make_gate, headers):
    with pytest.raises(AuthenticationError, match="only its own machine"):
        make_gate(cors={"allow_origins": ["*"]}).check(OWN_HOST | headers, "127.0.0.1")
    assert make_gate(allow_remote_clients_without_api_key=True).check(OWN_HOST | headers, "127.0.0.1") == Caller()
    assert make_gate("a").check(OWN_HOST | headers | bearer("a"), "127.0.0.1").tenant


@pytest.mark.parametrize("allow_remote", [False, True])
@pytest.mark.parametrize("origin", ["https://app.example.org", "http://app.example", "http://127.0.0.1:1", "null", ""])
def test_only_the_pages_that_the_config_names_are_served(make_gate, origin, allow_remote):
    gate = make_gate(cors={"allow_origins": ["https://app.example"]}, allow_remote_clients_without_api_key=allow_remote)
    assert gate.check(OWN_HOST | {"origin": "https://app.example"}, "::1").is_sole_user is not allow_remote
    with pytest.raises(AuthenticationError, match="allow_origins"):
        gate.check(OWN_HOST | {"origin": origin}, "::1")
    assert make_gate(cors={"allow_origins": ["*"]}).check(OWN_HOST | {"origin": origin}, "::1") == Caller()


def test_the_admin_key_and_the_api_keys_open_only_their_own_routes(make_gate, monkeypatch):
    assert not make_gate("secret").has_admin
    monkeypatch.setenv("SPECDEC_ADMIN_KEY", "admin\n")
    gate = make_gate("secret")
    gate.check_admin(bearer("admin"))
    assert b"admin\n" not in pickle.dumps(gate)
    with pytest.raises(PermissionDeniedError, match="SPECDEC_ADMIN_KEY"):
        gate.check_admin(bearer("secret"))
    with pytest.raises(AuthenticationError, match="API key is wrong"):
        gate.check(bearer("admin"), "127.0.0.1")
    for headers in {}, bearer(""), bearer("admi"):
        with pytest.raises(AuthenticationError, match="the admin key is"):
            make_gate().check_admin(headers)
    monkeypatch.setenv("SPECDEC_ADMIN_KEY", " ")
    with pytest.raises(ConfigError, match="only blanks"):
        make_gate()
