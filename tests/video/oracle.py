"""What transformers makes of a chat with clips and images, in fp32 with eager attention."""

import io
from dataclasses import dataclass
from functools import cache

import av
import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata


@dataclass
class RawClip:
    frames: np.ndarray  # all of them: uint8 [count, height, width, 3]
    fps: float
    indices: list[int]  # of those that the model gets


def raw_clip(data, timestamps=None):
    """A clip of a steady rate, decoded plainly. The model gets the frames at `timestamps`, or all."""
    with av.open(io.BytesIO(data)) as container:
        fps = float(container.streams.video[0].guessed_rate)
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    return RawClip(frames, fps, [round(time * fps) for time in timestamps] if timestamps else list(range(len(frames))))


def raw_image(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


@dataclass
class Outputs:
    token_ids: list[int]  # of the prompt
    logits: torch.Tensor  # [tokens, vocabulary], over the prompt and the continuation
    attentions: torch.Tensor  # [layers of full attention, heads, tokens, tokens]
    embeddings: torch.Tensor  # [tokens, hidden], as the decoder gets them
    positions: np.ndarray | None  # [3, prompt tokens], for M-RoPE


@cache
def load_processor(folder):
    return AutoProcessor.from_pretrained(folder)


@cache
def load_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def _as_images(messages, media):
    """Gemma 3 and Mistral 3 know no video, so each frame becomes an image after its time."""
    [message], items, parts, images = messages, iter(media), [], []
    for part in message["content"]:
        if part["type"] == "video":
            clip = next(items)
            for index in clip.indices:
                parts += [{"type": "text", "text": f"Frame at 00:{int(index / clip.fps):02d}:"}, {"type": "image"}]
                images.append(Image.fromarray(clip.frames[index]))
        else:
            parts.append(part)
            images += [next(items)] if part["type"] == "image" else []
    return [message | {"content": parts}], images


def processor_inputs(folder, messages, media=()):
    """`media` holds a `RawClip` or a PIL image for each video or image part of the messages."""
    processor, arguments = load_processor(folder), {}
    if not hasattr(processor, "video_processor"):
        messages, media = _as_images(messages, media)
    if images := [item for item in media if not isinstance(item, RawClip)]:
        arguments["images"] = [images]
    if clips := [item for item in media if isinstance(item, RawClip)]:
        arguments["videos"] = [clip.frames[clip.indices] for clip in clips]
        arguments["do_sample_frames"] = False
        arguments["video_metadata"] = [
            VideoMetadata(len(clip.frames), clip.fps, duration=len(clip.frames) / clip.fps, frames_indices=clip.indices)
            for clip in clips
        ]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(text=[text], return_tensors="pt", **arguments)


def model_outputs(folder, messages, media=(), continuation=()):
    """One pass over the prompt and the token ids of `continuation`, which must hold no placeholder.

    transformers cannot run SmolVLM on a clip beside an image, nor it or LLaVA on clips of unequal length.
    """
    model, inputs = load_model(folder), dict(processor_inputs(folder, messages, media))
    token_ids = inputs["input_ids"][0].tolist()
    inputs["input_ids"] = torch.tensor([token_ids + list(continuation)])
    del inputs["attention_mask"]
    positions = None
    for name in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(continuation)))
    if model.config.model_type.startswith("qwen"):
        inputs["position_ids"] = model.model.get_rope_index(**inputs)[0]
        positions = inputs["position_ids"][:, 0, : len(token_ids)].numpy()
    seen = {}
    hook = model.get_decoder().register_forward_pre_hook(lambda _, __, named: seen.update(named), with_kwargs=True)
    with hook, torch.no_grad():
        outputs = model(**inputs, output_attentions=True, use_cache=False)
    kinds = getattr(model.config.text_config, "layer_types", None) or ["full_attention"] * len(outputs.attentions)
    kinds = [kind for kind in kinds if kind != "linear_attention"]
    full = [weights for weights, kind in zip(outputs.attentions, kinds, strict=True) if kind == "full_attention"]
    return Outputs(token_ids, outputs.logits[0], torch.cat(full), seen["inputs_embeds"][0], positions)
