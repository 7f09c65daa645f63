"""A DFlash head as a source of drafts. One pass gives the chances of every token in its block."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from latentfuse.model.dflash import DFlashHead
from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.runner import Runner
from latentfuse.runtime.execute.step import Step, to_device
from latentfuse.runtime.speculate.draft_model import SCRATCH_SLOTS, Forecast, read_guesses
from latentfuse.runtime.speculate.drafter import Generation
from latentfuse.runtime.speculate.tree import Followers, Path
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Ints, Layout


class BlockRunner(Runner):
    """In a layer that is not causal, every row attends as the last row of its block does."""

    def __init__(self, head: DFlashHead, ops: Ops, kv_tokens: int, eager: bool) -> None:
        super().__init__(head.decoder, ops, kv_tokens, eager)
        self._causal = head.causal
        self.block_ends: Tensor = torch.zeros(SCRATCH_SLOTS, dtype=torch.int32, device=self.device)  # by row

    def layout_for(self, layer: int, layout: Layout) -> Layout:
        ends = self.block_ends[: len(layout.positions)]
        return layout if self._causal[layer] else replace(layout, positions=ends, rotations=layout.positions)


class _Forecast:
    backlog = 0

    def __init__(self, table: Ints, last: int, block_size: int) -> None:
        self.table, self.last, self._block_size = table, last, block_size
        self.guesses: list[Followers] = []  # by depth. They do not depend on the tokens above them

    def after(self, path: Path) -> Followers | None:
        if not self.guesses:
            return None
        return self.guesses[len(path)] if len(path) < len(self.guesses) else {}

    def rows(self, paths: Sequence[Path]) -> int:
        return self._block_size


class Head:
    """It reads every row that the engine's model computes, and so sees vectors and edits as that model does."""

    most_nodes = 63
    worth = 5.0  # its answer covers the whole block below a node too

    def __init__(self, head: DFlashHead, runner: BlockRunner) -> None:
        self.head, self.runner = head, runner

    def follow(self, batch: Batch, step: Step) -> None:
        head, ops, layout = self.head, self.runner.ops, replace(step.layout, rotations=None)
        streams = torch.cat([step.stream(point) for point in head.points], dim=1)
        x = ops.norm(ops.project(streams, head.joining), head.joined_norm)
        for layer, cache in zip(head.context_layers, self.runner.kv, strict=True):
            ops.qkv(x, layer, cache, layout)

    def forecasts(self, generations: Sequence[Generation]) -> dict[Generation, Forecast]:
        return {it: _Forecast(it.slots, it.token_ids[-1], self.head.block_size) for it in generations}

    def run(self, wanted: Mapping[_Forecast, Sequence[Path]]) -> Step:
        batch, size = self.blocks([(forecast.table, forecast.last) for forecast in wanted]), self.head.block_size
        step = self.launch(batch)
        guesses = read_guesses(step, step.logits.shape[1])
        for index, forecast in enumerate(wanted):
            forecast.guesses = guesses[index * (size - 1) :][: size - 1]
        return step

    def launch(self, batch: Batch) -> Step:
        ends = np.full(SCRATCH_SLOTS, -1, np.int32)
        ends[: len(batch)] = batch.reach
        to_device(ends, self.runner.device, self.runner.block_ends)
        return self.runner.run(batch)

    def blocks(self, sequences: Sequence[tuple[Ints, int]]) -> Batch:
        """A block for each sequence, which is given as its slots and its last token."""
        batch, size = Batch(SCRATCH_SLOTS, SCRATCH_SLOTS), self.head.block_size
        batch.lag = size
        for table, last in sequences:
            scratch = self.runner.kv.shape[3] - SCRATCH_SLOTS + len(batch)
            table = np.append(table, np.arange(scratch, scratch + size, dtype=np.int32))
            batch.add([last] + [self.head.mask_token] * (size - 1), table, size - 1)
            batch.reach += [len(table) - 1] * size
            batch.shared[1 - size :] = [len(table)] * (size - 1)
        return batch
