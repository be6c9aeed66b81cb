"""Checks that the functions and deployments which a Serve config names exist, without importing them or Ray."""

import pkgutil
import re
import symtable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from specdec.config import ModelConfig, ServerConfig
from specdec.errors import ConfigError

BUILDER = "deployments.app:build"
SERVICER = "deployments.proxy.add_grpc_service"
ONE_ROUTER = "the router has exactly one replica, since workers obey only the newest"
_IMPORT_PATH = re.compile(r"[\w-]+(\.[\w-]+)*[.:]\w+")
_OWN_MODULES = ("deployments.app", "deployments.proxy")
# The keys of a `runtime_env` that bring code which this machine may lack.
_CODE_SOURCES = {"working_dir", "py_modules", "pip", "uv", "conda", "container", "image_uri", "py_executable"}


def worker_deployment_name(config: ServerConfig, model: ModelConfig, role: str) -> str:
    """The model's index keeps names apart that differ only in characters which Serve forbids."""
    return re.sub(r"[^\w.-]", "-", f"{role}-{config.models.index(model)}-{model.name}")


def deployment_names(config: ServerConfig) -> list[str]:
    workers = [worker_deployment_name(config, model, role) for model in config.models for role in model.workers]
    return ["ingress", "router", *workers]


def check_names(document: dict[str, Any], config: ServerConfig) -> None:
    """`document` has passed `check_keys`, and `config` was parsed from it."""
    [application] = document["applications"]
    builder = application.get("import_path")
    brings_code = not _CODE_SOURCES.isdisjoint(application.get("runtime_env") or {})
    _check_function("applications.0.import_path", builder, BUILDER, may_be_elsewhere=brings_code)

    grpc_options = document.get("grpc_options") or {}
    servicers = grpc_options.get("grpc_servicer_functions") or []
    if not isinstance(servicers, list):
        raise ConfigError("grpc_options.grpc_servicer_functions: expected a list")
    for index, servicer in enumerate(servicers):
        _check_function(f"grpc_options.grpc_servicer_functions.{index}", servicer, SERVICER)

    if _split(builder) == _split(BUILDER):  # another builder may add deployments of its own
        _check_deployments(application.get("deployments") or [], deployment_names(config))


def names_code_here(node: Any) -> bool:
    """Whether a Serve config, or a part of one, names a function whose module only the current folder has."""
    if isinstance(node, dict):
        return any(names_code_here(value) for key, value in node.items() if key not in ("args", "name", "user_config"))
    if isinstance(node, list):
        return any(map(names_code_here, node))
    if not isinstance(node, str) or not _IMPORT_PATH.fullmatch(node):
        return False
    package = _split(node)[0].partition(".")[0]
    return bool(_find_in([str(Path.cwd())], package)) and not find_spec(package)


def _check_deployments(deployments: list[dict[str, Any]], names: list[str]) -> None:
    for index, deployment in enumerate(deployments):
        name = deployment.get("name")
        if name not in names:
            raise ConfigError(
                f"applications.0.deployments.{index}.name: there is no deployment {name!r}, only {', '.join(names)}"
            )
        if name == "router" and (deployment.get("num_replicas") not in (None, 1) or "autoscaling_config" in deployment):
            raise ConfigError(f"applications.0.deployments.{index}: {ONE_ROUTER}")


def _check_function(place: str, path: Any, ours: str, *, may_be_elsewhere: bool = False) -> None:
    if not isinstance(path, str) or not _IMPORT_PATH.fullmatch(path):
        raise ConfigError(f"{place}: expected a module and a function, such as {ours} (got {path!r})")
    module, function = _split(path)
    if (module, function) == _split(ours):
        return
    # With protoc's function, the proxy would parse each message itself, and have none of its protections.
    if module in _OWN_MODULES or function == "add_InferenceServicer_to_server":
        raise ConfigError(f"{place}: expected {ours} (got {path!r})")
    if may_be_elsewhere:
        return
    spec = _find_module(module)
    if spec is None:
        raise ConfigError(
            f"{place}: the module of {path!r} is neither in this folder nor on PYTHONPATH; specdec's own is {ours}"
        )
    if not _may_define(spec, function):
        raise ConfigError(f"{place}: {path!r} does not exist, as {module} has no {function}; specdec's own is {ours}")


def _split(path: str) -> tuple[str, str]:
    """Serve takes both `module:function` and `module.function`."""
    module, _, function = path.replace(":", ".").rpartition(".")
    return module, function


def _find_module(name: str) -> ModuleSpec | None:
    """Like `serve run`, it also looks in the current folder. `find_spec` alone would import the parent packages."""
    package, *submodules = name.split(".")
    local = _find_in([str(Path.cwd())], package)
    # A folder without __init__.py gives way to an installed package of its name.
    spec = local if local and local.origin else find_spec(package) or local
    for submodule in submodules:
        if spec is None:
            break
        spec = _find_in(list(spec.submodule_search_locations or ()), submodule)
    return spec


def _find_in(folders: list[str], name: str) -> ModuleSpec | None:
    for folder in folders:
        finder = pkgutil.get_importer(folder)
        spec = finder.find_spec(name) if finder else None
        if spec:
            return spec
    return None


def _may_define(spec: ModuleSpec, name: str) -> bool:
    """False only if the module's source shows that it does not."""
    if spec.origin is None:
        return False  # a bare folder
    if not spec.origin.endswith(".py"):
        return True
    source = Path(spec.origin).read_bytes()
    try:
        names = symtable.symtable(source, spec.origin, "exec").get_identifiers()  # type: ignore[arg-type]
    except SyntaxError as error:
        raise ConfigError(f"{spec.origin} does not compile: {error}") from error
    return name in names or "__getattr__" in names or b"import *" in source
