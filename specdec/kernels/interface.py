"""What every back end implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.kernels.activation import SILU, Activation, Weighting
from specdec.kernels.coded import Coded, Factors
from specdec.kernels.formats import HIGH_NIBBLES, SPLIT_INT8, WeightFormat
from specdec.kernels.fusion import block_height, fused_blocks, fused_shape
from specdec.kernels.low_rank import Adaptation
from specdec.kernels.machine import available_memory
from specdec.kernels.round.structs import STRUCTS
from specdec.kernels.waiting import Download, Stopwatch
from specdec.precision import GROUP_SIZE

LANES = 256  # for an operator of round/ whose loops are long


@dataclass(frozen=True)
class Matrix:
    """Weights of shape [outputs, inputs], laid out as the back end that packed them likes."""

    format: WeightFormat
    outputs: int
    inputs: int
    codes: tuple[Tensor, ...]  # of nibbles, first the highest four bits and then any others
    factors: Factors = field(default_factory=dict)
    wanted_activation_bits: int = 8
    is_rotated: bool = False  # by `quantization.rotate`, which `linear` then applies to the normalised input
    order: Tensor | None = None  # int32, from `Coded.in_groups`
    # A rank's share of a matrix must be summed as the whole is. So it has one of these:
    leaves: tuple[int, ...] = ()  # the borders among its inputs, with both ends; see leaves.py
    whole_outputs: int | None = None  # which a back end may cut its sums by, in place of `outputs`

    @property
    def activation_bits(self) -> int:
        return self.format.activation_bits(self.wanted_activation_bits)

    @property
    def stored_channels(self) -> int:
        return self.inputs if self.order is None else len(self.order)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.codes, *(each.values for each in self.factors.values())

    def for_drafting(self, activation_bits: int) -> "Matrix":
        """The cheapest product that the very same tensors allow."""
        matrix = replace(self, format=HIGH_NIBBLES, codes=self.codes[:1]) if self.format == SPLIT_INT8 else self
        return replace(matrix, wanted_activation_bits=activation_bits) if matrix.format.bits == 4 else matrix


class Norm(NamedTuple):
    """RMS normalisation."""

    gain: Tensor
    eps: float


class Heads(NamedTuple):
    """What attention does with each head, besides the rotation."""

    size: int
    scale: float  # on the scores
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    sinks: Tensor | None = None  # [heads]: a score that takes its share of the softmax, but has no value


@dataclass(frozen=True)
class Experts:
    """Gated MLPs of one shape. A matrix or bias stacks those held here, each padded to a multiple of 32 outputs."""

    count: int
    leaves: tuple[int, ...]  # the borders among the experts, from the first that is held to the end; see leaves.py
    top_k: int
    weighting: Weighting
    activation: Activation
    gate_up: Matrix
    down: Matrix
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    scales: Tensor | None = None  # [count], on the weights that the router gives

    @property
    def num_held(self) -> int:
        return self.leaves[-1] - self.leaves[0]


class DeltaRule(NamedTuple):
    """Gated DeltaNet's shape and small weights. Neighbouring value heads share a key head."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    convolution: Tensor  # [taps, channels of the queries, keys and values], the oldest token's tap first
    decay_rates: Tensor  # [value heads]. A token multiplies the state by `exp(-rate * softplus(input + bias))`.
    decay_biases: Tensor


class StateBatch(NamedTuple):
    """Each sequence's recurrent state, as int32 [rows] that are indexed by sequence.

    State `sources[s]` has taken in the sequence's first `start_lengths[s]` tokens; if that is 0, it is not read. The
    state after `store_lengths[s]` tokens of the trunk is written to `targets[s]`, unless that is -1.
    No target is a source.
    """

    sources: Tensor
    start_lengths: Tensor
    targets: Tensor
    store_lengths: Tensor


class AttentionBatch(NamedTuple):
    """Which keys each row attends to, as int32 tensors whose shapes depend on the row count alone.

    Sequence `s` owns rows `row_offsets[s]:row_offsets[s + 1]`, and its list of cache slots starts at
    `slots[slot_offsets[s]]`. A row sees the first `trunk_lengths[row]` slots of that list, then its
    branch, `slots[branch_offsets[row]:branch_offsets[row + 1]]`: those of its ancestors in a draft
    tree that the trunk does not hold, root first. Of all these it skips the first `first_keys[row]`, which
    lie behind its window. Their slots may hold anything.

    Sequences past the last are empty. Rows past `row_offsets[-1]` are padding: they write to a spare
    slot, and their output is unspecified.
    """

    positions: Tensor  # [rows], into the rotation table
    write_slots: Tensor  # [rows]
    trunk_lengths: Tensor  # [rows]
    first_keys: Tensor  # [rows]
    branch_offsets: Tensor  # [rows + 1]
    row_offsets: Tensor  # [rows + 1]
    slot_offsets: Tensor  # [rows + 1]
    slots: Tensor


class Draw(NamedTuple):
    """How to choose one row's token. The defaults are greedy and filter nothing."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise_key: int = 0


class Kernels(ABC):
    """The operators of a decoder on one device. Activations are contiguous fp32 [rows, channels].

    Every operator is row-invariant: the bits of a row's result depend on that row's inputs alone, not
    on the rows beside it, the thread count, or which slots hold its keys.
    """

    device: torch.device
    name: str  # the instruction set or GPU model
    build: str  # with `name`, all that decides a result's bits
    is_asynchronous = False  # whether reading a result on the host stalls the device
    captures_at_start = False  # the graph of every pass, in place of when a round first needs it
    default_max_rows = 128  # more would not raise the throughput, only the wait between tokens
    scale_bytes = 4  # that follow a head's codes in an int8 cache

    @abstractmethod
    def pack(self, blocks: Iterable[Tensor | Coded], outputs: int, inputs: int, weight_format: WeightFormat) -> Matrix:
        """Lays out a matrix that arrives in blocks of rows, each but the last a multiple of 32 high.

        The blocks are all `Coded` alike, with no act-order, or else all dense, and then it rounds them.
        """

    @abstractmethod
    def embed(self, token_ids: Tensor, table: Matrix, out: Tensor) -> None:
        """Looks up rows of `table`, which has no codebook and no order."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        out: Tensor,
        *,
        norm: Norm | None = None,
        addend: Tensor | None = None,
        bias: Tensor | None = None,
        gated: bool = False,
        activation: Activation = SILU,
        scale: float = 1,
        accumulate: bool = False,
    ) -> None:
        """Writes `scale * (norm(x) @ weight.T + addend + bias)` to `out`, or adds it with `accumulate`.

        With `gated`, outputs alternate between gate and up, and each pair gives `activation(gate) * up`.
        Rows of `out` may lie apart. `addend` is [rows, outputs].
        """

    @abstractmethod
    def shrink(self, x: Tensor, adaptation: Adaptation, out: Tensor) -> None:
        """Multiplies each leaf of a row by its adapter's `down`, for each projection.

        `out` is [rows, leaves, projections, MAX_RANK]. What lies past an adapter's rank stays as it was.
        """

    @abstractmethod
    def expand(self, reduced: Tensor, adaptation: Adaptation, out: Tensor) -> None:
        """Adds up the leaves that `reduced` has, and writes `scale * up` times that, or else zeros, as an addend."""

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        experts: Experts,
        out: Tensor,
        *,
        norm: Norm | None = None,
        scale: float = 1,
        accumulate: bool = False,
    ) -> None:
        """Sends `norm(x)` through each row's best experts, and sums the weighted outputs of those held here.

        Within a leaf the best comes first. Ties go to the lowest expert. `out` may be `x`.
        """

    @abstractmethod
    def rescale(
        self, x: Tensor, out: Tensor, *, norm: Norm | None = None, scale: float = 1, accumulate: bool = False
    ) -> None:
        """Writes `scale * norm(x)` to `out`, which may be `x`, or adds it with `accumulate`."""

    @abstractmethod
    def gate(self, gates: Tensor, values: Tensor, activation: Activation | None) -> None:
        """Overwrites `gates` with `activation(gates) * values`. None is the sigmoid. Rows of `values` may lie apart."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Overwrites `x` with `cap * tanh(x / cap)`."""

    @abstractmethod
    def attention(
        self, qkv: Tensor, cache: Tensor, batch: AttentionBatch, rotation: Tensor | None, out: Tensor, heads: Heads
    ) -> None:
        """Normalises and rotates queries and keys, caches keys and values, then attends.

        `cache` is one layer of `new_cache`. If `qkv` holds queries alone, another layer has filled it. A row of
        `rotation` is a position's cosines, then its sines, and turns as many of a head's leading channels. If its
        width is odd, its last number multiplies the queries.
        """

    @abstractmethod
    def delta_rule(
        self,
        x: Tensor,
        cache: Tensor,
        states: Tensor,
        batch: AttentionBatch,
        state_batch: StateBatch,
        rule: DeltaRule,
        out: Tensor,
    ) -> None:
        """Runs Gated DeltaNet's convolution and recurrence over the tokens that each row sees.

        A row of `x` holds queries, keys and values, then each value head's write strength, then its decay, all before
        their nonlinearities. The fp32 `cache`, a layer with one head, keeps each recent token's row twice: as it came,
        and as the recurrence takes it. So a row steps from its sequence's stored state through its ancestors, a
        token at a time, and a draft leaves no trace in any state. `states` is one layer of `new_states`.
        """

    @abstractmethod
    def top_tokens(self, logits: Tensor, draws: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
        """Each row's `count` best tokens (int32) and their scores, best first, ties to the lowest id.

        The first is the sampled token. A score is `(logit - the row's highest) / temperature + noise`, or
        at temperature 0 the logit itself. Top-k, top-p and min-p, in that order, give tokens the score
        -inf; each spares all the tokens tied at its border. `count` is at most the vocabulary's size.
        `draws` has the bytes of a `Draw` for each row.
        """

    @abstractmethod
    def log_sum_exp(self, logits: Tensor) -> Tensor:
        """What turns each row's logits into log-probabilities."""

    def pack_fused(self, parts: Sequence[Tensor], weight_format: WeightFormat, *, gated: bool) -> Matrix:
        """Packs `parts` as one matrix: stacked, or with `gated` row by row in turn."""
        outputs, inputs = fused_shape(parts)
        return self.pack(fused_blocks(parts, block_height(inputs), gated=gated), outputs, inputs, weight_format)

    def tune(self, matrices: Iterable[Matrix]) -> None:  # noqa: B027
        """Finds the fastest way to multiply by these, while their model loads. It changes no result."""

    def padded_size(self, head_dim: int) -> int:
        return head_dim

    def leaf_unit(self, weight_format: WeightFormat) -> int:
        """A matrix's leaves must meet at multiples of this."""
        return GROUP_SIZE

    def cache_width(self, head_dim: int, element_bytes: int) -> int:
        """The elements that one key or value takes in the cache. `cache_rows` says what they hold."""
        return self.padded_size(head_dim) + (self.scale_bytes if element_bytes == 1 else 0)

    def unmasked_attention(self, query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
        """A vision tower's, over [patches, heads, channels]. The operands may be rounded to `dtype`.

        `attention` caches all keys before it reads any, so every row's trunk can be the whole sequence.
        """
        rows, heads, head_dim = query.shape
        slots = torch.arange(rows + 1, dtype=torch.int32, device=self.device)
        zeros = torch.zeros_like(slots)
        one_sequence = slots.sign() * rows
        batch = AttentionBatch(
            positions=zeros[:rows],
            write_slots=slots[:rows],
            trunk_lengths=one_sequence[1:],
            first_keys=zeros[:rows],
            branch_offsets=zeros,
            row_offsets=one_sequence,
            slot_offsets=one_sequence,
            slots=slots,
        )
        qkv = torch.cat([query, key, value], 1).flatten(1)
        cache = self.new_cache(1, heads, rows, head_dim, dtype)[0]
        out = qkv.new_empty(rows, heads * head_dim)
        self.attention(qkv, cache, batch, None, out, Heads(head_dim, head_dim**-0.5))
        return out.view(query.shape)

    def new_weights(self, count: int, dtype: torch.dtype) -> Tensor:
        """Room for so many, which every pass will read."""
        return torch.empty(count, dtype=dtype, device=self.device)

    def new_cache(self, layers: int, kv_heads: int, slots: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        """Uninitialised keys and values, shaped [layers, 2, kv_heads, slots, cache_width]."""
        shape = (layers, 2, kv_heads, slots, self.cache_width(head_dim, dtype.itemsize))
        return torch.empty(shape, dtype=dtype, device=self.device)

    def new_states(self, count: int, heads: int, key_size: int, value_size: int) -> Tensor:
        """Uninitialised recurrent states of one layer. A back end lays a head's out as it likes."""
        shape = (count, heads, key_size, self.padded_size(value_size))
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def cache_budget(self, warm_up: Callable[[], None]) -> int:
        """The bytes that KV caches may take by default, given what is free now.

        A device that they would fill calls `warm_up`, which does the work that takes the most memory beside them.
        """
        return available_memory() // 2

    def upload(self, array: np.ndarray) -> Tensor:
        """Puts host data on the device without waiting for the device."""
        return torch.from_numpy(array)

    def upload_into(self, target: Tensor, array: np.ndarray) -> None:
        target.copy_(torch.from_numpy(array))

    def draws(self, draws: Sequence[Draw]) -> Tensor:
        return self.upload(np.array(draws, STRUCTS["Draw"]).view(np.uint8).reshape(len(draws), -1))

    def greedy(self, rows: int) -> Tensor:
        return torch.zeros(rows, STRUCTS["Draw"].itemsize, dtype=torch.uint8, device=self.device)

    def download(self, tensor: Tensor) -> Download:
        """Copies it as it will be when the device has done all that has been launched, without waiting for that."""
        return Download(tensor.numpy().copy())

    def launch(self, name: str, items: int, *arguments: int, lanes: int = 1) -> None:
        """Runs an operator of round/operators.h. Tensors go by their addresses."""
        self._launch_on_host(name, items, lanes if self.is_asynchronous else 1, arguments)

    def _launch_on_host(self, name: str, items: int, lanes: int, arguments: Sequence[int]) -> None:
        import _specdec_cpu  # the check of a GPU does without it

        _specdec_cpu.launch(name, items, lanes, arguments)

    def start_stopwatch(self) -> Stopwatch:
        return Stopwatch()

    def padded_rows(self, rows: int) -> int:
        """The row count to run `rows` in, for a back end that captures only a few of them."""
        return rows

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """A faster `run`, which must do nothing but call the operators from `embed` to `delta_rule` on fixed buffers.

        On a GPU it may hold NCCL's collectives too. Capturing may call `run`, so the buffers must hold a valid batch.
        """
        return run

    def graph(self, run: Callable[[], None]) -> Callable[[], None] | None:
        """Calls `run`, and returns what would do the same on the device again, if that is quicker.

        `run` may launch anything but copies to or from the host. What it does in Python is not repeated.
        """
        run()
        return None
