"""A checkpoint whose weights are set by hand, so that it makes given tool calls in turn, and then says that it is done.

It has Qwen3.5's template, and a token for each byte and for each piece of a call. Its one attention head finds the
latest cue in the context: a task's name, or the beginning of the call before. The next token follows from that cue and
the last token.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.templates import save_with_template

DONE = "The task is done."
CONTEXT_LENGTH = 1 << 17
_THOUGHT = "I know what to do.\n"
_WIDTH = 64  # the first half says which token this is, and the second which cue was found
_HEAD = _WIDTH // 2
_SURE = 20.0


def save_scripted(folder, tasks):
    """`tasks` has each one's calls, as a name and arguments, by a word that its prompt holds. No tool is used twice."""
    steps = []  # a cue, and the pieces of the call that follows it
    for cue, calls in tasks.items():
        for name, arguments in calls:
            head = f"\n<function={name}>\n"
            rest = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
            steps.append((cue, head, f"{rest}</function>\n"))
            cue = head
    pieces = list(dict.fromkeys([_THOUGHT, DONE, *(piece for step in steps for piece in step)]))
    sizes = {"hidden_size": _WIDTH, "head_dim": _HEAD, "vocab_size": 320, "max_position_embeddings": CONTEXT_LENGTH}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    rope = {"rope_type": "default", "rope_theta": 1e12}  # which leaves a head's last channel still
    save_with_template(folder, "qwen3.5", pieces, rope_parameters=rope, **sizes)

    token_ids = AutoTokenizer.from_pretrained(folder).get_vocab()
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        _set_weights(model, token_ids, ["</think>", "<tool_call>", "</tool_call>", *pieces], steps)
    model.save_pretrained(folder)
    return str(folder)


def _set_weights(model, token_ids, pieces, steps):
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)
    channels = {piece: 1 + place for place, piece in enumerate(pieces)}  # any other token has the first
    embedding = model.model.embed_tokens.weight
    embedding[:, 0] = 1
    for piece, channel in channels.items():
        embedding[token_ids[piece]] = torch.eye(_WIDTH)[channel]

    attention = model.model.layers[0].self_attn
    attention.q_proj.weight[-1, :_HEAD] = 1
    attention.v_proj.weight[:, :_HEAD] = torch.eye(_HEAD) / _WIDTH**0.5
    attention.o_proj.weight[_HEAD:] = torch.eye(_HEAD)
    cues = list(dict.fromkeys(piece for cue, head, _ in steps for piece in (cue, head)))
    for rank, cue in enumerate(cues, 1):
        attention.k_proj.weight[-1, channels[cue]] = 3 * rank

    output = model.lm_head.weight
    output[token_ids[_THOUGHT], 0] = 2 * _SURE
    follows = [(_THOUGHT, "</think>"), ("</think>", DONE), (DONE, "<|eos|>"), ("</tool_call>", "<|eos|>")]
    for cue, head, rest in steps:
        follows += [(head, rest), (rest, "</tool_call>")]
        # These win only where both the last token and the cue are theirs.
        for last, piece in ("</think>", "<tool_call>"), ("<tool_call>", head):
            output[token_ids[piece], [channels[last], _HEAD + channels[cue]]] = 1.5 * _SURE
    for last, piece in follows:
        output[token_ids[piece], channels[last]] = 2 * _SURE
