"""`specdec plan` on a config alone counts what a quantisation config leaves out at 16 bits."""

import json

import pytest

from specdec.config import WorkerConfig
from specdec.plan.memory import weight_bytes
from tests.checkpoints.formats.test_formats import compressed

LAYERS, HIDDEN, INNER, VOCABULARY = 80, 8192, 28672, 49152
ATTENTION = LAYERS * HIDDEN * (2 * HIDDEN + 2 * HIDDEN // 8)
MLP = LAYERS * 3 * HIDDEN * INNER
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
FP8 = {"quant_method": "fp8"}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj"]
WHOLE_NAMES = [f"model.layers.{index}.self_attn.{name}" for index in range(LAYERS) for name in PROJECTIONS]
INT4 = {"num_bits": 4, "group_size": 128}


def planned_bytes(folder, settings, **changes):
    config = {
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": VOCABULARY,
        "quantization_config": settings,
    }
    (folder / "config.json").write_text(json.dumps(config | changes))
    return weight_bytes(WorkerConfig(model=str(folder), precision="bf16"))


@pytest.mark.parametrize(
    ("settings", "attention_bits", "mlp_bits"),
    [
        (GPTQ, 4.125, 4.125),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}}}, 16, 4.125),
        (GPTQ | {"dynamic": {"+:.*attn.*": {"bits": 8, "group_size": 32}, "-:.*": {}}}, 8.5, 16),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj", "mlp.gate_proj"], ["mlp.down_proj"]]}, 16, 4.125),
        (GPTQ | {"quant_method": "awq", "modules_to_not_convert": ["self_attn"]}, 16, 4.1875),
        (FP8 | {"modules_to_not_convert": ["lm_head", *WHOLE_NAMES]}, 16, 8),
        (FP8 | {"modules_to_not_convert": ["model.layers.*.mlp"]}, 8, 16),
        (FP8 | {"ignored_layers": WHOLE_NAMES}, 16, 8),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "llm_int8_skip_modules": PROJECTIONS}, 16, 4.5),
        (compressed({"ignore": ["lm_head", "re:.*self_attn.*"]}, **INT4), 16, 4.125),
        (compressed({"ignore": ["lm_head", *WHOLE_NAMES]}, **INT4), 16, 4.125),
        (compressed({"config_groups": {"only": {"targets": WHOLE_NAMES, "weights": INT4}}}), 4.125, 16),
    ],
)
def test_each_formats_way_of_leaving_modules_out(tmp_path, settings, attention_bits, mlp_bits):
    bits = ATTENTION * attention_bits + MLP * mlp_bits + 2 * VOCABULARY * HIDDEN * 16
    assert planned_bytes(tmp_path, settings) == pytest.approx(bits / 8, rel=1e-4)


def test_experts_that_are_left_out(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 1024, "model_type": "qwen3_moe"}
    whole = planned_bytes(tmp_path, FP8, **experts)
    partly = planned_bytes(tmp_path, FP8 | {"modules_to_not_convert": ["model.layers.1.mlp.experts"]}, **experts)
    assert partly - whole == pytest.approx(4 * 3 * 1024 * HIDDEN, rel=1e-3)

    experts = {"model_type": "gpt_oss", "num_local_experts": 4}
    whole = planned_bytes(tmp_path, {"quant_method": "mxfp4"}, **experts)
    partly = planned_bytes(tmp_path, {"quant_method": "mxfp4", "modules_to_not_convert": ["layers.1"]}, **experts)
    assert partly - whole == pytest.approx(4 * 3 * INNER * HIDDEN * 1.5, rel=0.05)
