"""What each kind of layer costs, attention alone, and a vision tower."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from specdec.architectures.specs import AttentionSpec, BlockSpec, BranchSpec, LayerSpec, MlpSpec, ResidualSpec
from specdec.checkpoints.configs import describe
from specdec.doctor.decoders import random_decoder
from specdec.doctor.limits import BESIDE_THE_LIMIT, Limits, Row, compare, seconds_of, seconds_per_call
from specdec.doctor.random_weights import RandomWeights, save_numbering_tokenizer
from specdec.doctor.sizes import Sizes
from specdec.kernels.interface import Heads, Kernels
from specdec.models.segments import Segment, StateUpdate, flatten, load_pass, view_batch
from specdec.precision import Precision
from specdec.protocol.media import EncoderInput

_VOCAB_SIZE = 256  # tokens enough to reach every expert


def time_layers(kernels: Kernels, sizes: Sizes) -> Iterator[Row]:
    """In bf16. Each is the mean of a stack of them, which the L2 cache cannot hold."""
    limits = Limits.measure(kernels, sizes)
    whole = describe(sizes.model)
    attention, cached = whole.blocks(AttentionSpec)[0], sizes.long_context // 3
    kinds: dict[str, BlockSpec] = {
        f"attention after {cached} tokens": attention,
        f"the same with a window of {cached // 2}": replace(attention, window=cached // 2),
        "MLP": whole.blocks(MlpSpec)[0],
        f"{sizes.experts.top_k} of {sizes.experts.count} experts": sizes.experts,
        "Gated DeltaNet": sizes.delta_net,
    }
    yield ["layer", "rows", *BESIDE_THE_LIMIT]
    for name, block in kinds.items():
        layers = (LayerSpec((ResidualSpec((BranchSpec("input_layernorm", block),)),)),) * sizes.stacked_layers
        stack = replace(whole, layers=layers, vocab_size=_VOCAB_SIZE, biased_modules=())
        length = cached + sizes.max_rows
        decoder = random_decoder(kernels, stack, Precision.BF16, length, length, has_biases=False)
        for tensor in *decoder.cache.groups.values(), *decoder.cache.states.values():
            tensor.uniform_(0, 0.1)
        for rows in *sizes.timed_rows[:2], sizes.max_rows:
            state = StateUpdate(0, cached, 1, cached + rows)
            segment = Segment(np.arange(cached + rows, dtype=np.int32), range(cached, cached + rows), state=state)
            token_ids = [row % stack.vocab_size for row in range(rows)]
            seconds = seconds_of(kernels, sizes, partial(decoder.forward, load_pass(decoder, token_ids, [segment])))

            head = decoder.weights.head  # which has not run
            num_bytes = decoder.weights.bytes_read(rows) - sum(each.nbytes for each in head.tensors)
            num_bytes += 2 * sum(each[0].nbytes for each in decoder.cache.states.values())
            num_products = rows * (decoder.weights.num_products - head.inputs * head.outputs)
            if isinstance(block, AttentionSpec):
                keys = min(cached + rows / 2, block.window or length)
                num_bytes += len(layers) * keys * 2 * block.num_kv_heads * block.head_dim * 2
                num_products += len(layers) * rows * keys * 2 * block.num_heads * block.head_dim
            yield [
                name,
                str(rows),
                *limits.beside(*(each / len(layers) for each in (seconds, num_bytes, num_products))),
            ]


def time_attention(kernels: Kernels, sizes: Sizes) -> Iterator[Row]:
    """Ours also rotates and caches its rows. PyTorch's gets all its operands in bf16, side by side."""
    spec = describe(sizes.model).blocks(AttentionSpec)[0]
    randn = partial(torch.randn, device=kernels.device)
    yield ["attention", *BESIDE_THE_LIMIT]
    for rows, keys in (1, sizes.prompt_length), (1, sizes.long_context), (sizes.max_rows, sizes.max_rows):
        cache = kernels.new_cache(1, spec.num_kv_heads, keys + 1, spec.head_dim, torch.bfloat16)[0].normal_()
        segment = Segment(np.arange(keys, dtype=np.int32), range(keys - rows, keys))
        batch = view_batch(kernels.upload(flatten([segment], rows, keys)), rows)
        qkv, out = (randn(rows, (spec.num_heads + extra) * spec.head_dim) for extra in (2 * spec.num_kv_heads, 0))
        ours = partial(kernels.attention, qkv, cache, batch, None, out, Heads(spec.head_dim, spec.scale))
        query = randn(1, spec.num_heads, rows, spec.head_dim).bfloat16()
        key, value = randn(2, 1, spec.num_kv_heads, keys, spec.head_dim).bfloat16()
        theirs = partial(scaled_dot_product_attention, query, key, value, is_causal=rows > 1, enable_gqa=True)
        our_seconds, their_seconds = (
            seconds_per_call(kernels, sizes, [each] * sizes.repeats) for each in (ours, theirs)
        )
        yield [f"rows {rows}, keys {keys}", *compare(our_seconds, their_seconds, "PyTorch's")]

    heads = sizes.tower["num_heads"]
    operands = randn(3, sizes.max_rows, heads, sizes.tower["hidden_size"] // heads)
    query, key, value = operands
    towers = partial(kernels.unmasked_attention, query, key, value, torch.bfloat16)
    theirs = partial(scaled_dot_product_attention, *operands.transpose(1, 2)[:, None].bfloat16())
    our_seconds, their_seconds = (seconds_of(kernels, sizes, each) for each in (towers, theirs))
    yield [f"a tower's, {sizes.max_rows} patches", *compare(our_seconds, their_seconds, "PyTorch's")]


def time_tower(kernels: Kernels, sizes: Sizes) -> Iterator[Row]:
    """Qwen2.5-VL's in bf16, from a pair of frames' pixels on the host to their embeddings."""
    # These need torchvision, which the other sections do without.
    from specdec.models.vision.families import load_family
    from specdec.models.vision.tower import load_tower

    limits = Limits.measure(kernels, sizes)
    source = RandomWeights(None, kernels.device)
    with tempfile.TemporaryDirectory() as folder:
        transformers.Qwen2_5_VLConfig(vision_config=sizes.tower).save_pretrained(folder)
        tokenizer = save_numbering_tokenizer(Path(folder), 2)
        processors = transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
        transformers.Qwen2_5_VLProcessor(*processors).save_pretrained(folder)
        tensors = load_family(folder).skeleton().state_dict()
        source.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        tower = load_tower(folder, source, kernels, Precision.BF16)
    num_bytes = sum(tensor.nbytes for matrix in tower.matrices for tensor in matrix.tensors)
    yield ["a pair of frames", "tokens", *BESIDE_THE_LIMIT]
    for side in sizes.frame_sides:
        grid = (side // 28, side // 28)
        frames = EncoderInput.of(np.zeros((2, 3, side, side), np.uint8), grid, is_video=True)
        seconds = seconds_of(kernels, sizes, partial(tower.encode, frames))
        yield [f"{side} x {side}", str(frames.num_tokens), *limits.beside(seconds, num_bytes, tower.products(frames))]
