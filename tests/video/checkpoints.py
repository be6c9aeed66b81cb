"""Small random video checkpoints, written by transformers."""

import zlib

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.families import FAMILIES as DECODERS
from tests.tiny_models import END_TOKEN_ID, byte_tokenizer, fill_buffers

FAMILIES = ("smolvlm", "llava_onevision", "qwen2_5_vl")
# Each with its decoder in `tests.families`.
_CURRENT = {
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3, experts",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5, experts",
    "gemma3": "gemma3",
    "gemma4": "gemma4, small",
    "gemma4, large": "gemma4, large",
    "gemma4_unified": "gemma4, unified",
    "mistral3": "ministral3",
}
CURRENT_FAMILIES = tuple(_CURRENT)
TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
MEDIA_TOKENS = {
    "smolvlm": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILE_TOKENS],
    "llava_onevision": ["<image>", "<video>"],
    "qwen2_5_vl": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "mistral3": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
    "gemma3": ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
    "gemma4": ["<|image>", "<|image|>", "<image|>", "<|video|>", "<|audio>", "<|audio|>", "<audio|>"],
}
MEDIA_TOKENS |= {
    name: MEDIA_TOKENS["gemma4" if "gemma" in name else "qwen2_5_vl"] for name in _CURRENT.keys() - MEDIA_TOKENS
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
    }
    text |= (DECODERS[_CURRENT[family]][1] if family in _CURRENT else {}) | text_config
    model_type = family.partition(",")[0]
    describers = {"smolvlm": _smolvlm, "llava_onevision": _llava_onevision, "qwen2_5_vl": _qwen}
    describers |= {"gemma3": _gemma3, "gemma4": _gemma4, "gemma4_unified": _gemma4_unified, "mistral3": _mistral3}
    describe = describers.get(model_type, _qwen3)
    config, processor = describe(tokenizer, text, tokenizer.convert_tokens_to_ids(MEDIA_TOKENS[family]))
    config["vision_config"] |= vision_config or {}
    config = AutoConfig.for_model(model_type, tie_word_embeddings=text["tie_word_embeddings"], **config)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            # Drawn at one height, so that models with differently padded vocabularies share their rows.
            shape = max(0 if "experts" in name else 512, len(parameter)), *parameter.shape[1:]
            values, blur = torch.randn(2, *shape, generator=generator)[:, : len(parameter)]
            scale = min(0.2, 2 / parameter[0].numel() ** 0.5)
            parameter.copy_(scale * (values + jitter * blur) + ("norm" in name or "ln_q" in name))
    fill_buffers(model)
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


def _qwen3(tokenizer, text, token_ids):
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 44, "num_heads": 2, "num_position_embeddings": 16}
    vision |= {"patch_size": 8, "out_hidden_size": text["hidden_size"]}
    if "linear_key_head_dim" not in text:
        vision["deepstack_visual_indexes"] = [0, 1]
    rope = text.get("rope_parameters", {"rope_type": "default", "rope_theta": 1e4}) | {"mrope_section": [4, 2, 1]}
    names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
    config = dict(zip(names, token_ids, strict=True))
    config |= {"text_config": text | {"rope_parameters": rope}, "vision_config": vision}
    media = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
    # The budget is the whole clip's, so that longer clips get smaller frames.
    clip_size = {"shortest_edge": 32 * 32, "longest_edge": 5 * 64 * 48}
    return config, transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=8, min_pixels=32 * 32, max_pixels=160 * 160),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(patch_size=8, size=clip_size, cap_pixels_per_frame=False),
        chat_template=_template(media | {"text": "{{ part.text }}"}),
    )


def _name_tokens(tokenizer, token_ids, names):
    tokenizer._set_model_specific_special_tokens(
        dict(zip(names, tokenizer.convert_ids_to_tokens(token_ids), strict=True))
    )


def _gemma3(tokenizer, text, token_ids):
    _name_tokens(tokenizer, token_ids, ["boi_token", "image_token", "eoi_token"])
    config = dict(zip(["boi_token_index", "image_token_index", "eoi_token_index"], token_ids, strict=True)) | {
        "text_config": text,
        "vision_config": _SIGLIP | {"image_size": 40, "patch_size": 4, "vision_use_head": False},
        "mm_tokens_per_image": 25,  # more than the window
    }
    return config, transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 40, "width": 40}),
        tokenizer,
        image_seq_length=25,
        chat_template=_template({"image": "<start_of_image>", "text": "{{ part.text }}"}),
    )


def _gemma4_tokens(tokenizer, token_ids):
    kinds = ["boi", "image", "eoi", "video", "boa", "audio", "eoa"]
    _name_tokens(tokenizer, token_ids, [f"{kind}_token" for kind in kinds])
    tokenizer.pad_token = tokenizer.eos_token  # its processor always pads
    return {f"{kind}_token_id": token_ids[kinds.index(kind)] for kind in ("boi", "image", "eoi", "video", "audio")}


def _gemma4(tokenizer, text, token_ids):
    is_small = text["hidden_size_per_layer_input"] > 0
    vision = _SIGLIP | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
    geometry = {"patch_size": 4, "pooling_kernel_size": 2}
    config = {
        **_gemma4_tokens(tokenizer, token_ids),
        "text_config": text | {"pad_token_id": 5, "vocab_size_per_layer_input": text["vocab_size"]},
        "vision_config": vision | geometry | {"use_clipped_linears": is_small, "standardize": not is_small},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2} if is_small else None,
    }
    return config, transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=140, **geometry),
        tokenizer,
        transformers.Gemma4VideoProcessor(max_soft_tokens=70, num_frames=4, **geometry),
        chat_template=_template({"image": "<|image|>", "video": "<|video|>", "text": "{{ part.text }}"}),
    )


def _gemma4_unified(tokenizer, text, token_ids):
    geometry = {"patch_size": 4, "pooling_kernel_size": 2}
    config = {
        **_gemma4_tokens(tokenizer, token_ids),
        "text_config": text | {"pad_token_id": 5, "sliding_window": 140},  # as published, no shorter than an image
        "vision_config": geometry | {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 256},
        "audio_config": {"audio_embed_dim": 16},
    }
    return config, transformers.Gemma4UnifiedProcessor(
        transformers.Gemma4UnifiedAudioFeatureExtractor(),
        transformers.Gemma4UnifiedImageProcessor(max_soft_tokens=140, **geometry),
        tokenizer,
        transformers.Gemma4UnifiedVideoProcessor(max_soft_tokens=70, num_frames=4, **geometry),
        chat_template=_template({"image": "<|image|>", "video": "<|video|>", "text": "{{ part.text }}"}),
    )


def _mistral3(tokenizer, text, token_ids):
    config = {
        "text_config": text | {"model_type": "ministral3"},
        "vision_config": _SIGLIP | {"model_type": "pixtral", "image_size": 96, "patch_size": 6},
        "image_token_index": token_ids[0],
    }
    return config, transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(size={"longest_edge": 96}, patch_size=6),
        tokenizer,
        patch_size=6,
        spatial_merge_size=2,
        chat_template=_template({"image": "[IMG]", "text": "{{ part.text }}"}),
    )
