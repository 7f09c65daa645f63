"""Hashes of every bit of the weights: an edit through `.data` or a numpy view leaves no other trace."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

SHARE_BYTES = 16 << 20  # less than this is not worth a thread


class Checksums:
    def __init__(self, tensors: list[Tensor]) -> None:
        """The tensors are contiguous, and on one device."""
        self._tensors = [it.detach() for it in tensors]
        self._bytes = [it.view(-1).view(torch.uint8).numpy().data for it in self._tensors if it.is_cpu]

    def __call__(self, part: slice = slice(None)) -> list[int]:
        """One for each of those tensors, as it now is."""
        if not self._bytes:
            from latentfuse_kernels.gpu.checksum import checksums

            return checksums(self._tensors[part])
        memories = self._bytes[part]
        threads = min(torch.get_num_threads(), sum(map(len, memories)) // SHARE_BYTES, len(memories))
        sums, left = [0] * len(memories), enumerate(memories)

        def work() -> None:
            for index, memory in left:
                sums[index] = xxh3_64_intdigest(memory)

        with ThreadPoolExecutor(max(threads - 1, 1)) as pool:
            helpers = [pool.submit(work) for _ in range(threads - 1)]
            work()
        for helper in helpers:
            helper.result()
        return sums
