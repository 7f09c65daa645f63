"""Programs for csrc: checked ops, packed as program.h lays them out, and the memory that they write."""

import contextlib
import math
import mmap
import struct
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentfuse_kernels import _native
from latentfuse_kernels.int8 import TURN
from latentfuse_kernels.matrix import Matrix, PackedMatrix

Fields = tuple[int | float, ...]
Buffer = NDArray[np.uint8]
Pool = list[tuple[int, Buffer]]  # with their addresses, smallest first

_KINDS = (
    "embed",
    "norm",
    "rotate",
    "attention",
    "gated",
    "add_norm",
    "logits",
    "tap",
    "add_branch",
    "route",
    "routed",
    "mix",
    "back_route",
    "back",
    "pack",
    "pick",
    "top_k",
    "softmax",
    "sample",
    "noise",
    "backward",
    "delta",
    "gates",
)
_CHECKS = ("bounds", "spans", "walks")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_RESULTS = {torch.float32: np.float32, torch.int32: np.int32}
HUGE_PAGE = 2 << 20
HEIGHT = 16  # the rows of a panel


def pages(size: int, huge: bool = True) -> Buffer:
    """`size` bytes that take memory only once they are written."""
    whole = -(-size // HUGE_PAGE) * HUGE_PAGE
    mapping = mmap.mmap(-1, whole + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE
    # The last huge page is worth having only where little of it goes unused.
    advised = whole if whole - size <= size // 8 else whole - HUGE_PAGE
    if huge and advised > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE, start, advised)
    return memory[start : start + size]


def panels_shape(rows: int, columns: int, part: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    each = 4 // dtype.itemsize
    return rows // part * -(-part // HEIGHT), -(-columns // TURN) * TURN // each, HEIGHT, each


def _pack(kind: str, fields: Fields) -> bytes:
    layout = "".join(["d" if isinstance(field, float) else "q" for field in fields])
    return struct.pack("q" + layout, (_KINDS + _CHECKS).index(kind), *fields).ljust(_native.OP_BYTES, b"\0")


class Program:
    """Ops that run in one native call. With a `pool`, results lie in buffers that other programs write too."""

    def __init__(self, isa: int, pool: Pool | None = None) -> None:
        self._isa, self._pool = isa, pool
        self._checks: dict[bytes, str] = {}
        self._code = b""
        self._scratch: Tensor | None = None
        self._ops: list[bytes] = []
        self._storages: dict[int, torch.UntypedStorage] = {}  # by address; they keep their memory alive
        self._leases: dict[int, weakref.ref[np.ndarray]] = {}  # by address: dead once no tensor views the buffer

    def result(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Memory for an op to write. A captured step reuses that of the results which it has dropped."""
        size = math.prod(shape) * dtype.itemsize
        if self._pool is None or not size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        for address, buffer in self._pool:
            if len(buffer) >= size and (address not in self._leases or self._leases[address]() is None):
                break
        else:
            buffer = pages(1 << (size - 1).bit_length())
            address = buffer.ctypes.data
            self._pool.append((address, buffer))
            self._pool.sort(key=lambda entry: len(entry[1]))
        view = np.ndarray(shape, _RESULTS[dtype], buffer)
        self._leases[address] = weakref.ref(view)
        return torch.from_numpy(view)

    def keep(self, scratch: Tensor) -> int:
        """The address of a `result` that only the next op uses."""
        self._scratch = scratch
        return scratch.data_ptr()

    def address(self, name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> int:
        if tensor.shape != tuple(shape) or tensor.dtype != dtype or not tensor.is_cpu:
            raise ValueError(
                f"{name} must be {dtype} {list(shape)} on the cpu, "
                f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )
        if not tensor.is_contiguous():
            raise ValueError(f"{name} has strides {tensor.stride()}, but must be contiguous; call .contiguous() on it")
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        if tensor.numel() and storage.nbytes() < tensor.storage_offset() * dtype.itemsize + tensor.nbytes:
            raise ValueError(f"{name} is {list(shape)}, but its storage was resized to {storage.nbytes()} bytes")
        if address not in self._leases:
            self._storages[storage.data_ptr()] = storage
        return address

    def activations(self, name: str, tensor: Tensor, shape: Sequence[int]) -> int:
        """The address of an fp32 input. Only an eager op can take a converted copy, which a replay would not renew."""
        if self._pool is None and tensor.is_floating_point():
            tensor = tensor.float().contiguous()
        return self.address(name, tensor, shape)

    def typed(self, name: str, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype | None = None) -> Fields:
        if tensor is None:
            return 0, 0
        if tensor.dtype not in _DTYPES:
            raise ValueError(f"{name} is {tensor.dtype}, but the CPU kernels take float32, bfloat16 or float16")
        return self.address(name, tensor, shape, dtype or tensor.dtype), _DTYPES.index(tensor.dtype)

    def matrix(self, name: str, matrix: Matrix, rows: int, columns: int, parts: int = 1) -> Fields:
        """A Typed and a Packing, for an op that reads the rows as `parts` matrices."""
        if not isinstance(matrix, PackedMatrix):
            return *self.typed(name, matrix.data, [rows, columns]), 0, 0
        if matrix.shape != (rows, columns) or rows // parts % matrix.part:
            found = f"{list(matrix.shape)} in parts of {matrix.part} rows"
            raise ValueError(f"{name} must be {[rows, columns]} in parts of {rows // parts} rows, not {found}")
        dtype = torch.bfloat16 if matrix.units is None else torch.uint8
        shape = panels_shape(rows, columns, matrix.part, dtype)
        units = 0 if matrix.units is None else self.address(f"{name}.units", matrix.units, [shape[0] * HEIGHT])
        return self.address(name, matrix.data, shape, dtype), _DTYPES.index(matrix.dtype), matrix.part, units

    def indices(self, name: str, tensor: Tensor, count: int, bounds: tuple[int, int] | None = None) -> int:
        """The address of int32 indices, which must lie in `range(*bounds)` each time the program runs."""
        address = self.address(name, tensor, [count], torch.int32)
        if count and any(start <= address < start + len(buffer) for start, buffer in self._pool or ()):
            raise ValueError(f"{name} is a captured op's result, which cannot be checked before the step runs")
        if bounds:
            self.check(name, "bounds", address, count, *bounds)
        return address

    def check(self, name: str, kind: str, *fields: int) -> None:
        self._checks[_pack(kind, fields)] = name

    def add(self, kind: str, *fields: int | float) -> None:
        """Append an op. Without a pool, the program is this one op, and runs now."""
        self._ops.append(_pack(kind, fields))
        if self._pool is None:
            self.run()
        self._scratch = None

    def run(self) -> None:
        if self._ops:
            self._code, self._ops = b"".join([*self._checks, *self._ops]), []
        if [*map(torch.UntypedStorage.data_ptr, self._storages.values())] != [*self._storages]:
            raise RuntimeError(
                "a tensor's memory has moved since this step was captured, as share_memory() or resize_() moves it; "
                "make a new engine"
            )
        _native.run(self._isa, tuple(self._checks.values()), self._code, torch.get_num_threads())
