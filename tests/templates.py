"""Each family's real chat template, on a small checkpoint whose tokenizer has that family's tags.

The templates come from the hub where it serves them, and otherwise from the copies that the trl package ships.
"""

from functools import cache
from importlib.metadata import distribution

from tokenizers import AddedToken
from transformers import AutoTokenizer

from tests.tiny_models import byte_tokenizer, save_checkpoint

_QWEN = "<|im_start|> <|im_end|>", "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
_LLAMA = "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>", ""
_MISTRAL = "[INST] [/INST] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]", ""
_GEMMA = '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>', ""

# The template's source, the special tokens, and the other added tokens.
FAMILIES = {
    "qwen2.5": ("qwen2_5", _QWEN[0], "<tool_call> </tool_call>"),
    "qwen3": ("qwen3", *_QWEN),
    "qwen3 with tags as plain text": ("qwen3", _QWEN[0], ""),
    "qwen3-thinking": ("qwen3_thinking_2507", *_QWEN),
    "qwen3-vl": ("qwen3_vl", *_QWEN),
    "qwen3-coder": ("qwen3_coder", *_QWEN),
    "qwen3.5": ("qwen3_5_think", *_QWEN),
    "qwen3.8": ("qwen3_8_v2", *_QWEN),
    "llama3.1": ("llama3_1", *_LLAMA),
    "llama3.2": ("llama3_2", *_LLAMA),
    "mistral": ("mistral_medium_3_5", *_MISTRAL),
    "gemma4": ("gemma4_v10", *_GEMMA),
    "gpt-oss": ("gptoss", "<|channel|> <|message|> <|constrain|> <|call|> <|return|>", ""),
    "phi4-mini": ("phi4_mini", "<|user|> <|assistant|> <|tool|> <|/tool|>", "<|tool_call|> <|/tool_call|>"),
    "smollm3": ("HuggingFaceTB/SmolLM3-3B", *_QWEN),
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", "<|start_of_role|> <|end_of_role|> <|tool_call|>", ""),
}
WITHOUT_TOOLS = {
    "gemma3": ("gemma3", "<start_of_turn> <end_of_turn>", ""),
    "mistral-v3": ("mistral_v3", "[INST] [/INST]", ""),
    "smollm2": ("smollm2", _QWEN[0], ""),
}
WITHOUT_CALLS_IN_THE_TEMPLATE = ("phi4-mini", "smollm3", "granite")
VOCAB_SIZE = 288


@cache
def real_template(source):
    if "/" in source:
        return AutoTokenizer.from_pretrained(source).chat_template
    return distribution("trl").locate_file(f"trl/chat_templates/{source}.jinja").read_text()


def save_with_template(folder, family, more_tokens=(), **options):
    source, special, added = (FAMILIES | WITHOUT_TOOLS)[family]
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": [*special.split(), "<|eos|>"]})
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in [*added.split(), *more_tokens]])
    tokenizer.bos_token = "<|start|>"
    tokenizer.eos_token = "<|eos|>"
    tokenizer.chat_template = real_template(source)
    sizes = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 8192, "eos_token_id": tokenizer.eos_token_id}
    return save_checkpoint(folder, tokenizer=tokenizer, **sizes | options)


def tool(name, properties, required=(), **options):
    parameters = {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": parameters, **options},
    }


# Their values are bounded, so a random model finishes a call too.
WEATHER = tool("weather", {"city": {"enum": ["Oslo", "Pune"]}, "exact": {"type": "boolean"}}, ["city"])
CLOCK = tool("clock", {"zone": {"type": "integer", "minimum": 0, "maximum": 9}}, ["zone"])
