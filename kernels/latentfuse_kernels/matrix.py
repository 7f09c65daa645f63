"""A weight matrix as a type. Only this class and the ops know how its numbers are stored."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Matrix:
    """[outputs, inputs], with the value `data * scale`. Its format says nothing of the activations' or the KV's."""

    data: Tensor  # row-major, in bf16, fp16 or fp32
    scale: float = 1.0

    def __len__(self) -> int:
        return len(self.data)

    @property
    def inputs(self) -> int:
        return self.data.shape[1]

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    @property
    def device(self) -> torch.device:
        return self.data.device

    def rows(self, ids: Tensor | slice | list[int]) -> Tensor:
        """Their values in fp32, with the shape of `ids` and then the inputs."""
        rows = self.data[ids].float()
        return rows if self.scale == 1 else rows * self.scale

    def spread_rows(self, count: int) -> Tensor:
        """About `count` rows, from all over it."""
        return self.rows(slice(None, None, max(len(self) // count, 1)))
