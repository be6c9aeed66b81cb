"""What `specdec plan` makes of the parts of a config that only Serve reads."""

import inspect
import typing
from datetime import date
from pathlib import Path

import pytest
import yaml
from pydantic import BaseModel
from ray.runtime_env import RuntimeEnv, RuntimeEnvConfig
from ray.serve.config import AutoscalingPolicy
from ray.serve.schema import ServeDeploySchema

from specdec.errors import ConfigError
from specdec.plan.config_file import check_config_file, read_config
from specdec.plan.serve_keys import SERVE_KEYS

ROOT = Path(__file__).parents[2]
APPLICATION = "applications.0"
BUILDER = f"{APPLICATION}.import_path"
DEPLOYMENTS = f"{APPLICATION}.deployments"
SERVICERS = "grpc_options.grpc_servicer_functions"


@pytest.fixture
def config_with(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(changes):
        """The shipped config, with a value set at each dotted place."""
        document = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
        for place, value in changes.items():
            *parents, last = place.split(".")
            mapping = document
            for key in parents:
                mapping = mapping[int(key) if key.isdigit() else key]
            mapping[last] = value
        path = tmp_path / "config.yaml"
        path.write_text(yaml.safe_dump(document))
        return path

    return write


def keys_of(annotation):
    """Of a type in Ray's schema, in the form of `SERVE_KEYS`."""
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return {name: keys_of_field(name, field) for name, field in annotation.model_fields.items()}
    inner = next(filter(None, map(keys_of, typing.get_args(annotation))), None)
    return [inner] if inner and typing.get_origin(annotation) is list else inner


def keys_of_field(name, field):
    # Ray declares these two as plain dictionaries, and hands them to a class later.
    if name == "autoscaling_policy":
        return keys_of(AutoscalingPolicy)
    if name == "runtime_env":
        parameters = inspect.signature(RuntimeEnv.__init__).parameters.keys() - {"self", "kwargs", "_validate"}
        config = dict.fromkeys(RuntimeEnvConfig.known_fields)
        return dict.fromkeys(RuntimeEnv.known_fields | parameters) | {"config": config}
    return keys_of(field.annotation)


def test_a_date_needs_quotes(config_with):
    place = f"{APPLICATION}.args.models.0.template_date"
    assert check_config_file(config_with({place: "2026-01-31"})).models[0].template_date == date(2026, 1, 31)
    with pytest.raises(ConfigError, match=r"line \d+: put the date 2026-01-31 in quotes"):
        check_config_file(config_with({place: date(2026, 1, 31)}))


def test_the_listed_keys_are_those_of_rays_schema():
    assert keys_of(ServeDeploySchema) == SERVE_KEYS


@pytest.mark.parametrize(
    ("place", "value", "named"),
    [
        ("http_option", {"port": 1}, "http_option: unknown key; did you mean http_options"),
        ("http_options.prot", 1, "http_options.prot: unknown key"),
        ("http_options", 8000, "http_options: expected a mapping"),
        ("application", [], "application: unknown key"),
        (f"{APPLICATION}.zzz", 1, "applications.0.zzz: unknown key; Serve knows args, "),
        (f"{APPLICATION}.runtime_env", {"env_var": {}}, "runtime_env.env_var: unknown key"),
        (DEPLOYMENTS, [{"name": "router", "ray_actor_options": {"num_cpu": 1}}], "0.ray_actor_options.num_cpu: unk"),
        (DEPLOYMENTS, {"name": "router"}, "deployments: expected a list"),
        (DEPLOYMENTS, ["router"], "deployments.0: expected a mapping"),
        (DEPLOYMENTS, [{"name": "Router"}], "no deployment 'Router', only ingress, router, verifier-0-smollm2-1.7b"),
        (DEPLOYMENTS, [{"name": "drafter-1-smolvlm2-500m"}], "no deployment 'drafter-1"),  # it is colocated
        (BUILDER, None, "import_path: expected a module and a function"),
        (BUILDER, "deployments/app.py", "import_path: expected a module and a function"),
        (BUILDER, "deployments.app:biuld", "import_path: expected deployments.app:build"),
        (BUILDER, "deployments.ap:build", "import_path: the module of 'deployments.ap:build'"),
        (BUILDER, "deployment.app:build", "import_path: the module of 'deployment.app:build'"),
        (BUILDER, "deployments:build", "import_path: .*deployments has no build"),
        (SERVICERS, ["deployments.proxy.http_middleware"], "functions.0: expected deployments.proxy.add_grpc_service"),
        (
            SERVICERS,
            ["specdec.api.inference_pb2_grpc.add_InferenceServicer_to_server"],
            "functions.0: expected deployments.proxy.add_grpc_service",
        ),
        (SERVICERS, ["deployments.prox.add_grpc_service"], "functions.0: the module of"),
        (SERVICERS, "deployments.proxy.add_grpc_service", "functions: expected a list"),
    ],
)
def test_a_mistake_outside_args_is_named(config_with, place, value, named):
    with pytest.raises(ConfigError, match=rf"config\.yaml: .*{named}"):
        check_config_file(config_with({place: value}))


def test_plan_names_the_mistake_that_an_engine_has_no_reason_to(config_with, run):
    path = config_with({"http_option": {}})
    status, _ = run("plan", path)
    assert "http_option: unknown key" in str(status)
    assert read_config(path).models


@pytest.mark.parametrize(
    "changes",
    [
        {BUILDER: "deployments.app.build"},
        {BUILDER: "shipped.app:build", f"{APPLICATION}.runtime_env": {"py_modules": ["shipped.zip"]}},
        {"grpc_options": None},
        {DEPLOYMENTS: [{"name": name} for name in ("ingress", "drafter-0-smollm2-1.7b", "verifier-1-smolvlm2-500m")]},
        {DEPLOYMENTS: [{"name": "router", "ray_actor_options": {"resources": {"anything": 1}}}]},
    ],
)
def test_what_serve_accepts_passes(config_with, changes):
    assert check_config_file(config_with(changes)).models


def test_a_users_own_builder_is_found_without_running_it(config_with, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "__init__.py").write_text("raise SystemExit")
    (tmp_path / "mine" / "app.py").write_text("raise SystemExit\ndef make(args): ...\nfrom grpc_stubs import add")
    changes = {BUILDER: "mine.app:make", SERVICERS: ["mine.app.add"], DEPLOYMENTS: [{"name": "my-own"}]}
    assert check_config_file(config_with(changes)).models
    with pytest.raises(ConfigError, match=r"mine\.app has no build"):
        check_config_file(config_with({BUILDER: "mine.app:build"}))
