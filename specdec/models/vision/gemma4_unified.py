"""The unified Gemma 4, which has no tower of layers: each token's pixels are projected straight into the decoder."""

from typing import Any

from specdec.models.vision.gemma4 import Gemma4


class Gemma4Unified(Gemma4):
    unused_modules = ("embed_audio",)

    def __init__(self, model: str, config: Any) -> None:
        super().__init__(model, config)
        # Described as a tower without layers, whose patches are whole tokens.
        vision = config.vision_config
        vision.patch_size, vision.pooling_kernel_size = vision.model_patch_size, 1
        vision.hidden_size, vision.num_hidden_layers = vision.mm_embed_dim, 0
