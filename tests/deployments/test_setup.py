"""What is decided without a running Ray. cluster/test_lifetime.py has the real one."""

import shutil

import pytest
import yaml

from deployments import exposure
from deployments.app import bind_front
from deployments.ray_setup import QUIET_SETTINGS, START_DEADLINES
from deployments.sources import Sources
from specdec.config import ServerConfig
from specdec.errors import ConfigError
from specdec.plan.serve_names import check_names, names_code_here
from tests.servers import SHIPPED_CONFIG
from tests.tiny_models import edit_json

SHIPPED = yaml.safe_load(SHIPPED_CONFIG.read_text())


def test_the_shipped_config_gives_serve_run_the_launchers_values():
    variables = SHIPPED["controller_options"]["runtime_env"]["env_vars"]
    assert "RAY_worker_niceness" in variables
    assert variables.items() <= (QUIET_SETTINGS | START_DEADLINES).items()


def test_the_current_folder_is_imported_from_only_for_a_function_that_the_config_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "deployments.py", "mine.py":
        (tmp_path / name).touch()
    assert not names_code_here(SHIPPED)
    assert not names_code_here({"applications": [{"args": {"model": "mine.gguf"}}]})
    assert names_code_here({"applications": [{"import_path": "mine:build"}]})


@pytest.mark.parametrize("options", [{"num_replicas": 2}, {"num_replicas": "auto"}, {"autoscaling_config": {}}])
def test_a_second_router_is_refused(options):
    [application] = SHIPPED["applications"]
    document = {"applications": [application | {"deployments": [{"name": "router", **options}]}]}
    with pytest.raises(ConfigError, match="exactly one replica"):
        check_names(document, ServerConfig.parse(application["args"]))


@pytest.mark.parametrize("autoscales", [False, True])
def test_no_ingress_replica_lands_on_a_node_that_may_be_scaled_away(verifier, autoscales):
    models = [{"name": "tiny", "verifier": {"model": verifier}}]
    front = bind_front(
        Sources.read({"models": models, "ingress": {"replicas": 2}, "cluster_autoscales": autoscales}), {}
    )
    assert ("node:__internal_head__" in front._bound_deployment.ray_actor_options.get("resources", {})) == autoscales


@pytest.mark.parametrize(
    ("has_token", "host", "key", "is_refused"),
    [
        (False, "192.0.2.1", "k", True),
        (True, "192.0.2.1", "k", False),
        (False, "127.0.0.1", "k", False),
        (False, "192.0.2.1", "", False),
    ],
)
def test_a_key_is_refused_beside_a_ray_that_lies_open(monkeypatch, has_token, host, key, is_refused):
    monkeypatch.setattr(exposure, "is_token_auth_enabled", lambda: has_token)
    monkeypatch.setattr(exposure.ray.util, "get_node_ip_address", lambda: host)
    monkeypatch.setenv("SPECDEC_API_KEY", key)
    if is_refused:
        with pytest.raises(ConfigError, match="RAY_AUTH_MODE=token"):
            exposure.check_rays_ports()
    else:
        exposure.check_rays_ports()


@pytest.mark.parametrize("change", ["nothing", "the weights", "the drafter", "the tokenizer", "the template"])
def test_sources_are_outdated_by_any_file_that_the_config_names(tmp_path, monkeypatch, verifier, drafter, change):
    model, small = (shutil.copytree(verifier, tmp_path / name) for name in ("model", "small"))
    template = tmp_path / "template"
    template.write_text("{{ messages }}")
    settings = {"verifier": {"model": str(model)}, "drafter": {"model": str(small)}, "chat_template": str(template)}
    deployed = Sources.read({"models": [{"name": "tiny", **settings}]})
    {
        "nothing": lambda: shutil.copy(f"{verifier}/model.safetensors", model),
        "the weights": lambda: shutil.copy(f"{drafter}/model.safetensors", model),
        "the drafter": lambda: shutil.copy(f"{drafter}/model.safetensors", small),
        "the tokenizer": lambda: edit_json(model / "tokenizer_config.json", {"chat_template": "{{ 1 }}"}),
        "the template": lambda: template.write_text("{{ messages[0] }}"),
    }[change]()
    assert (Sources.read(deployed.args) == deployed) == (change == "nothing")

    # A replica that starts now has the template's text already.
    builds = []
    monkeypatch.setattr(Sources, "_build_again", lambda self: builds.append(self))
    deployed.check_before_loading(deployed.config.models, with_weights=True)
    assert bool(builds) == (change not in ("nothing", "the template"))
