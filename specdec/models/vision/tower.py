"""A model's vision tower: transformers' modules, with their matrices on our kernels."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLVisionAttention

from specdec.checkpoints.matrices import dense, pack_matrix
from specdec.checkpoints.tensors import TensorSource
from specdec.checkpoints.towers import tower_tensors
from specdec.errors import ConfigError
from specdec.kernels.interface import Kernels
from specdec.models.vision.families import load_family
from specdec.models.vision.family import VisionFamily
from specdec.models.vision.layers import (
    PackedLinear,
    PackedPatches,
    SpreadActivation,
    WindowAttention,
    attend,
    one_torch_thread,
)
from specdec.precision import Precision
from specdec.protocol.media import EncoderInput

_ATTENTION = "specdec"
_LARGE_SIDE = 4096
_FRAMES_AT_ONCE = 8
_PROBE_SIDE = 64
_COMPILED_SIDES = (56, 84, 140, 196, 280, 448, 896)
# Buffers that older checkpoints hold, and SigLIP's pooling head, whose result no model reads.
_UNUSED_TENSOR = re.compile(r".*\.(position_ids|inv_freq)|vision_tower\.head\..*")


class VisionTower:
    frames_at_once = 1

    def __init__(self, vision: VisionFamily, model: nn.Module, device: torch.device) -> None:
        self._vision = vision
        self._model = model
        self._device = device
        self.matrices = [module.matrix for module in model.modules() if isinstance(module, PackedLinear)]
        self._num_weights = sum(matrix.outputs * matrix.inputs for matrix in self.matrices)

    def encode(self, encoder_input: EncoderInput) -> Tensor:
        """fp32 [tokens, hidden], whose bits depend on the encoder input alone."""
        with one_torch_thread(), torch.inference_mode():
            pixels = self._vision.normalize(encoder_input, self._device)
            return self._vision.embed(self._model, pixels, encoder_input).contiguous()

    def encode_all(self, encoder_inputs: Sequence[EncoderInput]) -> list[Tensor]:
        """The same bits as `encode` gives each."""
        are_frames = self._vision.batches_frames and all(each.is_video for each in encoder_inputs)
        if len(encoder_inputs) == 1 or not are_frames:
            return list(map(self.encode, encoder_inputs))
        with one_torch_thread(), torch.inference_mode():
            pixels = torch.cat([self._vision.normalize(each, self._device) for each in encoder_inputs])
            return [rows.clone() for rows in self._vision.embed_frames(self._model, pixels, encoder_inputs)]

    def batch_frames(self) -> None:
        """Raises `frames_at_once`, unless a trial shows that PyTorch's operators round differently in a batch here."""
        vision = self._vision
        if not vision.batches_frames:
            return
        generator = torch.Generator().manual_seed(0)
        noise = torch.randint(256, (_FRAMES_AT_ONCE, 3, _PROBE_SIDE, _PROBE_SIDE), generator=generator).byte()
        inputs = [vision.video_input([vision.resize_frame(frame, len(noise))], is_last=False) for frame in noise]
        alone = torch.cat([self.encode(each) for each in inputs])
        for count in range(2, len(inputs) + 1):
            together = torch.cat(self.encode_all(inputs[:count]))
            if not torch.equal(together, alone[: len(together)]):
                return
        self.frames_at_once = len(inputs)

    def compile(self) -> None:
        """Encodes pictures with the numbers of patches for which a GPU has kernels of their own."""
        photos = [self._vision.cut_image(torch.zeros(3, side, side, dtype=torch.uint8)) for side in _COMPILED_SIDES]
        for encoder_input in {each.pixels.shape: each for photo in photos for each in photo.encoder_inputs}.values():
            self.encode(encoder_input)

    def largest_input(self) -> EncoderInput:
        """A photo has more pixels than a frame, and every family scales one of this size down."""
        photo = self._vision.cut_image(torch.zeros(3, _LARGE_SIDE, _LARGE_SIDE, dtype=torch.uint8))
        return max(photo.encoder_inputs, key=lambda encoder_input: encoder_input.pixels.size)

    def before_each_product(self, callback: Callable[[], None]) -> None:
        """Has `encode` call this before every linear layer."""
        for module in self._model.modules():
            if isinstance(module, PackedLinear):
                module.register_forward_pre_hook(lambda *_: callback())

    def products(self, encoder_input: EncoderInput) -> int:
        """Roughly how many multiplications `encode` takes."""
        vision = self._vision.config.vision_config
        patches, keys = self._vision.patches(encoder_input)
        num_layers = getattr(vision, "depth", None) or vision.num_hidden_layers
        return int(patches * (self._num_weights + 2 * keys * vision.hidden_size * num_layers))


def load_tower(model: str, source: TensorSource, kernels: Kernels, precision: Precision) -> VisionTower:
    """`source` holds the whole checkpoint."""
    vision = load_family(model)
    tensors = tower_tensors(source)
    unread = {name for name in tensors.names() if not _UNUSED_TENSOR.fullmatch(name)}

    def read(name: str, like: Tensor) -> Tensor:
        unread.discard(name)
        return dense(tensors.read(name, *like.shape))

    def on_device(name: str, like: Tensor) -> Tensor:
        return read(name, like).to(kernels.device, torch.float32, copy=True)

    def fill(module: Any, prefix: str) -> nn.Module:
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d):
            matrix = pack_matrix(kernels, [read(f"{prefix}weight", module.weight).flatten(1)], precision)
            bias = None if module.bias is None else on_device(f"{prefix}bias", module.bias)
            linear = PackedLinear(kernels, matrix, bias)
            return linear if isinstance(module, nn.Linear) else PackedPatches(linear, module.kernel_size)
        buffers = dict(module.named_buffers(recurse=False))
        if buffers.keys() - module.state_dict().keys():
            # Checkpoints do not hold such buffers: the constructor computes them.
            module = type(module)(module.config).to(kernels.device)
        else:
            for name, buffer in buffers.items():
                setattr(module, name, on_device(prefix + name, buffer))
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(on_device(prefix + name, parameter), requires_grad=False))
        for name, child in list(module.named_children()):
            if name in ("activation_fn", "act_fn"):
                setattr(module, name, SpreadActivation(child, kernels))
            else:
                setattr(module, name, fill(child, f"{prefix}{name}."))
        return WindowAttention(module) if isinstance(module, Qwen2_5_VLVisionAttention) else module

    AttentionInterface.register(_ATTENTION, attend)
    skeleton = vision.skeleton(attn_implementation=_ATTENTION)
    _ = vision.processor  # fails now rather than on a request
    tower = VisionTower(vision, fill(skeleton, "").eval(), kernels.device)
    if unread:
        raise ConfigError(f"{source.name}: the vision tower has no use for the tensor {min(unread)}")
    kernels.tune(tower.matrices)
    if kernels.device.type == "cuda":  # which waits for launches. One frame keeps a CPU busy.
        tower.batch_frames()
        tower.compile()
    return tower
