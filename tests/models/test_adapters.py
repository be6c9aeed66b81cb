"""Adapters that rows choose, against PEFT."""

import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from specdec.checkpoints.adapters import check_adapter
from specdec.checkpoints.configs import read_architecture
from specdec.config import ModelConfig
from specdec.errors import ConfigError
from specdec.kernels.cpu.backend import CpuKernels
from specdec.models.segments import Segment, load_pass, run_segments
from specdec.plan.checks import read_architectures
from specdec.worker.loading import load_verifier
from tests.checkpoints.formats.test_bitsandbytes import distance
from tests.checkpoints.formats.writers import save_dense, save_packed
from tests.checkpoints.test_lora import FORMS, save_adapter
from tests.models.test_models import FAMILIES, TOKEN_IDS
from tests.tiny_models import edit_json, save_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = TOKEN_IDS[:30]
SEGMENT = Segment(np.arange(len(TOKENS), dtype=np.int32), range(len(TOKENS)))
PROJECTIONS = r".*layers\.\d+\.(?!.*experts?\.).*(proj(_\w+|ection)?|(input|expert)_gate)|.*per_layer_model_projection"
BY_ROW = ["queries and values", "all, rank-stabilised", "patterns", "one layer"]


def load_decoder(folder, precision="fp32"):
    config = ModelConfig(name="model", verifier={"model": folder, "precision": precision})
    return load_verifier(config, read_architectures(config), kernels=CpuKernels(1)).runner.decoder


def logits_with(decoder, source):
    adapter = source and decoder.adapters.read(source)
    if adapter:
        decoder.adapters.add(adapter)
    rows = load_pass(decoder, TOKENS.tolist(), [SEGMENT])
    decoder.workspace.adapter_slots.fill_(decoder.adapters.slot(adapter and adapter.digest))
    return decoder.logits(decoder.forward(rows, is_adapted=True))


def peft_logits(base, adapter):
    model = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    return PeftModel.from_pretrained(model, adapter)(TOKENS[None]).logits[0]


@pytest.mark.parametrize(
    "name",
    ["llama, odd sizes", "qwen2", "phi3", "granite, experts", "gemma4, small", "gemma4, large", "qwen3_5, experts"],
)
def test_every_kind_of_projection_matches_peft(tmp_path, name):
    family, config = FAMILIES[name]
    base = save_checkpoint(tmp_path / "base", family, **config)
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=PROJECTIONS)
    decoder = load_decoder(base)
    logits = logits_with(decoder, adapter)
    torch.testing.assert_close(logits, peft_logits(base, adapter), atol=4e-4, rtol=0)
    assert distance(logits, logits_with(decoder, None)) > 0.05


def test_a_recorded_pass_serves_adapters_that_come_and_go(verifier, tmp_path):
    decoder = load_decoder(verifier)
    plain = logits_with(decoder, None)
    for index, form in enumerate(BY_ROW):
        adapter = save_adapter(verifier, tmp_path / form, **FORMS[form])
        torch.testing.assert_close(logits_with(decoder, adapter), peft_logits(verifier, adapter), atol=3e-4, rtol=0)
        if index == 1:
            decoder.adapters.remove(decoder.adapters.read(str(tmp_path / BY_ROW[0])).digest)
    assert len(decoder.adapters) == 3
    assert torch.equal(logits_with(decoder, None), plain)
    assert torch.equal(decoder.logits(run_segments(decoder, TOKENS.tolist(), [SEGMENT])), plain)


def test_it_takes_only_its_own_memory(verifier, tmp_path):
    source = save_adapter(verifier, tmp_path, r=3, target_modules="all-linear")
    stored = sum(tensor.numel() for tensor in load_file(tmp_path / "adapter_model.safetensors").values())
    changes = load_decoder(verifier, "bf16").adapters.read(source).changes
    assert sum(change.down.nbytes + change.up.nbytes for change in changes) == 2 * stored
    assert check_adapter(source, read_architecture(verifier)) == 2 * stored


def test_it_is_added_to_a_quantised_checkpoint(verifier, tmp_path):
    model, weights = save_packed(verifier, tmp_path / "awq", "awq", group_size=32)
    adapter = save_adapter(verifier, tmp_path / "adapter", target_modules="all-linear")
    expected = peft_logits(save_dense(verifier, tmp_path / "dense", weights), adapter)
    decoder = load_decoder(model, None)
    assert distance(logits_with(decoder, adapter), expected) < 0.08 < distance(logits_with(decoder, None), expected)


@pytest.mark.parametrize("form", sorted(FORMS.keys() - BY_ROW))
def test_what_rows_cannot_choose_is_named(verifier, tmp_path, form):
    with pytest.raises(ConfigError, match=r"(uses DoRA|changes \S+), so .* `verifier.adapter`"):
        check_adapter(save_adapter(verifier, tmp_path, **FORMS[form]), read_architecture(verifier))


def test_a_vision_tower_may_be_targeted_only_if_it_was_not_trained(video_model, tmp_path):
    base = video_model("llava_onevision")
    source = save_adapter(base, tmp_path, AutoModelForImageTextToText, target_modules=["q_proj"])
    with pytest.raises(ConfigError, match="changes vision_tower"):
        check_adapter(source, read_architecture(base))
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    untrained = {name: 0 * each for name, each in tensors.items() if "vision" in name and "lora_B" in name}
    save_file(tensors | untrained, tmp_path / "adapter_model.safetensors")
    assert check_adapter(source, read_architecture(base)) > 0


def test_a_damaged_or_foreign_one_is_named(verifier, tmp_path):
    adapters = load_decoder(verifier).adapters
    good = save_adapter(verifier, tmp_path / "good", target_modules=["up_proj"])
    tensors = load_file(f"{good}/adapter_model.safetensors")
    down, up = sorted(tensors)[:2]
    for changed, cause in [
        ({up: tensors[up] * torch.nan}, "no matrix of finite numbers"),
        ({up: tensors[up][:, :3].contiguous()}, "different ranks"),
        ({up: tensors[up][:90]}, r"another model: its \S+ is \(90, 64\), not \(96, 64\)"),
        ({down: tensors[down][:, :32].contiguous()}, "another model"),
        ({down: None}, "only one of the two matrices"),
    ]:
        folder = shutil.copytree(good, tmp_path / "bad", dirs_exist_ok=True)
        kept = {name: each for name, each in (tensors | changed).items() if each is not None}
        save_file(kept, folder / "adapter_model.safetensors")
        with pytest.raises(ConfigError, match=cause):
            adapters.read(str(folder))
    edit_json(f"{good}/adapter_config.json", {"r": 8})
    with pytest.raises(ConfigError, match="config says rank 8"):
        adapters.read(good)
    with pytest.raises(ConfigError, match="rank above 256"):
        adapters.read(save_adapter(verifier, tmp_path / "wide", r=257, target_modules=["up_proj"]))
