"""Small random checkpoints, written by transformers."""

import json
import shutil
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerFast

from specdec.checkpoints.formats.bitsandbytes import quantize_nf4

CONTROL_TOKENS = ["<|start|>", "<|end|>"]
END_TOKEN_ID = 1
VOCAB_SIZE = 258
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "<|start|>assistant{{ '\\n' }}"
)


def byte_tokenizer(reverse=False):
    """A token for each byte, so that every character beyond ASCII is split."""
    tokens = CONTROL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=CHAT_TEMPLATE)


def save_checkpoint(folder, family="llama", *, seed=0, jitter=0.0, spread=0.2, tokenizer=None, **config):
    """Returns the folder's path. With `jitter`, a blurred copy of the seed's model: a fallible drafter."""
    defaults = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": END_TOKEN_ID,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **defaults | config))
    with torch.no_grad():
        for index, (name, parameter) in enumerate(model.named_parameters()):
            generator = torch.Generator().manual_seed(1000 * seed + index)
            # Drawn at one height, so that models with differently padded vocabularies share their rows.
            height = len(parameter) if "experts" in name else max(512, len(parameter))
            values, blur = torch.randn(2, height, *parameter.shape[1:], generator=generator)[:, : len(parameter)]
            parameter.copy_(spread * (values + jitter * blur) + ("norm" in name or name.endswith("scale")))
    fill_buffers(model)
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)


def fill_buffers(model):
    """Gemma 4 learns these too, and their initial values would hide a mistake."""
    values = {"layer_scalar": 0.8, "_min": -2, "_max": 2.5, "std_bias": 0.3, "std_scale": 0.7}
    for name, buffer in model.named_buffers():
        for ending, value in values.items():
            if name.endswith(ending):
                buffer.fill_(value)


def edit_json(path, changes):
    """Sets keys of a JSON file's object."""
    path = Path(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_quantized(original, folder, model_class=AutoModelForCausalLM, **settings):
    """A copy of a checkpoint in 4 bits, as bitsandbytes writes it."""
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    quantize_nf4(torch.zeros(1, 64))  # imports bitsandbytes our way, which fetches no code from the hub
    quantization = BitsAndBytesConfig(load_in_4bit=True, **settings)
    model_class.from_pretrained(original, quantization_config=quantization, device_map="cpu").save_pretrained(folder)
    return str(folder)


def load_dequantized(folder, model_class=AutoModelForCausalLM, **options):
    """A 4-bit checkpoint in fp32, as bitsandbytes reads it."""
    model, shapes = model_class.from_pretrained(folder, dtype=torch.float32, **options), {}
    # On AVX-512 it misreads a block that spans two rows, so it gets each matrix as one row.
    for name, weight in model.named_parameters():
        if state := getattr(weight, "quant_state", None):
            shapes[name], state.shape = state.shape, torch.Size([1, state.shape.numel()])
    model = model.dequantize()
    for name, shape in shapes.items():
        model.get_parameter(name).data = model.get_parameter(name).data.view(shape)
    return model
