"""Arrays of the structs of kernels/round/table.h, on the device."""

from functools import lru_cache, partial

import numpy as np
import torch

from specdec.kernels.interface import Kernels
from specdec.kernels.round.structs import STRUCTS
from specdec.kernels.waiting import Download


class Records:
    def __init__(self, kernels: Kernels, struct: str, count: int = 1) -> None:
        self.dtype = STRUCTS[struct]
        self._kernels = kernels
        self._bytes = torch.zeros(count, self.dtype.itemsize, dtype=torch.uint8, device=kernels.device)
        self._part = lru_cache(64)(partial(_rows_of, self._bytes))  # slicing takes a quarter of a copy's time
        self.address = self._bytes.data_ptr()

    def blank(self, count: int = 1, /, **fields: object) -> np.ndarray:
        """Records on the host. The fields that are not given are zero."""
        records = np.zeros(count, self.dtype)
        for name, value in fields.items():
            records[name] = value
        return records

    def write(self, where: int | np.ndarray, records: np.ndarray) -> None:
        """From one index on, or at each of several."""
        values = records.view(np.uint8).reshape(len(records), -1)
        if isinstance(where, np.ndarray):
            self._bytes.index_copy_(0, self._kernels.upload(where), self._kernels.upload(values))
        else:
            self._kernels.upload_into(self._part(where, where + len(records)), values)

    def download(self, start: int, stop: int) -> Download:
        return self._kernels.download(self._part(start, stop))

    def unpack(self, download: Download) -> np.ndarray:
        """It waits for the device."""
        return download.result().view(self.dtype)[:, 0]

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.unpack(self.download(start, stop))


def _rows_of(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return tensor[start:stop]
