"""Heads as the `speculators` package builds and runs them, beside transformers' hidden states."""

import json
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
from safetensors.torch import load_file, save_file
from torch.nn.attention import flex_attention
from transformers import AutoConfig, AutoModelForCausalLM

from tests.tiny_models import edit_json


def _by_broadcasting(mask_rule, prefix):
    """speculators' rules for masks work on whole grids, which is quicker than `vmap`."""
    return lambda *indices: mask_rule(*torch.meshgrid(*indices, indexing="ij"))


flex_attention._vmap_for_bhqkv = _by_broadcasting

# It imports these to read training data.
for _name in "datasets", "hs_connectors":
    sys.modules[_name] = MagicMock(__spec__=None)
try:
    import speculators
    from speculators.convert.mtp import MTPConverter
    from speculators.convert.mtp.converter import MTP_EXACT_REMAP, MTP_PREFIX_REMAP
    from speculators.proposals.greedy import GreedyTokenProposalConfig
finally:
    del sys.modules["datasets"], sys.modules["hs_connectors"]

LAYER = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_CLASSES = {
    "eagle3": (speculators.Eagle3SpeculatorConfig, speculators.Eagle3DraftModel),
    "dflash": (speculators.DFlashSpeculatorConfig, speculators.DFlashDraftModel),
    "dspark": (speculators.DSparkSpeculatorConfig, speculators.DSparkDraftModel),
    "mtp": (speculators.MTPSpeculatorConfig, speculators.MTPDraftModel),
}


def _build(kind, verifier, layer_config, **settings):
    config_class, model_class = _CLASSES[kind]
    layer_config._attn_implementation = "sdpa"
    method = speculators.SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig(name_or_path=verifier, architectures=[]),
    )
    model = model_class(config_class(transformer_layer_config=layer_config, speculators_config=method, **settings))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(0.15 * torch.randn(parameter.shape, generator=generator) + ("norm" in name))
    return model.eval()


class Head:
    """Of EAGLE-3, DFlash or DSpark. `taps` number the verifier's layers by their inputs."""

    def __init__(self, kind, verifier, taps, *, layer=(), known_tokens=None, verifier_model=None, **settings):
        self.kind = kind
        self.taps = list(taps)
        self.verifier = verifier_model or AutoModelForCausalLM.from_pretrained(verifier, dtype=torch.float32)
        self.vocab_size = self.verifier.get_input_embeddings().num_embeddings
        self.known_tokens = torch.tensor(list(known_tokens or range(self.vocab_size)))
        layer = {"model_type": "qwen3", "num_hidden_layers": 1 if kind == "eagle3" else 2} | LAYER | dict(layer)
        settings["eagle_aux_hidden_state_layer_ids" if kind == "eagle3" else "aux_hidden_state_layer_ids"] = self.taps
        if kind != "eagle3":
            settings = {"block_size": 5, "mask_token_id": 9} | settings
        layer_config = AutoConfig.for_model(vocab_size=self.vocab_size, **layer)
        self.model = _build(kind, verifier, layer_config, draft_vocab_size=len(self.known_tokens), **settings)
        with torch.no_grad():
            self.model.embed_tokens.weight.copy_(self.verifier.get_input_embeddings().weight)
            if known_tokens:
                self.model.d2t.copy_(self.known_tokens - torch.arange(len(self.known_tokens)))
                self.model.t2d[self.known_tokens] = True
            elif kind != "eagle3":
                self.model.lm_head.weight.copy_(self.verifier.get_output_embeddings().weight)

    def save(self, folder):
        self.model.save_pretrained(folder)
        return str(folder)

    def save_flat(self, folder, layout):
        """The same weights as SpecForge, z-lab or DeepSpec write them. They number a layer by its output."""
        self.save(folder)
        nested = json.loads((folder / "config.json").read_text())
        config = nested["transformer_layer_config"]
        tensors = load_file(folder / "model.safetensors")
        outputs = [aux_states - 1 for aux_states in self.taps]
        markov = {"markov_rank": nested.get("markov_rank", 0), "markov_head_type": "vanilla"}
        block = {"mask_token_id": 9, "target_layer_ids": outputs}
        config |= {
            "SpecForge EAGLE-3": {
                "architectures": ["LlamaForCausalLMEagle3"],
                "eagle_config": {"eagle_aux_hidden_state_layer_ids": outputs},
            },
            "SpecForge EAGLE-3, usual taps": {"architectures": ["LlamaForCausalLMEagle3"]},
            "DeepSpec EAGLE-3": {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": outputs},
            "z-lab DFlash": {"architectures": ["DFlashDraftModel"], "dflash_config": block},
            "SpecForge DSpark": {
                "architectures": ["DSparkDraftModel"],
                "dflash_config": block | markov | {"projector_type": "dspark"},
            },
            "DeepSpec DSpark": {"architectures": ["Qwen3DSparkModel"], **block, **markov},
        }[layout]
        if self.kind != "eagle3":
            config |= {"block_size": nested["block_size"], "num_target_layers": self.verifier.config.num_hidden_layers}
        elif layout.startswith("SpecForge"):
            config |= {"draft_vocab_size": nested["draft_vocab_size"], "fc_norm": nested.get("fc_norm", False)}
            tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
            del tensors["embed_tokens.weight"]
        (folder / "config.json").write_text(json.dumps(config))
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
        return str(folder)

    @torch.no_grad()
    def states(self, token_ids, **inputs):
        outputs = self.verifier(input_ids=torch.tensor([token_ids]), output_hidden_states=True, **inputs)
        return torch.cat([outputs.hidden_states[aux_states] for aux_states in self.taps], -1)

    @torch.no_grad()
    def logits(self, states, token_ids, path):
        """After these tokens and a draft's path, in the verifier's vocabulary. `states` lack the last."""
        if self.kind == "eagle3":
            own = self.eagle_steps(_padded(states, len(path)), (token_ids + path)[1:], len(path) + 1)
            own = own[-1][len(token_ids) - 2]
        else:
            own = self.block(states, token_ids, path)[0][len(path) + (not self.model.config.sample_from_anchor)]
        return torch.full((self.vocab_size,), -torch.inf).index_copy(0, self.known_tokens, own)

    def eagle_steps(self, states, next_token_ids, num_steps):
        """Its training pass: each step's logits at every position, given the true tokens."""
        steps = []
        token_ids = torch.tensor([next_token_ids])
        with self.model.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0])):
            self.model(states, token_ids, torch.zeros_like(token_ids), ttt_steps=num_steps)
        return steps

    def block(self, states, token_ids, path):
        """The logits of a block that is anchored at the last token, and DSpark's confidences."""
        size = self.model.block_size
        padded = token_ids + (path + [0] * size)[:size]
        return self.blocks(_padded(states, 1 + size), padded, [len(token_ids) - 1])

    @contextmanager
    def masked(self, anchor, masks):
        """Gives each layer a window, or None, and makes it causal or not. Its keys are a text's, then one block's."""
        rows = anchor + torch.arange(self.model.block_size)

        def replace_mask(window, is_causal, _, arguments, keywords):
            text = torch.arange(keywords["target_hidden"].shape[1])
            distances = rows[:, None] - torch.cat([text, rows])
            is_seen = torch.cat([text < anchor, rows >= 0]) & (distances.abs() < (window or torch.inf))
            return arguments, keywords | {"attention_mask": (is_seen & (distances >= 0) if is_causal else is_seen)}

        with ExitStack() as hooks:
            for layer, mask in zip(self.model.layers, masks, strict=True):
                hooks.enter_context(layer.register_forward_pre_hook(partial(replace_mask, *mask), with_kwargs=True))
            yield

    def blocks(self, states, token_ids, anchors):
        """Its training pass, given the true tokens."""
        token_ids = torch.tensor([token_ids])
        is_anchor = torch.zeros_like(token_ids)
        is_anchor[0, anchors] = 1
        with patch(f"speculators.models.{self.kind}.core.compute_metrics", return_value=(0, {})) as metrics:
            self.model(states, token_ids, is_anchor, states[..., :64], 0 * token_ids, max_anchors=len(anchors))
        logits, _, confidences, *_ = metrics.call_args.args
        return logits[0], confidences[0].sigmoid() if self.kind == "dspark" else None


class Mtp:
    """Adds random `mtp.*` tensors to a Qwen3.5 checkpoint, which speculators' converter then reads back."""

    def __init__(self, folder, verifier_model=None):
        self.verifier = verifier_model or AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        text_config = AutoConfig.from_pretrained(folder).get_text_config()
        self.model = _build("mtp", folder, text_config)
        tensors = load_file(Path(folder, "model.safetensors"))
        for name, tensor in self.model.mtp_layers.state_dict(prefix="mtp_layers.").items():
            tensors[_stored_name(name)] = tensor - int("norm" in name)  # its gains are stored less one
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, Path(folder, "model.safetensors"))
        config = json.loads(Path(folder, "config.json").read_text())
        changes = {"mtp_num_hidden_layers": 1}
        nested = {"text_config": config["text_config"] | changes} if "text_config" in config else changes
        edit_json(Path(folder, "config.json"), nested)
        self.model.load_state_dict(MTPConverter().convert_to_state_dict(folder), strict=False)

    @torch.no_grad()
    def states(self, token_ids, **inputs):
        return self.verifier(input_ids=torch.tensor([token_ids]), output_hidden_states=True, **inputs).hidden_states[-1]

    @torch.no_grad()
    def logits(self, states, token_ids, path, axes=None):
        embeddings = self.verifier.get_input_embeddings()(torch.tensor([(token_ids + path)[1:]]))
        for _ in range(len(path) + 1):
            length = states.shape[1]
            positions = torch.arange(length)[None] if axes is None else axes[:, None, 1 : length + 1]
            output = self.model.mtp_layers[0](
                hidden_states=states,
                token_embeddings=embeddings[:, :length],
                attention_mask=torch.ones(1, 1, length, length, dtype=torch.bool).tril(),
                position_embeddings=self.model.rotary_emb(states, positions.expand(3, 1, -1)),
            )
            states = torch.cat([states, output[:, -1:]], 1)
        return self.verifier.get_output_embeddings()(output[0, -1])


def _stored_name(name):
    for stored, converted in [*MTP_EXACT_REMAP.items(), *MTP_PREFIX_REMAP]:
        if name.startswith(converted):
            return stored + name.removeprefix(converted)
    raise KeyError(name)


def _padded(states, count):
    return torch.nn.functional.pad(states, (0, 0, 0, count))
