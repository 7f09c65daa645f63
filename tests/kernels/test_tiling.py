"""The host's plan for a GPU's attention, against the slots that each row must see."""

import no_gpu
import numpy as np
import pytest

from latentfuse.runtime.execute.batch import Batch

tiling = pytest.importorskip("latentfuse_kernels.gpu.tiling")


@pytest.mark.parametrize("seed", range(20))
def test_each_row_meets_each_of_its_chunks_once(seed, monkeypatch):
    monkeypatch.setattr(tiling, "MAX_PARTIALS", 40)
    monkeypatch.setattr(tiling, "LONG_RUN", 8)
    random, batch, table = np.random.default_rng(seed), Batch(999, 999), np.zeros(0, np.int32)
    for number in range(12):
        own = np.arange(random.integers(1, 12), dtype=np.int32) + 100 * number
        table = np.concatenate([table[: random.integers(len(table) + 1)], own])
        batch.add([0] * random.integers(1, len(own) + 1), table)
    slots, (_, positions, _, starts, shared, _) = batch.pack(len(batch) + 3)
    plan = tiling.plan(positions, starts, shared, 3, 4, runs_apart=seed % 2 == 1, window=(None, 3, 9)[seed % 3])

    seen = {row: {} for row in range(len(positions))}
    for first, end, offset in plan.slabs:
        items = plan.words[offset + 2 + end - first :][: 4 * plan.words[offset]].reshape(-1, 4)
        partials = []
        for number, (span, chunk, start, keys) in enumerate(items):
            earliest = min(positions[first:][span & 0xFFFF : span >> 16]) + 1 - (999, 3, 9)[seed % 3]
            assert (number < plan.words[offset + 1]) == (earliest < 4 * chunk + 4)  # a window's items come first
            assert (span >> 16) - (span & 0xFFFF) <= 3
            for row in range(first + (span & 0xFFFF), first + (span >> 16)):
                assert chunk not in seen[row]
                seen[row][chunk] = slots[start:][4 * chunk : min(4 * chunk + 4, keys, positions[row] + 1)]
                partials.append(plan.words[offset + 2 + row - first] + chunk)
        assert sorted(partials) == list(range(len(partials))) and len(partials) <= 40
    apart = {row for first, count, _, _ in plan.long_runs for row in range(first, first + count)}
    for row, chunks in seen.items():
        expected = [] if row in apart else slots[starts[row] :][: positions[row] + 1].tolist()
        assert [slot for chunk in sorted(chunks) for slot in chunks[chunk]] == expected


def test_a_captured_step_runs_the_lm_head_on_few_rows_beyond_its_outputs():
    ops = no_gpu.gpu_ops(90, "meta", False)
    assert [ops.bucket(*sizes) for sizes in [(300, 0), (300, 3), (300, 17), (300, 129), (5, 1), (20, 20)]] == [
        (320, 0),
        (320, 16),
        (320, 128),
        (320, 320),
        (8, 8),
        (24, 24),
    ]
