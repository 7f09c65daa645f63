"""Tensors that stay in their files, and are read a block of rows at a time."""

import json
import math
import mmap
import pickle
import struct
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

BLOCK = 1 << 21  # numbers. Mapped pages count as the process's memory, so only one block is mapped at a time.
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


class Stored(Protocol):
    """What loading needs of a tensor. One in memory has it too."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


class NotPlainTensors(ValueError, pickle.UnpicklingError):
    """A pickled file holds something that would have to be run."""


@dataclass(frozen=True, eq=False)
class InFile:
    path: Path
    start: int  # in bytes
    like: Tensor  # a meta tensor with its shape, strides and dtype

    @property
    def shape(self) -> Sequence[int]:
        return self.like.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    def __getitem__(self, rows: slice) -> Tensor:
        """A view of the file, which is unmapped when the view is dropped."""
        like = self.like[rows]
        count = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
        start = self.start + int(like.storage_offset()) * like.itemsize
        skip = start % mmap.ALLOCATIONGRANULARITY
        with open(self.path, "rb") as file:
            pages = mmap.mmap(file.fileno(), skip + count * like.itemsize, offset=start - skip, access=mmap.ACCESS_COPY)
        return torch.frombuffer(pages, dtype=like.dtype, offset=skip).as_strided(like.shape, like.stride())


@dataclass(frozen=True, eq=False)
class Cast:
    source: Stored
    dtype: torch.dtype

    @property
    def shape(self) -> Sequence[int]:
        return self.source.shape

    def __getitem__(self, rows: slice) -> Tensor:
        return self.source[rows].to(self.dtype)


def blocks(tensor: Stored) -> Iterator[slice]:
    rows = max(BLOCK // math.prod(tensor.shape[1:]), 1)
    return (slice(start, start + rows) for start in range(0, tensor.shape[0], rows))


def same(first: Stored, second: Stored) -> bool:
    if first is second or first.shape != second.shape:
        return first is second
    return all(torch.equal(first[rows], second[rows]) for rows in blocks(first))


@torch.no_grad()
def fill(place: Tensor, source: Stored) -> None:
    for rows in blocks(source):
        place[rows].copy_(source[rows])


def open_tensors(path: Path) -> dict[str, Stored]:
    """Reads the file's table of contents, and checks that the file is whole."""
    try:
        return _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
    except pickle.UnpicklingError:
        causes = "is damaged, holds more than plain tensors, or has the format of torch before 1.6"
        raise NotPlainTensors(f"{path} {causes}; restore or convert it") from None
    except (
        SafetensorError,
        zipfile.BadZipFile,
        RuntimeError,
        EOFError,
        LookupError,
        ValueError,
        struct.error,
    ) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0] or "it ends early"
        raise ValueError(f"{path} is damaged or cut short ({cause}); copy or download it again") from None


def _open_safetensors(path: Path) -> dict[str, Stored]:
    """The file is the header's length in 8 bytes, a JSON header, and the data."""
    with open(path, "rb") as file, safe_open(path, "numpy"):  # which checks the header against the file
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)

    def tensor(entry: dict[str, Any]) -> Stored:
        like = torch.empty(entry["shape"], dtype=DTYPES.get(entry["dtype"], torch.uint8), device="meta")
        return InFile(path, 8 + length + entry["data_offsets"][0], like)

    return {name: tensor(header[name]) for name in sorted(header)}


def _open_pickle(path: Path) -> dict[str, Stored]:
    """torch.save writes an uncompressed zip archive. Any other file is read whole, if torch still reads it."""
    in_place = zipfile.is_zipfile(path)
    if in_place:
        with zipfile.ZipFile(path) as archive:
            in_place = all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
    tensors = torch.load(path, map_location="meta" if in_place else "cpu", weights_only=True)
    if not isinstance(tensors, dict) or not all(isinstance(it, Tensor) for it in tensors.values()):
        raise pickle.UnpicklingError
    if not in_place:
        return dict(tensors)
    return {name: InFile(path, it.untyped_storage()._checkpoint_offset, it.detach()) for name, it in tensors.items()}
