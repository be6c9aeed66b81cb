"""Each way in which quantisers hold a layer's experts, in each family."""

import re
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from specdec.errors import ConfigError
from specdec.kernels.cpu.backend import CpuKernels
from tests.checkpoints.formats.test_bitsandbytes import distance
from tests.checkpoints.formats.writers import save_packed
from tests.families import FAMILIES, save_family
from tests.models.test_models import our_logits, their_logits
from tests.tiny_models import edit_json

STACK = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?")


def save_stacked(folder, name):
    """Returns its tensors as a loaded model holds them. Blocks of 64 rows straddle the gates and the ups."""
    size = {"moe_intermediate_size" if "moe_intermediate_size" in FAMILIES[name][1] else "intermediate_size": 96}
    tensors = AutoModelForCausalLM.from_pretrained(save_family(folder, name, **size)).state_dict()
    return {name: tensor.half().float() for name, tensor in tensors.items()}


def write(folder, tensors):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return str(folder)


def parts_of(name, stack, is_gpt_oss, is_fused):
    """Views of a stack, by the names of each expert's tensors."""
    experts, module, is_bias = STACK.fullmatch(name).groups()
    for expert, tensor in enumerate(stack.mT if is_gpt_oss and not is_bias else stack):
        parts = {module: tensor}
        if module == "gate_up" and not is_fused:
            halves = (tensor[::2], tensor[1::2]) if is_gpt_oss else tensor.chunk(2)
            parts = dict(zip(("gate", "up"), halves, strict=True))
        for key, part in parts.items():
            yield f"{experts}.{expert}.{key}_proj.{'bias' if is_bias else 'weight'}", part


@pytest.mark.parametrize(
    ("name", "is_fused"), [("gemma4, large", False), ("granite, experts", True), ("gpt_oss", False), ("gpt_oss", True)]
)
def test_experts_that_were_quantised_one_by_one(tmp_path, name, is_fused):
    original = tmp_path / "original"
    tensors = save_stacked(original, name)
    views = {key: tensor for key, tensor in tensors.items() if not STACK.fullmatch(key)}
    for key in filter(STACK.fullmatch, tensors):
        views |= dict(parts_of(key, tensors[key], name == "gpt_oss", is_fused))
    write(original, {key: tensor.clone() for key, tensor in views.items()})
    model, weights = save_packed(original, tmp_path / "awq", "awq", group_size=32)
    for key, weight in weights.items():
        views[key].copy_(weight)

    expected = their_logits(write(original, tensors))
    torch.testing.assert_close(our_logits(model, CpuKernels(1)), expected, atol=4e-4, rtol=0)
    assert distance(our_logits(model, CpuKernels(1), "w4a16"), expected) < 0.15


@pytest.mark.parametrize(
    ("name", "is_by_input"), [("qwen3, experts", False), ("qwen3, experts", True), ("granite, experts", False)]
)
def test_stacks_in_fp8(tmp_path, name, is_by_input):
    tensors = save_stacked(tmp_path / "dense", name)
    stored = dict(tensors)
    for key in filter(STACK.fullmatch, tensors):
        count, rows, columns = tensors[key].shape
        scales = 2e-3 * (1 + torch.rand(count, rows // 64, columns // 32, generator=torch.Generator().manual_seed(0)))
        spread = scales.repeat_interleave(64, 1).repeat_interleave(32, 2)
        codes = (tensors[key] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[key] = codes.float() * spread
        stored[key], stored[f"{key}_scale_inv"] = (codes.mT, scales.mT) if is_by_input else (codes, scales)
        stored[f"{key}_activation_scale"] = torch.ones(count)
    folder = shutil.copytree(tmp_path / "dense", tmp_path / "fp8")
    edit_json(folder / "config.json", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 32]}})

    model, expected = write(folder, stored), their_logits(write(tmp_path / "dense", tensors))
    torch.testing.assert_close(our_logits(model, CpuKernels(1)), expected, atol=4e-4, rtol=0)
    assert distance(our_logits(model, CpuKernels(1), None), expected) < 0.15
    del stored[next(key for key in stored if key.endswith("down_proj_scale_inv"))]
    with pytest.raises(ConfigError, match="down_proj_scale_inv must each hold all"):
        our_logits(write(folder, stored), CpuKernels(1))
