"""Moves token ids between host and device, so that a round waits for a GPU only once."""

import numpy as np
import torch
from torch import Tensor

from specdec.kernels.interface import Kernels


class Transfers:
    """Tokens left on the device are known to the host as negative placeholders until the next `fetch`."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._held: list[Tensor] = []
        self._watched: list[list[int]] = []

    def hold(self, token_ids: Tensor) -> list[int]:
        """Placeholders for these tokens."""
        start = sum(map(len, self._held))
        self._held.append(token_ids)
        return [-1 - index for index in range(start, start + len(token_ids))]

    def watch(self, *lists: list[int]) -> None:
        """Has the next `fetch` replace the placeholders in these lists."""
        if self._held:
            self._watched += lists

    def upload(self, token_ids: list[int] | list[list[int]]) -> Tensor:
        array = np.array(token_ids, np.int32)
        uploaded = self._kernels.upload(array)
        if not self._held or array.min(initial=0) >= 0:
            return uploaded
        places = (-1 - uploaded).clamp(min=0)
        return torch.where(uploaded < 0, torch.cat(self._held)[places], uploaded)

    def fetch(self, *tensors: Tensor) -> list[np.ndarray]:
        """int32 and fp32 tensors as arrays, in one copy."""
        parts = [tensor.flatten().view(torch.int32) for tensor in (*tensors, *self._held)]
        if not parts:
            return []
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        rest = joined.cpu().numpy()
        arrays = []
        for tensor in tensors:
            dtype = np.float32 if tensor.is_floating_point() else np.int32
            arrays.append(rest[: tensor.numel()].view(dtype).reshape(tensor.shape))
            rest = rest[tensor.numel() :]
        for token_ids in self._watched:
            token_ids[:] = [token_id if token_id >= 0 else int(rest[-1 - token_id]) for token_id in token_ids]
        self._held = []
        self._watched = []
        return arrays
