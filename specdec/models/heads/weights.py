"""Loads a head's tensors, and takes from the verifier those that it leaves out."""

import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.architectures.head_specs import HeadSpec
from specdec.architectures.specs import AttentionSpec
from specdec.checkpoints.head_configs import MTP
from specdec.checkpoints.matrices import Storage
from specdec.checkpoints.reader import Channels, Linear, Reader
from specdec.checkpoints.tensors import Checkpoint, Renamed, TensorSource
from specdec.errors import ConfigError
from specdec.kernels.interface import Kernels, Matrix, Norm
from specdec.models.aux_states import AuxStatesWeights
from specdec.models.layer import Layer
from specdec.models.weights import Weights
from specdec.parallel.sharding import WHOLE
from specdec.precision import Precision

_EMBEDDING = "model.embed_tokens.weight"
_OUTPUT = "lm_head.weight"
_FOR_TRAINING = re.compile(r"t2d|verifier_(norm|lm_head)\.weight|.*rotary_emb\.inv_freq")
_STATE_NORMS = {
    "EAGLE-3": "model.layers.0.hidden_norm",
    "MTP": "model.pre_fc_norm_hidden",
    "DFlash": "model.hidden_norm",
    "DSpark": "model.hidden_norm",
}


@dataclass(frozen=True)
class Lender:
    """The verifier, as far as a head borrows from it."""

    architecture: Architecture
    tensors: TensorSource  # the whole checkpoint
    text_tensors: TensorSource
    weights: Weights
    is_whole: bool  # and not one rank's part


@dataclass(frozen=True)
class Markov:
    """DSpark's correction from the previous token, and its estimate that a guess will be accepted."""

    table: Matrix
    projection: Matrix
    confidence: Tensor | None  # over the normalised state, and the table's row if it is that long
    confidence_bias: float


@dataclass(frozen=True)
class HeadWeights(Weights):
    aux_states: AuxStatesWeights
    token_ids: Tensor | None  # the verifier's for each output, if the head knows only some
    state_norm: Norm
    embedding_norm: Norm | None = None
    joining: Linear | None = None  # MTP's, from an embedding and a state to its layer's input
    context: list[Linear] | None = None  # a block head's, from features to each layer's keys and values
    markov: Markov | None = None


def load_head(
    model: str, architecture: Architecture, kernels: Kernels, precision: Precision, lender: Lender
) -> HeadWeights:
    spec = architecture.head
    assert spec
    source = _mtp_tensors(lender.tensors) if model == MTP else _head_tensors(Checkpoint(model))
    reader = Reader(source, architecture, kernels, precision, Storage(), WHOLE, source.names(), {})
    size = architecture.hidden_size
    first_layer = reader.for_layer(0)
    weights = HeadWeights(
        embedding=_embedding(reader, lender),
        layer_inputs=None,
        layers=[Layer.load(layer, reader.for_layer(index)) for index, layer in enumerate(architecture.layers)],
        final_norm=reader.norm("model.norm", size),
        head=_output(reader, spec, lender),
        aux_states=_aux_states(reader, spec, lender),
        token_ids=_token_ids(reader, spec),
        state_norm=reader.norm(_STATE_NORMS[spec.kind], size),
    )
    if spec.kind == "EAGLE-3":
        weights = replace(weights, embedding_norm=first_layer.norm("input_layernorm", size))
    elif spec.kind == "MTP":
        joining = reader.linear([("model.fc", reader.hidden)], Channels(2 * size))
        weights = replace(weights, embedding_norm=reader.norm("model.pre_fc_norm_embedding", size), joining=joining)
    else:
        weights = replace(weights, context=_context(reader), markov=_markov(reader, spec))
    reader.check_all_read()
    weights.tune(kernels)
    return weights


def _head_tensors(source: TensorSource) -> TensorSource:
    """Under a decoder's names."""
    stored_names = {}
    for stored_name in source.names():
        name = re.sub(r"^midlayer\.", "layers.0.", stored_name.removeprefix("model."))
        if not _FOR_TRAINING.fullmatch(name):
            stored_names[name if name == _OUTPUT else f"model.{name}"] = stored_name
    return Renamed(source, stored_names)


def _mtp_tensors(source: TensorSource) -> TensorSource:
    names = [name for name in source.names() if re.match(r"(model\.)?mtp\.", name)]
    if not names:
        raise ConfigError(f"{source.name} was saved without its MTP layer, so leave out `drafter: mtp`")
    return Renamed(source, {f"model.{name.partition('mtp.')[2]}": name for name in names})


def _embedding(reader: Reader, lender: Lender) -> Matrix:
    shape = reader.architecture.vocab_size, reader.architecture.hidden_size
    if reader.has(_EMBEDDING):
        return reader.pack_table(reader.part(_EMBEDDING, *shape))
    if shape[1] != lender.architecture.hidden_size:
        raise ConfigError(f"{reader.source.name}: the tensor embed_tokens.weight is missing")
    return lender.weights.embedding if lender.is_whole else _copy_of(_EMBEDDING, reader, lender)


def _output(reader: Reader, spec: HeadSpec, lender: Lender) -> Matrix:
    """A block head reads it once for all its rows, so the verifier's serves only if it is as cheap as a copy."""
    if reader.has(_OUTPUT) or spec.num_outputs != reader.architecture.vocab_size:
        return reader.pack_table(reader.part(_OUTPUT, spec.num_outputs, reader.architecture.hidden_size))
    own = lender.weights.head
    is_as_cheap = own.format.bits <= reader.precision.for_vocabulary.weight_bits
    if lender.is_whole and is_as_cheap and own.outputs == spec.num_outputs:
        return own
    return _copy_of(_OUTPUT if _OUTPUT in lender.text_tensors else _EMBEDDING, reader, lender)


def _copy_of(name: str, reader: Reader, lender: Lender) -> Matrix:
    table = lender.text_tensors.read(name, lender.architecture.vocab_size, lender.architecture.hidden_size)
    return reader.pack_table(table[: reader.architecture.vocab_size, :])


def _token_ids(reader: Reader, spec: HeadSpec) -> Tensor | None:
    """`d2t` holds offsets, not ids."""
    vocab_size = reader.architecture.vocab_size
    if spec.num_outputs == vocab_size:
        reader.unread.discard("model.d2t")
        return None
    token_ids = torch.arange(spec.num_outputs) + reader.tensor("model.d2t", spec.num_outputs).long()
    if token_ids.min() < 0 or token_ids.max() >= vocab_size:
        raise ConfigError(f"{reader.source.name}: d2t leads past the vocabulary of {vocab_size}")
    return token_ids.to(reader.kernels.device)


def _aux_states(reader: Reader, spec: HeadSpec, lender: Lender) -> AuxStatesWeights:
    aux_states = spec.aux_states
    joined_size = len(aux_states.layers) * aux_states.verifier_size
    norms: list[Norm | None] = []
    for index, layer in enumerate(aux_states.layers):
        if aux_states.norm == "each":
            norms.append(reader.norm(f"model.fc_norm.{index}", aux_states.verifier_size))
        else:
            is_final = aux_states.norms_last_state and layer == len(lender.architecture.layers)
            norms.append(lender.weights.final_norm if is_final else None)
    if spec.kind == "MTP":
        return AuxStatesWeights(aux_states.layers, norms, None, None)
    # Raw hidden states have large outliers, so this is treated as the vocabulary is.
    projection = reader.pack_table(reader.part("model.fc.weight", reader.architecture.hidden_size, joined_size))
    joined_norm = reader.norm("model.input_norm", joined_size) if aux_states.norm == "joined" else None
    return AuxStatesWeights(aux_states.layers, norms, joined_norm, projection)


def _context(reader: Reader) -> list[Linear]:
    linears = []
    for index, attention in enumerate(reader.architecture.blocks(AttentionSpec)):
        keys = Channels(attention.num_kv_heads * attention.head_dim)
        projections = [("self_attn.k_proj", keys), ("self_attn.v_proj", keys)]
        linears.append(reader.for_layer(index).linear(projections, reader.hidden))
    return linears


def _markov(reader: Reader, spec: HeadSpec) -> Markov | None:
    confidence = "model.confidence_head.proj"
    if not spec.markov_rank:
        reader.unread.difference_update({f"{confidence}.weight", f"{confidence}.bias"})
        return None
    table = reader.part("model.markov_head.markov_w1.weight", reader.architecture.vocab_size, spec.markov_rank)
    projection = reader.part("model.markov_head.markov_w2.weight", spec.num_outputs, spec.markov_rank)
    markov = Markov(reader.pack_table(table), reader.pack_table(projection), None, 0)
    if not reader.has(f"{confidence}.weight"):
        return markov
    size = reader.architecture.hidden_size
    if reader.shape(f"{confidence}.weight") != (1, size):  # it also reads the table's row
        size += spec.markov_rank
    weight = reader.vector(reader.tensor(f"{confidence}.weight", 1, size)[0])
    return replace(markov, confidence=weight, confidence_bias=float(reader.tensor(f"{confidence}.bias", 1)))
