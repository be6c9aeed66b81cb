from functools import cache

import pytest

from tests.tiny_models import save_checkpoint
from tests.video.checkpoints import save_video_checkpoint

# The family, and the published layers, heads and KV heads.
_LARGE_MODELS = {
    "llava-hf/llava-onevision-qwen2-72b-ov-hf": ("llava_onevision", 80, 64, 8),
    "llava-hf/llava-onevision-qwen2-7b-ov-hf": ("llava_onevision", 28, 28, 4),
    "Qwen/Qwen2.5-VL-72B-Instruct": ("qwen2_5_vl", 80, 64, 8),
    "Qwen/Qwen2.5-VL-32B-Instruct": ("qwen2_5_vl", 64, 40, 8),
    "Qwen/Qwen2.5-VL-7B-Instruct": ("qwen2_5_vl", 28, 28, 4),
}
_HEAD_SIZE = 8


@pytest.fixture(scope="session")
def narrowed(tmp_path_factory):
    """Gives a shipped config's `args` random weights, and changes nothing else but `device: cuda`.

    With `auto` a rank reserves a GPU just the same, and runs on the CPU when it finds that Ray has made that GPU up.
    """

    @cache
    def stand_in(model):
        folder = tmp_path_factory.mktemp("narrow")
        if "SmolVLM" in model:
            return save_video_checkpoint(folder, "smolvlm")
        if "SmolLM" in model:
            return save_checkpoint(folder, max_position_embeddings=8192)
        family, layers, heads, kv_heads = _LARGE_MODELS[model]
        return save_video_checkpoint(
            folder,
            family,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            hidden_size=heads * _HEAD_SIZE,
            intermediate_size=128,
            max_position_embeddings=32_768,
        )

    def narrow(args):
        for model in args["models"]:
            for worker in model["verifier"], model["drafter"]:
                if worker["model"] != "self":
                    worker["model"] = stand_in(worker["model"])
                if worker.get("device") == "cuda":
                    worker["device"] = "auto"
        return args

    return narrow
