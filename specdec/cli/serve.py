"""`specdec serve`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import yaml
from typer import Option

from specdec.api.access import API_KEY_VARIABLE, Gate, is_loopback
from specdec.cli.fields import given
from specdec.cli.model_flags import with_model_flags
from specdec.cli.models import ModelOptions, check_default_config, is_config
from specdec.cli.options import (
    DEFAULT_CONFIG,
    Target,
)
from specdec.plan.serve_names import BUILDER, SERVICER
from specdec.progress import logger

Document = dict[str, Any]


@with_model_flags(
    name=Annotated[str | None, Option(help="What requests call the model; by default as it is given here.")],
    chat_template=Annotated[str | None, Option(help="A Jinja file, in place of the model's own template.")],
    template_date=Annotated[str | None, Option(help="What the template takes for today, as YYYY-MM-DD.")],
)
def serve(
    target: Target = str(DEFAULT_CONFIG),
    *,
    options: ModelOptions,
    host: Annotated[str | None, Option(help="Where HTTP listens; by default 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="For HTTP; by default 8000.")] = None,
    grpc_port: Annotated[int | None, Option(min=1, max=65535, help="By default 9000.")] = None,
    allow_origin: Annotated[list[str] | None, Option(help="An origin whose web pages may call the server.")] = None,
    media_host: Annotated[list[str] | None, Option(help="A host whose image and video URLs may be fetched.")] = None,
    address: Annotated[str | None, Option(help="A running Ray cluster to join.")] = None,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Also show Ray's log and dashboard, and every request.")
    ] = False,
) -> None:
    """Serve a model over HTTP and gRPC. SIGTERM or Ctrl-C lets open requests finish."""
    from specdec.plan.config_file import check_config_file, parse_serve_config
    from specdec.plan.defaults import model_settings

    check_default_config(target, "name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct, or a config")
    if is_config(target):
        options.refuse_with_a_config()
        check_config_file(target)
        document = yaml.safe_load(Path(target).read_bytes())
    else:
        document = _document_for(model_settings(target, **options.keys))

    if host or port:
        document["http_options"] = (document.get("http_options") or {}) | given(host=host, port=port)
    if grpc_port:
        configured = document.get("grpc_options") or {}
        document["grpc_options"] = {"grpc_servicer_functions": [SERVICER]} | configured | {"port": grpc_port}
    if allow_origin:
        document["applications"][0]["args"]["cors"] = {"allow_origins": allow_origin}
    if media_host:
        document["applications"][0]["args"]["media_hosts"] = media_host
    is_open = Gate.from_environment(parse_serve_config(document)).admits_other_machines
    if host and not is_loopback(host) and not is_open:
        logger.warning("other machines will be refused, since %s is not set", API_KEY_VARIABLE)
    _launch(document, address or os.environ.get("RAY_ADDRESS", "local"), verbose=verbose)


def _document_for(model: Document) -> Document:
    return {
        "http_options": {"host": "127.0.0.1", "port": 8000},
        "grpc_options": {"port": 9000, "grpc_servicer_functions": [SERVICER]},
        "applications": [{"name": "specdec", "import_path": BUILDER, "args": {"models": [model]}}],
    }


def _launch(document: Document, address: str, *, verbose: bool) -> None:
    """This process becomes the launcher, which gets its signals. The config is a file that ends with it."""
    descriptor = os.memfd_create("serve_config.yaml", flags=0)
    with open(descriptor, "w", encoding="utf-8", closefd=False) as file:
        yaml.safe_dump(document, file, sort_keys=False)
    arguments = [f"/proc/{os.getpid()}/fd/{descriptor}", "--address", address, "--no-quiet" if verbose else "--quiet"]
    # Without -P, a module in the current folder would take the place of ours or of a library's.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "deployments.launch", *arguments])
