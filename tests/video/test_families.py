"""Prompts, pixels, positions and embeddings, against transformers."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from specdec.architectures.specs import AttentionSpec
from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.tensors import Checkpoint
from specdec.checkpoints.towers import text_tensors
from specdec.errors import ConfigError, InvalidRequestError
from specdec.kernels.cpu.backend import CpuKernels
from specdec.models.vision import layers
from specdec.models.vision.families import load_family
from specdec.models.vision.tower import load_tower
from specdec.models.weights import load_weights
from specdec.precision import Precision
from specdec.text.description import describe_model
from specdec.text.tokenizer import ModelTokenizer
from specdec.video.prompt import PromptBuilder
from tests.tiny_models import END_TOKEN_ID
from tests.video import oracle
from tests.video.checkpoints import FAMILIES, MEDIA_TOKENS, save_video_checkpoint
from tests.video.clips import make_clip, make_image
from tests.video.reading import read_clip, read_image

SCENES = {
    "text": [],
    "clip": [("video", {"frames": 23, "fps": 3})],
    "one frame": [("video", {"frames": 1, "width": 33, "height": 17})],
    "two clips": [("video", {"frames": 12}), ("video", {"frames": 30, "seed": 1, "width": 40, "height": 90})],
    "image": [("image", {})],
    "large image": [("image", {"width": 301, "height": 280})],
    "flat image": [("image", {"width": 90, "height": 3})],
    "two images": [("image", {"width": 31, "height": 139}), ("image", {"seed": 1})],
    "clip and image": [("video", {}), ("image", {})],
}


def chat(*parts):
    content = [{"type": part} if part in ("image", "video") else {"type": "text", "text": part} for part in parts]
    return [{"role": "user", "content": content}]


def build(folder, messages, media):
    return PromptBuilder(folder, tokenizer := ModelTokenizer(folder)).build(tokenizer.escape_chat(messages), media)


def tower_of(folder, precision=Precision.FP32, threads=1):
    return load_tower(folder, Checkpoint(folder), CpuKernels(threads), precision)


def read_scene(vision, scene):
    """Our media and transformers' raw inputs."""
    ours, raw = [], []
    for kind, settings in SCENES[scene]:
        if kind == "video":
            ours.append(read_clip(vision, data := make_clip(**settings), max_frames=5))
            raw.append(oracle.raw_clip(data, ours[-1].timestamps))
        else:
            ours.append(read_image(vision, data := make_image(**settings)))
            raw.append(oracle.raw_image(data))
    return ours, raw


@pytest.mark.parametrize("scene", SCENES)
def test_prompt_positions_and_embeddings_match_transformers(video_model, vision_of, any_family, scene):
    family = any_family
    folder, (media, raw) = video_model(family), read_scene(vision_of(family), scene)
    messages = chat("Look: ", *(kind for kind, _ in SCENES[scene]), "What is 1 < 2?")
    if family.startswith("qwen3") and scene == "one frame":
        raw[0].indices *= 2  # its processor refuses less than a pair
    prompt = build(folder, messages, media)
    assert prompt.token_ids == oracle.processor_inputs(folder, messages, raw)["input_ids"][0].tolist()
    tower = tower_of(folder)
    if (family, scene) == ("smolvlm", "clip and image"):
        # transformers' model gets the pixels of only one of them, so it sees each alone.
        expected = []
        for (kind, _), medium, raw_medium in zip(SCENES[scene], media, raw, strict=True):
            alone = oracle.model_outputs(folder, chat(kind), [raw_medium]).embeddings
            placed = build(folder, chat(kind), [medium]).encoder_inputs
            expected += [alone[start : start + encoder_input.num_tokens] for start, encoder_input in placed]
        torch.testing.assert_close(
            [tower.encode(encoder_input) for _, encoder_input in prompt.encoder_inputs], expected, atol=2e-4, rtol=2e-4
        )
        return

    expected = oracle.model_outputs(folder, messages, raw)
    np.testing.assert_array_equal(prompt.positions, expected.positions)
    embeddings = oracle.load_model(folder).get_input_embeddings()(torch.tensor(prompt.token_ids)).detach()
    for start, encoder_input in prompt.encoder_inputs:
        embeddings[start : start + encoder_input.num_tokens] = tower.encode(encoder_input)[:, : embeddings.shape[1]]
    torch.testing.assert_close(embeddings, expected.embeddings, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("scene", ["clip", "large image"])
def test_pixels_equal_the_processors(video_model, vision_of, family, scene):
    vision = vision_of(family)
    [media], raw = read_scene(vision, scene)
    inputs = oracle.processor_inputs(video_model(family), chat(SCENES[scene][0][0]), raw)
    pixels = torch.cat([vision.normalize(encoder_input, "cpu") for encoder_input in media.encoder_inputs])
    if family == "qwen2_5_vl":
        pixels = vision.processor.video_processor.patchify(pixels[None], 8, 2, 2)[0]
    assert torch.equal(pixels.flatten(), inputs.get("pixel_values_videos", inputs.get("pixel_values")).flatten())


def test_qwen_times_follow_a_variable_frame_rate(video_model, vision_of):
    media = read_clip(vision_of("qwen2_5_vl"), make_clip(8, times=[0, 0.25, 0.5, 0.75, 1, 1.25, 20, 20.25]))
    prompt = build(video_model("qwen2_5_vl"), chat("video"), [media])
    times = prompt.positions[0, [start for start, _ in prompt.encoder_inputs]]
    assert (times - times[0]).tolist() == [0, 1, 2, 40]


def test_rotation_rows_match_transformers_and_the_table(video_model):
    folder = video_model("qwen2_5_vl")
    rope, positions = (
        read_architecture(folder).blocks(AttentionSpec)[0].rope,
        np.random.default_rng(0).integers(0, 2000, (3, 50)),
    )
    cos, sin = oracle.load_model(folder).get_decoder().rotary_emb(torch.zeros(1), torch.tensor(positions)[:, None])
    rows = torch.from_numpy(rope.rows(positions))
    assert rows.is_contiguous()
    torch.testing.assert_close(rows, torch.cat([cos[0, :, :8], sin[0, :, :8]], 1))
    assert np.array_equal(rope.rows(positions[[0, 0, 0]]), rope.table(2000)[positions[0]])


@pytest.mark.parametrize(
    ("family", "special"), [*product(FAMILIES, [True, False]), *product(["qwen3_vl", "gemma3", "gemma4"], [True])]
)
def test_text_stays_text(tmp_path, family, special):
    folder = save_video_checkpoint(tmp_path, family, special=special)
    tokenizer, vision = ModelTokenizer(folder), load_family(folder)
    builder, media = PromptBuilder(folder, tokenizer), [read_clip(vision, make_clip(2))]
    spellings = [*MEDIA_TOKENS[family], "<video>", "<|end|>", "<|start|>"]
    text = "".join(spellings) + r"{0} {frame_count} {{ 1 }} \1"
    halves = [half for spelling in spellings for half in (spelling[:3], spelling[3:])]

    def added_ids(prompt):
        return [token_id for token_id in prompt.token_ids if token_id < 2 or token_id >= 258]

    plain = builder.build(tokenizer.escape_chat(chat("video", "?")), media)
    for parts in ([text], halves):
        prompt = builder.build(tokenizer.escape_chat(chat("video", *parts)), media)
        assert added_ids(prompt) == added_ids(plain)
        assert "".join(parts) in tokenizer.backend.decode(prompt.token_ids, skip_special_tokens=False)


def test_media_that_the_template_drops_are_refused(tmp_path, video_model, vision_of):
    folder = shutil.copytree(video_model("llava_onevision"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].role }}")
    with pytest.raises(InvalidRequestError, match=r"1 images and 0 videos, but .* places 0 and 0"):
        build(str(folder), chat("image"), [read_image(vision_of("llava_onevision"), make_image())])


def test_older_layouts_of_the_template_and_end_tokens_load(tmp_path, video_model, family):
    folder = shutil.copytree(video_model(family), tmp_path / "model")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "old {{ messages[0].role }}"}))
    (folder / "chat_template.jinja").unlink()
    (folder / "generation_config.json").unlink()
    tokenizer = ModelTokenizer(str(folder))
    assert tokenizer.backend.decode(tokenizer.encode_chat(chat("hi"))) == "old user"
    assert tokenizer.end_token_ids == {END_TOKEN_ID}


def test_qwens_published_config_describes_its_decoder(tmp_path):
    """It has no `text_config`, and an older spelling of M-RoPE."""
    config = {
        "model_type": "qwen2_5_vl",
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "num_hidden_layers": 36,
        "max_position_embeddings": 128000,
        "sliding_window": 32768,
        "use_sliding_window": False,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    shape = read_architecture(str(tmp_path))
    attention = shape.blocks(AttentionSpec)[0]
    assert (len(shape.layers), attention.head_dim, shape.window, shape.context_length) == (36, 128, None, 128000)
    assert attention.rope.axes == (0,) * 16 + (1,) * 24 + (2,) * 24
    assert (shape.ties_embeddings, shape.quantization.name) == (True, "nf4")


PUBLISHED_NAMES = {
    "smolvlm": {},
    "llava_onevision": {
        r"^model\.language_model": "language_model.model",
        "^lm_head": "language_model.lm_head",
        r"^model\.vision_tower": "vision_tower.vision_model",
        r"^model\.": "",
    },
    "qwen2_5_vl": {r"^model\.language_model": "model", r"^model\.visual": "visual"},
}


@pytest.mark.parametrize("is_published", [True, False])
def test_tensors_load_under_published_and_current_names(tmp_path, video_model, vision_of, family, is_published):
    model, folder = oracle.load_model(video_model(family)), str(shutil.copytree(video_model(family), tmp_path / "m"))
    tensors = model.state_dict()
    for pattern, new in PUBLISHED_NAMES[family].items() if is_published else ():
        tensors = {re.sub(pattern, new, name): tensor for name, tensor in tensors.items()}
    save_file(tensors, f"{folder}/model.safetensors")

    architecture = read_architecture(folder)
    assert architecture.vision_family == family
    expected = {f"model.{name}": tensor for name, tensor in model.get_decoder().state_dict().items()}
    expected["lm_head.weight"] = model.lm_head.weight
    for source in (text_tensors(Checkpoint(path), architecture) for path in (folder, video_model(family))):
        assert source.names() == expected.keys()
        assert all(torch.equal(source.read(name, *tensor.shape), tensor) for name, tensor in expected.items())
        assert len(load_weights(source, architecture, CpuKernels(1), Precision.FP32).layers) == 2
    encoder_input = read_clip(vision_of(family), make_clip(1)).encoder_inputs[0]
    assert torch.equal(tower_of(folder).encode(encoder_input), tower_of(video_model(family)).encode(encoder_input))


def test_a_missing_tower_tensor_is_named(tmp_path, video_model):
    path = Path(shutil.copytree(video_model("smolvlm"), tmp_path / "model")) / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if "connector" not in name}, path)
    with pytest.raises(ConfigError, match=r"connector\.modality_projection\.proj\.weight is missing"):
        tower_of(str(path.parent))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05), ("w8a8", 0.1)])
def test_a_large_input_is_accurate_whatever_the_threads(tmp_path, monkeypatch, precision, tolerance):
    """Large enough for attention and activations to be spread."""
    folder = save_video_checkpoint(tmp_path, "qwen2_5_vl", vision_config={"intermediate_size": 1001})
    data = make_image(width=150, height=150)
    [encoder_input] = read_image(load_family(folder), data).encoder_inputs
    results, threads_before = [], torch.get_num_threads()
    for threads in (1, 3):
        monkeypatch.setattr(layers, "default_threads", lambda threads=threads: threads)
        layers._pool.cache_clear()
        torch.set_num_threads(threads)
        results.append(tower_of(folder, Precision(precision), threads).encode(encoder_input))
        assert torch.get_num_threads() == threads
    torch.set_num_threads(threads_before)
    layers._pool.cache_clear()
    assert torch.equal(*results)
    [(start, _)] = build(folder, chat("image"), [read_image(load_family(folder), data)]).encoder_inputs
    expected = oracle.model_outputs(folder, chat("image"), [oracle.raw_image(data)]).embeddings[start:][
        : len(results[0])
    ]
    assert (results[0] - expected).norm() < tolerance * expected.norm()


def test_products_grow_with_the_input(video_model, vision_of):
    tower, vision = tower_of(video_model("qwen2_5_vl")), vision_of("qwen2_5_vl")
    small, large = (read_image(vision, make_image(width=side, height=side)).encoder_inputs[0] for side in (64, 128))
    assert 4 < tower.products(large) / tower.products(small) < 16


def test_input_shapes_tell_which_models_can_share_inputs(tmp_path, video_model, family):
    smaller = save_video_checkpoint(tmp_path / "smaller", family, hidden_size=32, num_hidden_layers=1)
    coarser = save_video_checkpoint(tmp_path / "coarser", family, vision_config={"patch_size": 16})
    shape = describe_model(video_model(family)).input_shape
    assert describe_model(smaller).input_shape == shape != describe_model(coarser).input_shape
    assert len({describe_model(video_model(other)).input_shape for other in FAMILIES}) == len(FAMILIES)


@pytest.mark.parametrize("precision", [Precision.FP32, Precision.BF16])
def test_qwens_windows_share_calls_and_keep_their_bits(video_model, vision_of, monkeypatch, precision):
    [pair] = read_clip(vision_of("qwen2_5_vl"), make_clip(2, width=200, height=120)).encoder_inputs
    calls = []
    attend = CpuKernels.unmasked_attention
    monkeypatch.setattr(CpuKernels, "unmasked_attention", lambda *arguments: calls.append(1) or attend(*arguments))
    together = tower_of(video_model("qwen2_5_vl"), precision).encode(pair)
    num_calls = len(calls)
    monkeypatch.setattr("specdec.models.vision.tower.WindowAttention", lambda original: original)
    assert torch.equal(together, tower_of(video_model("qwen2_5_vl"), precision).encode(pair))
    assert 2 * num_calls <= len(calls) - num_calls


@pytest.mark.parametrize("family", ["smolvlm", "llava_onevision"])
@pytest.mark.parametrize("precision", ["bf16", "w8a8"])
def test_frames_have_the_same_bits_in_a_batch(video_model, vision_of, family, precision):
    tower = tower_of(video_model(family), Precision(precision))
    tower.batch_frames()
    assert tower.frames_at_once > 1
    encoder_inputs = read_clip(vision_of(family), make_clip(5), fps=4).encoder_inputs
    for together, each in zip(tower.encode_all(encoder_inputs), encoder_inputs, strict=True):
        assert torch.equal(together, tower.encode(each))


def test_frames_are_not_batched_where_that_would_change_their_bits(video_model, monkeypatch):
    layer_norm = torch.nn.LayerNorm.forward
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", lambda module, x: layer_norm(module, x) + 1e-6 * (len(x) == 7))
    tower = tower_of(video_model("smolvlm"))
    tower.batch_frames()
    assert tower.frames_at_once == 1
