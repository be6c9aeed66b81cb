"""What the application can do about open ports, whoever has started Ray."""

import logging

import ray
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray._common.usage.usage_lib import is_ray_init_cluster
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from specdec.api.access import is_loopback, read_admin_key, read_api_keys
from specdec.errors import ConfigError

logger = logging.getLogger("specdec")


def listening_host() -> str:
    """For the ports between our processes. The Ray that `serve run` starts is for one machine, whatever its address."""
    is_alone = is_ray_init_cluster(internal_kv_get_gcs_client()) and len(ray.nodes()) == 1
    return "127.0.0.1" if is_alone else ray.util.get_node_ip_address()


def narrow_the_replicas_port() -> None:
    """After its constructor, a replica opens a port for Serve on every interface. Ray's others keep to the node's."""
    from ray.serve._private import replica  # which a rank has no use for

    address = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)


def check_rays_ports() -> None:
    """They are open before any code of ours runs. But an API key must not seem to protect a server beside them."""
    if is_token_auth_enabled() or is_loopback(ray.util.get_node_ip_address()):
        return
    problem = (
        "Ray has no token, so anyone who reaches this machine can run code through its ports; "
        "use `specdec serve`, or start Ray with RAY_AUTH_MODE=token"
    )
    if read_api_keys() or read_admin_key():
        raise ConfigError(f"the API key would protect nothing: {problem}")
    logger.warning(problem)
