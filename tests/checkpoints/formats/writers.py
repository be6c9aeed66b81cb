"""Quantised copies of a checkpoint. Each writer returns the path, and the weights as its library reads them."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.tiny_models import CHAT_TEMPLATE, CONTROL_TOKENS, edit_json

Type = gguf.GGMLQuantizationType
# The gguf package reads K-quants but does not make them. Any bytes will do, except where the fp16 factors lie.
_FP16_PLACES = {Type.Q4_K: slice(0, 4), Type.Q5_K: slice(0, 4), Type.Q6_K: slice(208, 210), Type.Q2_K: slice(80, 84)}
_FP16_PLACES |= dict.fromkeys((Type.IQ4_NL, Type.IQ4_XS), slice(0, 2))


def save_dense(original, folder, weights):
    """The original, with these weights in fp32."""
    shutil.copytree(original, folder)
    tensors = load_file(folder / "model.safetensors") | weights
    save_file({name: tensor.float().contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return str(folder)


def save_gguf(original, path, type_of, architecture="llama", metadata=(), tensors=(), **writer_options):
    """Of a Llama. `type_of` gets each matrix's name in the file. `tensors` are further ones, as lists."""
    config = json.loads(Path(original, "config.json").read_text())
    vocabulary = json.loads(Path(original, "tokenizer.json").read_text())["model"]["vocab"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in CONTROL_TOKENS else 1 for token in tokens])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(CHAT_TEMPLATE)
    for key, value in dict(metadata).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    weights = {}
    for name, weight in load_file(Path(original, "model.safetensors")).items():
        rows = np.arange(len(weight))
        if count := heads.get(name.split(".")[-2]):
            rows = rows.reshape(count, 2, -1).swapaxes(1, 2).flatten()
        stored_name = names.get_name(name, try_suffixes=[".weight", ".bias"])
        kind = Type[type_of(stored_name)] if weight.ndim == 2 else Type.F32
        data = _to_blocks(weight.numpy()[rows], kind)
        writer.add_tensor(stored_name, data, raw_dtype=kind)
        weights[name] = torch.from_numpy(gguf.dequantize(data, kind)[rows.argsort()])
    for name, values in dict(tensors).items():
        writer.add_tensor(name, np.array(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path), weights


def _to_blocks(weight, kind):
    if kind not in _FP16_PLACES:
        return gguf.quantize(weight, kind)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    generator = np.random.default_rng(int(1e6 * abs(weight[0, 0])))
    blocks = generator.integers(256, size=(weight.size // block_size, block_bytes), dtype=np.uint8)
    sizes = {Type.Q4_K: [2e-4, 1.5e-3], Type.Q5_K: [1e-4, 1.5e-3], Type.Q6_K: [4e-5], Type.Q2_K: [1, 1]}
    sizes |= {Type.IQ4_NL: [1e-3], Type.IQ4_XS: [5e-5]}
    factors = sizes[kind] * generator.uniform(0.5, 1, (len(blocks), 1))
    blocks[:, _FP16_PLACES[kind]] = factors.astype(np.float16).view(np.uint8)
    return blocks.reshape(len(weight), -1)


def save_compressed(original, folder, groups):
    """As llmcompressor does with no calibration. `groups` are the config's."""
    model = AutoModelForCausalLM.from_pretrained(original)
    for table in model.get_input_embeddings(), model.get_output_embeddings():
        table.bfloat16()  # as published checkpoints keep them
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            rows, columns = torch.atleast_2d(module.weight_scale).shape
            blocks = module.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            scales, zero_points = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            module.weight_scale.data = scales.view(module.weight_scale.shape)
            module.weight_zero_point.data = zero_points.view(module.weight_scale.shape)
            if hasattr(module, "input_scale"):
                module.input_scale.data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(original, folder)
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, folder / "model.safetensors")
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    return str(folder), {name: weight.data for name, weight in model.named_parameters() if name.endswith(".weight")}


def save_packed(original, folder, method, bits=4, group_size=64, **settings):
    """GPTQ or AWQ, by their layouts: the libraries' own packers need a compiler or a GPU."""

    def pack(values, places):
        words = values.long().unflatten(1, (-1, 32 // bits))[..., places] << torch.arange(0, 32, bits)
        return words.sum(-1).to(torch.int32)

    places = [0, 2, 4, 6, 1, 3, 5, 7] if method == "awq" else list(range(32 // bits))
    shutil.copytree(original, folder)
    tensors = {name: tensor.half() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight, module = tensors.pop(name).float(), name.removesuffix(".weight")
        generator = torch.Generator().manual_seed(0)
        channels = torch.randperm(weight.shape[1], generator=generator)
        group_ids = (channels if settings.get("desc_act") else channels.sort().values) // group_size
        shape = len(weight), weight.shape[1] // group_size
        scales = ((1 + torch.rand(shape, generator=generator)) * 0.7 / 2**bits).half()
        zeros = 2 ** (bits - 1) + torch.randint(-2, 3, shape, generator=generator) * (not settings.get("sym"))
        codes = (weight / scales[:, group_ids] + zeros[:, group_ids]).round().clamp(0, 2**bits - 1)
        weights[name] = (codes - zeros[:, group_ids]) * scales[:, group_ids].float()
        is_first_version = method == "gptq" and settings.get("checkpoint_format") != "gptq_v2"
        tensors[f"{module}.qweight"] = pack(codes.T, places) if method == "awq" else pack(codes, places).T
        tensors[f"{module}.qzeros"] = pack(zeros.T - int(is_first_version), places)
        tensors[f"{module}.scales"] = scales.T
        if method == "gptq":
            tensors[f"{module}.g_idx"] = group_ids.int()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = {"quant_method": method, "bits": bits, "group_size": group_size, **settings}
    edit_json(folder / "config.json", {"quantization_config": config})
    return str(folder), weights


def save_fp8(original, folder):
    """In blocks, as Qwen and DeepSeek publish them. The last block of a side may be short."""
    shutil.copytree(original, folder)
    tensors = load_file(folder / "model.safetensors")
    weights = {name: tensors[name].bfloat16() for name in ("model.embed_tokens.weight", "lm_head.weight")}
    tensors |= weights
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        rows, columns = tensors[name].shape
        scales = 2e-3 * (1 + torch.rand(-(-rows // 96), -(-columns // 128), generator=torch.Generator().manual_seed(0)))
        spread = scales.repeat_interleave(96, 0).repeat_interleave(128, 1)[:rows, :columns]
        tensors[name] = (tensors[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
        weights[name] = tensors[name].float() * spread
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [96, 128]}})
    return str(folder), weights
