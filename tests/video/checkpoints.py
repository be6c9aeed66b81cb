"""Small random video checkpoints, written by transformers."""

import zlib

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.checkpoints import END_TOKEN_ID, byte_tokenizer

FAMILIES = ("smolvlm", "llava_onevision", "qwen2_5_vl")
TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
MEDIA_TOKENS = {
    "smolvlm": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILE_TOKENS],
    "llava_onevision": ["<image>", "<video>"],
    "qwen2_5_vl": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_video_checkpoint(folder, family, *, seed=0, jitter=0.0, special=True, vision_config=None, **text_config):
    """Returns the folder's path. With `jitter`, a blurred copy of the seed's model: a fallible drafter.

    A frame takes 16 tokens (SmolVLM) or 9 (LLaVA); a pair of 64x48 frames takes 12 (Qwen).
    """
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(MEDIA_TOKENS[family], special_tokens=special)
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": END_TOKEN_ID,
        "pad_token_id": None,
    } | text_config
    describe = {"smolvlm": _smolvlm, "llava_onevision": _llava_onevision, "qwen2_5_vl": _qwen}[family]
    config, processor = describe(tokenizer, text, tokenizer.convert_tokens_to_ids(MEDIA_TOKENS[family]))
    config["vision_config"] |= vision_config or {}
    config = AutoConfig.for_model(family, tie_word_embeddings=text["tie_word_embeddings"], **config)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            # Drawn at one height, so that models with differently padded vocabularies share their rows.
            shape = max(512, len(parameter)), *parameter.shape[1:]
            values, blur = torch.randn(2, *shape, generator=generator)[:, : len(parameter)]
            scale = min(0.2, 2 / parameter[0].numel() ** 0.5)
            parameter.copy_(scale * (values + jitter * blur) + ("norm" in name or "ln_q" in name))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def _template(*passes):
    """Each pass goes over a message's parts, and spells those of the types that it names."""
    loops = "".join(
        "{% for part in message.content %}"
        + "".join(f"{{% if part.type == '{kind}' %}}{spelling}{{% endif %}}" for kind, spelling in spellings.items())
        + "{% endfor %}"
        for spellings in passes
    )
    return (
        "{% for message in messages %}<|start|>{{ message.role }}{{ '\\n' }}" + loops + "<|end|>{% endfor %}"
        "<|start|>assistant{{ '\\n' }}"
    )


def _smolvlm(tokenizer, text, token_ids):
    config = {
        "text_config": text | {"model_type": "llama"},
        "vision_config": _SIGLIP | {"image_size": 32, "patch_size": 4},
        "scale_factor": 2,
        "image_token_id": token_ids[0],
    }
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    sampling = {"fps": 1, "max_frames": 8, "video_size": {"longest_edge": 32}}
    return config, transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(**sizes),
        tokenizer,
        transformers.SmolVLMVideoProcessor(**sizes, video_sampling=sampling),
        image_seq_len=16,
        chat_template=_template({"text": "{{ part.text }}", "image": "<image>"}),  # as published, without videos
    )


def _llava_onevision(tokenizer, text, token_ids):
    # As published: patches do not fill a tile, their number a side is odd, and media come before text.
    tilings = [[32 * rows, 32 * columns] for rows in (1, 2, 3) for columns in (1, 2, 3)]
    vision = {"model_type": "siglip_vision_model", "image_size": 32, "patch_size": 6, "vision_use_head": False}
    config = {
        "text_config": text | {"model_type": "qwen2"},
        "vision_config": _SIGLIP | vision,
        "image_grid_pinpoints": tilings,
        "vision_aspect_ratio": "anyres_max_4",
        "image_token_index": token_ids[0],
        "video_token_index": token_ids[1],
    }
    size = {"height": 32, "width": 32}
    return config, transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=tilings),
        tokenizer,
        transformers.LlavaOnevisionVideoProcessor(size=size, image_mean=[0.5] * 3, image_std=[0.5] * 3),
        num_image_tokens=25,
        vision_feature_select_strategy="full",
        vision_aspect_ratio="anyres_max_4",
        chat_template=_template({"image": "<image>"}, {"video": "<video>"}, {"text": "{{ part.text }}"}),
    )


def _qwen(tokenizer, text, token_ids):
    pairs = text["hidden_size"] // text["num_attention_heads"] // 2
    sections = [pairs - 2 * (3 * pairs // 8), 3 * pairs // 8, 3 * pairs // 8]
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 44, "num_heads": 2, "fullatt_block_indexes": [1]}
    geometry = {"patch_size": 8, "window_size": 32, "tokens_per_second": 2, "out_hidden_size": text["hidden_size"]}
    names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
    config = dict(zip(names, token_ids, strict=True)) | {
        "text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}}
        | text,
        "vision_config": vision | geometry,
    }
    sizes = {"patch_size": 8, "min_pixels": 32 * 32, "max_pixels": 160 * 160}
    media = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
    return config, transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(**sizes, cap_pixels_per_frame=False),
        chat_template=_template(media | {"text": "{{ part.text }}"}),
    )
