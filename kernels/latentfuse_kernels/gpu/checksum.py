"""A 64-bit hash of a tensor's bits, in one pass over its memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def _checksum(words_ptr: tl.tensor, total_ptr: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(words_ptr + places, places < count, 0)
    # Each word is mixed with its place, one to one, so that neither a swap nor two opposite edits cancel in the sum.
    x = ((places << 32) + words.to(tl.int64)) * 0x2545F4914F6CDD1D
    x = (x ^ ((x >> 32) & 0xFFFFFFFF)) * 0x5851F42D4C957F2D
    tl.atomic_add(total_ptr, tl.sum(x ^ ((x >> 32) & 0xFFFFFFFF)), sem="relaxed")


def checksums(tensors: list[Tensor]) -> list[int]:
    """One for each contiguous tensor, whose elements are of two or four bytes."""
    totals = torch.zeros(len(tensors), dtype=torch.int64, device=tensors[0].device)
    with torch.cuda.device_of(totals):
        for tensor, total in zip(tensors, totals.split(1), strict=True):
            paired = not (tensor.nbytes % 4 or tensor.data_ptr() % 4)
            words = tensor.view(-1).view(torch.int32 if paired else torch.int16)
            _checksum[(triton.cdiv(len(words), BLOCK),)](words, total, len(words), BLOCK)
    return totals.tolist()
