"""The GPU's hash of a weight, which runs in Triton's interpreter where there is no GPU."""

import pytest
import tiny
import torch

checksum = pytest.importorskip("latentfuse_kernels.gpu.checksum", reason="needs Triton")


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 5000), (torch.bfloat16, 9000), (torch.float16, 4099)])
def test_equal_bits_give_equal_sums_and_any_edit_gives_another(dtype, count):
    start = tiny.vectors(count).to(tiny.DEVICE, dtype)
    same, last_bit, signs, swapped = (start.clone() for _ in range(4))
    last_bit.view(torch.int16)[-1] ^= 1
    signs[[1, 3]] *= -1
    swapped[:4] = start[[2, 3, 0, 1]]
    sums = checksum.checksums([start, same, last_bit, signs, swapped, start.flip(0)])
    assert sums[0] == sums[1] and len(set(sums)) == 5
