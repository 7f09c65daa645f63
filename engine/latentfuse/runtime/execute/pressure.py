"""Running out of memory in a step: how to tell, and how much smaller the next steps are."""

import errno
import re

import torch

FIRST_PATIENCE = 64


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it only in a GPU's allocator. The CPU's, cuBLAS, CUDA graphs and mmap say it in words."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    said = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error))
    return bool(said) or isinstance(error, torch.OutOfMemoryError | MemoryError)


class RowLimit:
    """Halved by a step that runs out of memory, and doubled again after a run of steps that do not."""

    def __init__(self) -> None:
        self.lift()

    def lift(self) -> None:
        self.rows = 1 << 30
        self._patience, self._good_steps = FIRST_PATIENCE, 0

    def failed(self, rows: int) -> None:
        # A failure costs all KV. Waiting twice as long each time leaves time to compute it again and to get further.
        self.rows, self._patience, self._good_steps = max(rows // 2, 1), 2 * self._patience, 0

    def passed(self) -> None:
        self._good_steps += 1
        if self._good_steps >= self._patience:
            self.rows, self._good_steps = min(2 * self.rows, 1 << 30), 0
