"""What `specdec plan` and the loader say of a head."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from specdec import Engine
from specdec.checkpoints import head_configs as configs
from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.head_configs import read_head
from specdec.config import ModelConfig
from specdec.errors import ConfigError
from specdec.plan.checks import check_model
from tests.heads.conftest import HEADS, ONE_OF_EACH
from tests.servers import write_config
from tests.tiny_models import edit_json, save_checkpoint

BLOCK = {"mask_token_id": 9, "target_layer_ids": [1, 4]}


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_plan_recognises_a_head_and_puts_it_beside_the_verifier(head_of, run, tmp_path, name):
    _, verifier, head = head_of(name)
    config = write_config(tmp_path, {"models": [{"name": "m", "verifier": {"model": verifier}, "drafter": head}]})
    status, printed = run("plan", config)
    assert status == 0
    assert f"in w8a8: {name} head on the inputs of layers" in printed
    assert "drafter rank" not in printed


@pytest.mark.parametrize("name", HEADS)
def test_plan_describes_a_head_once_and_caches_the_same_bits(head_of, run, tmp_path, monkeypatch, name):
    _, verifier, head = head_of(name)
    describe = Mock(wraps=configs._describe)
    monkeypatch.setattr(configs, "_describe", describe)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert run("plan", verifier, "--drafter", head)[0] == 0
    assert describe.call_count == 1
    fields = json.loads(Path(head, "config.json").read_text())
    assert read_head(head, verifier) == describe(fields, read_architecture(verifier))


@pytest.mark.parametrize(
    ("name", "shape", "named"),
    [
        ("EAGLE-3", {"hidden_size": 128}, "hidden states of 64 channels, and the verifier's have 128"),
        ("EAGLE-3", {"vocab_size": 1000}, r"its vocabulary has \d+ tokens, and the verifier's 1000"),
        ("DSpark", {"num_hidden_layers": 3}, r"layers \[1, 4\], and the verifier has 3"),
        ("z-lab DFlash", {"num_hidden_layers": 9}, "it expects 8 layers, and the verifier has 9"),
    ],
)
def test_a_head_for_another_verifier_is_refused(head_of, tmp_path, name, shape, named):
    other = save_checkpoint(tmp_path, **{"num_hidden_layers": 8} | shape)
    with pytest.raises(ConfigError, match=f"was made for .*, not {other}: .*{named}"):
        check_model(ModelConfig(name="m", verifier={"model": other}, drafter=head_of(name)[2]))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"placement": "replica"}, "leave out `placement: replica`"),
        ({"tensor_parallel": 2}, "has no tensor_parallel"),
        ({"threads": 1}, "uses the verifier's device, threads"),
    ],
)
def test_a_head_has_no_hardware_of_its_own(head_of, settings, named):
    _, verifier, head = head_of("EAGLE-3")
    with pytest.raises(ConfigError, match=named):
        Engine(verifier, {"model": head, **settings})


def test_a_head_is_no_verifier_and_not_every_verifier_has_one(head_of, deep, text_model, tmp_path):
    with pytest.raises(ConfigError, match="is a draft head: give it as the `drafter`"):
        Engine(head_of("DFlash")[2])
    with pytest.raises(ConfigError, match="has no MTP layer"):
        Engine(deep, "mtp")
    stripped = shutil.copytree(text_model("qwen3_5"), tmp_path / "stripped")
    edit_json(stripped / "config.json", {"mtp_num_hidden_layers": 1})
    with pytest.raises(ConfigError, match="saved without its MTP layer"):
        Engine(stripped, "mtp")


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("DFlash", {"speculators_model_type": "peagle"}, "'peagle' is not supported"),
        ("DFlash", {"mask_token_id": None}, "mask_token_id must be"),
        ("DSpark", {"markov_head_type": "rnn"}, "'rnn' is not supported"),
        ("z-lab DFlash", {"dflash_config": {}}, "lacks 'target_layer_ids'"),
        ("z-lab DFlash", {"block_size": 1000}, "block_size must be"),
        ("z-lab DFlash", {"projector_type": "domino"}, "'domino' is not supported"),
        ("z-lab DFlash", {"is_neox_style": False}, "sets is_neox_style to False"),
        ("z-lab DFlash", {"use_swa": True}, "need a sliding_window"),
        ("z-lab DFlash", {"use_swa": True, "swa_window_size": 3}, "shorter than block_size"),
        ("z-lab DFlash", {"dflash_config": BLOCK | {"attention_value_scale": 0.7}}, "attention_value_scale"),
        ("z-lab DFlash", {"rope_scaling": {"rope_type": "default", "stretch": 2}}, "stretch"),
        ("DSpark", {"markov_gain": 2}, "markov_gain"),
        ("SpecForge EAGLE-3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ("DeepSpec EAGLE-3", {"model_type": "gemma4_text"}, "'gemma4_text' is not supported"),
        ("SpecForge EAGLE-3", {"fc_norm": False}, "no use for the tensor model.fc_norm.0.weight"),
    ],
)
def test_what_is_not_understood_is_named(head_of, deep, tmp_path, name, changes, named):
    folder = shutil.copytree(head_of(name)[2], tmp_path / "head")
    edit_json(folder / "config.json", changes)
    with pytest.raises(ConfigError, match=named):
        Engine(deep, folder)


def test_a_map_of_ids_in_place_of_offsets_is_refused(head_of, deep, tmp_path):
    path = Path(shutil.copytree(head_of("EAGLE-3")[2], tmp_path / "head"), "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"d2t": tensors["d2t"] + torch.arange(len(tensors["d2t"]))}, path)
    with pytest.raises(ConfigError, match="d2t leads past the vocabulary"):
        Engine(deep, path.parent)


def test_the_layouts_differ_in_their_defaults(head_of, deep, tmp_path):
    def spec_with(name, **changes):
        folder = shutil.copytree(head_of(name)[2], tmp_path / name, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        config.pop("norm_before_residual", None)
        (folder / "config.json").write_text(json.dumps(config | changes))
        return read_head(str(folder), deep).head

    nested = spec_with("EAGLE-3", norm_output=False)
    flat = spec_with("SpecForge EAGLE-3", norm_output=False)
    assert (nested.norms_residual, nested.norms_logits, nested.norms_feedback) == (True, True, False)
    assert (flat.norms_residual, flat.norms_logits, flat.norms_feedback) == (False, False, False)
