from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from specdec.config import ServerConfig
from specdec.errors import ConfigError
from specdec.plan.config_file import check_config_file, read_config

ROOT = Path(__file__).parents[2]
MODEL = {"name": "a", "verifier": {"model": "x"}}


@pytest.mark.parametrize("path", [ROOT / "serve_config.yaml", *ROOT.glob("deployments/configs/*.yaml")], ids=str)
def test_shipped_configs_satisfy_ray_and_us(path):
    ServeDeploySchema.model_validate(yaml.safe_load(path.read_text()))
    [application] = yaml.safe_load(path.read_text())["applications"]
    names = [model["name"] for model in application["args"]["models"]]
    assert [model.name for model in check_config_file(path).models] == names


@pytest.mark.parametrize(
    ("model", "named"),
    [
        ({"verifier": {"model": "x"}}, "models.0.name: Field required"),
        (MODEL | {"verifer": {}}, "models.0.verifer: unknown"),
        (MODEL | {"verifier": "x"}, "models.0.verifier: expected a mapping"),
        (MODEL | {"verifier": {"model": "x", "precision": "fp8"}}, "verifier.precision: .*'w4a8'.*got 'fp8'"),
        (MODEL | {"verifier": {"model": "x", "threads": 0}}, "verifier.threads"),
        (MODEL | {"verifier": {"model": "x", "replicas": {"min": 3, "max": 2}}}, "replicas.range: min .3. is above"),
        (MODEL | {"drafter": {"model": "y", "placement": "colocated", "tensor_parallel": 2}}, "one rank, or all"),
        (MODEL | {"drafter": {"model": "y", "placement": "nearby"}}, "drafter.placement"),
        (MODEL | {"drafter": {"model": "y", "placement": "colocated", "threads": 1}}, "verifier's device, threads"),
        (MODEL | {"drafter": {"model": "self", "placement": "replica"}}, "it is colocated"),
        (MODEL | {"verifier": {"model": "x", "precision": "w4a4"}}, "for drafters only"),
        (MODEL | {"speculation": "drafter"}, "no drafter is set"),
    ],
)
def test_a_bad_setting_is_named(model, named):
    with pytest.raises(ConfigError, match=named):
        ServerConfig.parse({"models": [model]})


def test_two_models_cannot_share_a_name():
    with pytest.raises(ConfigError, match="'a' is used twice"):
        ServerConfig.parse({"models": [MODEL, MODEL]})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"models": {"b": {}}}, "'b' is not served"),
        ({"models": {"a": {"max_rows": 4}}}, "max_rows cannot change"),
        ({"limits": {"max_choices": 0}}, "limits.max_choices"),
    ],
)
def test_a_bad_user_config_is_named(change, named):
    with pytest.raises(ConfigError, match=named):
        ServerConfig.parse({"models": [MODEL]}).with_user_config(change)


def test_a_config_as_people_type_it(tmp_path):
    text = "applications:\n- args:\n    models:\n    - {name: é, verifier: {model: x}, drafter: , speculation: off}\n"
    (path := tmp_path / "config.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    model = read_config(path).models[0]
    assert (model.name, model.drafter, model.speculation) == ("é", None, "off")


@pytest.mark.parametrize(
    ("text", "named"),
    [("", "applications"), ("a: 1\na: 2", "line 2: the key 'a' is written twice"), ("a:\n\tb: 1", "line 2")],
)
def test_a_broken_file_is_named(tmp_path, text, named):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=rf"(?s)config\.yaml: .*{named}"):
        read_config(path)
