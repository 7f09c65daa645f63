"""A weight matrix as a type. Only these classes and the ops know how its numbers are stored."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from latentfuse_kernels import int8

Ids = Tensor | slice | list[int]
SIGN_ROWS = 16


@dataclass(frozen=True, eq=False)
class Matrix:
    """[outputs, inputs], with the value `data * scale`. Its format says nothing of the activations' or the KV's."""

    data: Tensor  # row-major, in bf16, fp16 or fp32
    scale: float = 1.0
    units: Tensor | None = None  # only an int8 `PackedMatrix` has them

    def __len__(self) -> int:
        return len(self.data)

    @property
    def inputs(self) -> int:
        return self.data.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        """That of the numbers that it was made from."""
        return self.data.dtype

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.units is None else self.units.nbytes)

    @property
    def device(self) -> torch.device:
        return self.data.device

    def rows(self, ids: Ids) -> Tensor:
        """Their values in fp32, with the shape of `ids` and then the inputs."""
        rows = self._unscaled(ids)
        return rows if self.scale == 1 else rows * self.scale

    def spread_rows(self, count: int) -> Tensor:
        """About `count` rows, from all over it."""
        return self.rows(slice(None, None, max(len(self) // count, 1)))

    def signs(self) -> bytes:
        """A byte for each sign in a few rows of the numbers that it was made from. No format changes them."""
        return self.spread_rows(SIGN_ROWS).signbit().cpu().numpy().tobytes()

    def _unscaled(self, ids: Ids) -> Tensor:
        return self.data[ids].float()


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedMatrix(Matrix):
    """A matrix in panels, as `Ops.store` makes it: `data` is [panels, words, height, numbers in 32 bits].

    A panel holds `height` rows side by side, a word of each in turn. With a height of 1, that is row-major. The rows
    come in equal parts, such as a gate and an up projection, and each part is filled up to whole panels.

    Without `units`, `data` is bf16. With them, it is the rotated rows as whole numbers (see int8.py): in int8, or plus
    128 in uint8. `units` are then [panels * height] fp32: each row's unit, over `int8.TURN`.
    """

    shape: tuple[int, int]
    part: int  # rows
    source_dtype: torch.dtype
    source_signs: bytes  # eight to a byte

    @classmethod
    def of(cls, source: Matrix, data: Tensor, units: Tensor | None, parts: int) -> "PackedMatrix":
        """Call it before `data` is filled, if that overwrites the source."""
        return cls(
            data,
            units=units,
            shape=(len(source), source.inputs),
            part=len(source) // parts,
            source_dtype=source.dtype,
            source_signs=np.packbits(np.frombuffer(source.signs(), bool)).tobytes(),
        )

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def inputs(self) -> int:
        return self.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self.source_dtype

    def signs(self) -> bytes:
        count = len(range(0, len(self), max(len(self) // SIGN_ROWS, 1))) * self.inputs
        return np.unpackbits(np.frombuffer(self.source_signs, np.uint8), count=count).tobytes()

    def stored(self, ids: Ids) -> tuple[Tensor, Tensor | None]:
        """Rows as they are stored, in fp32, and their units."""
        height, ids = self.data.shape[2], torch.arange(len(self), device=self.device)[ids]
        places = ids + ids // self.part * (-self.part % height)
        rows = self.data[places // height, :, places % height].flatten(-2).float()
        units = None if self.units is None else self.units[places]
        return rows - 128 if self.data.dtype == torch.uint8 else rows, units

    def _unscaled(self, ids: Ids) -> Tensor:
        rows, units = self.stored(ids)
        if units is None:
            return rows
        with torch.autocast(self.device.type, enabled=False):  # sums of whole numbers, so every kernel agrees
            rows = (rows.unflatten(-1, (-1, int8.TURN)) @ int8.hadamard(self.device)).flatten(-2)
        return rows[..., : self.inputs] * units[..., None]
