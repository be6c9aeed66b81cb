"""The text that a model is calibrated on, as samples of equal length."""

import math
import os
from pathlib import Path

import torch
from torch import Tensor

from specdec.errors import ConfigError, SpecdecError
from specdec.jsonl import read_objects
from specdec.progress import LoggedProgress, logger
from specdec.text.tokenizer import ModelTokenizer

SAMPLE_LENGTH = 512
_LEAST_TOKENS = 16


def read_samples(path: Path, tokenizer: ModelTokenizer, num_tokens: int, length: int) -> Tensor:
    """[samples, tokens], evenly spread over a text file or over JSON Lines."""
    read = _read_lines if path.suffix.lower() in (".jsonl", ".json") else _read_text
    stream = torch.tensor(read(path, tokenizer), dtype=torch.long)
    if len(stream) < _LEAST_TOKENS:
        raise ConfigError(f"{path} holds {len(stream)} tokens, too few to calibrate on")
    if len(stream) < num_tokens:
        logger.warning("%s holds only %d tokens, and %d were asked for", path, len(stream), num_tokens)

    length = min(length, len(stream))
    num_available = len(stream) // length
    count = min(math.ceil(num_tokens / length), num_available)
    starts = [index * num_available // count * length for index in range(count)]
    samples = torch.stack([stream[start : start + length] for start in starts])
    if beginning := tokenizer.encode(""):  # without its first token, a model's activations are nothing like the usual
        samples[:, 0] = beginning[0]
    return samples


def write_samples(model: str, tokenizer: ModelTokenizer, num_tokens: int, length: int) -> Tensor:
    """The model's own text, which it writes in 4 bits. A chat model writes the user's turns too."""
    from specdec.engine.engine import Engine

    prompt = _start_of_a_chat(tokenizer)[: length // 2]
    count = math.ceil(num_tokens / length)
    settings = {"max_tokens": length - len(prompt), "ignore_eos": True, "temperature": 1, "top_p": 0.95, "top_k": 0}
    requests = [{"prompt_token_ids": prompt, "seed": seed, **settings} for seed in range(count)]
    logger.info("no calibration file is given, so the model writes %d tokens of its own", count * length)
    samples = []
    verifier = {"model": model, "precision": "w4a8"}
    with Engine(verifier, speculation="off", context_length=length, max_sequences=16) as engine:
        replies = engine.generate_many(requests)
        for reply in LoggedProgress(replies, total=count, desc="writing calibration text", unit="samples"):
            if isinstance(reply, SpecdecError):
                raise reply
            samples.append(prompt + reply.token_ids)
    return torch.tensor(samples)


def _start_of_a_chat(tokenizer: ModelTokenizer) -> list[int]:
    """The tokens before the user's first word."""
    if not tokenizer.template:
        return tokenizer.encode("") or sorted(tokenizer.end_token_ids)[:1] or [0]
    chats = [tokenizer.encode_chat([{"role": "user", "content": word}]) for word in ("a", "b")]
    return list(os.path.commonprefix(chats)) or chats[0]  # noqa: RUF071 - these are no paths


def _read_text(path: Path, tokenizer: ModelTokenizer) -> list[int]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text: {error}") from None
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8 text: it holds NUL bytes")
    return tokenizer.encode(text)


def _read_lines(path: Path, tokenizer: ModelTokenizer) -> list[int]:
    token_ids = []
    with path.open("rb") as file:
        for number, line in read_objects(file):
            match line:
                case {"messages": [dict(), *_] as messages} if all(isinstance(each, dict) for each in messages):
                    token_ids += tokenizer.encode_chat(messages)
                case {"text": str(text)} | {"prompt": str(text)} | {"turns": [str(text), *_]}:
                    token_ids += tokenizer.encode(f"{text}\n\n")
                case SpecdecError():
                    raise ConfigError(f"{path}, line {number}: {line}")
                case _:
                    raise ConfigError(f"{path}, line {number}: expected `messages`, `text`, `prompt` or `turns`")
    return token_ids
