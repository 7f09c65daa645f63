"""The card that kernels are built for, and how they overlap on it.

On sm_90 a step's kernels are chained by programmatic dependent launch (PDL): each starts while the one before still
runs, does what needs no activations, and then waits. A kernel must write nothing before it has waited.
Later cards have the instructions too, but go without: whether their compiled loops keep to the wait is unchecked.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents


@dataclass(frozen=True)
class Target:
    capability: int
    multiprocessors: int
    shared_bytes: int  # that one program can have

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        card: Any = torch.cuda.get_device_properties(device)
        return cls(10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)

    @property
    def overlap(self) -> dict[str, bool]:
        """Launch arguments for a kernel that calls `wait`."""
        return {"PDL": self.capability == 90, "launch_pdl": self.capability == 90}


@triton.jit
def start_next(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait(PDL: tl.constexpr) -> tl.tensor:
    """Returns 0. A load in a pipelined loop must depend on that, or the compiler may move it ahead of the wait."""
    zero = tl.zeros((), tl.int32)
    if PDL:
        zero = tl.inline_asm_elementwise("griddepcontrol.wait; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    return zero


@triton.jit
def prefetch_runs(pointers: tl.tensor, size: tl.tensor) -> None:
    """Start reading `size` bytes at each pointer into L2 (sm_90). Both are multiples of 16; a size of 0 is skipped."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r",
        [pointers, size],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_lines(pointers: tl.tensor, wanted: tl.tensor) -> None:
    """Start reading the 64 bytes around each wanted pointer into L2."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }",
        "=r,l,r",
        [pointers, wanted.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
