"""Pays a GPU's one-off costs ahead of the work that is timed."""

import time

import torch

from latentfuse.runtime.execute.batch import Batch, Sampling
from latentfuse.runtime.execute.runner import Runner
from latentfuse.runtime.execute.walks import NONE, Walk
from latentfuse.runtime.schedule.scheduler import Scheduler
from latentfuse.runtime.speculate.combined import CombinedDrafter
from latentfuse.runtime.speculate.drafter import Drafter
from latentfuse_kernels.arguments import Ints


@torch.inference_mode(False)
@torch.no_grad()
def warm_up(scheduler: Scheduler) -> dict[str, float]:
    """Returns the seconds spent compiling, and capturing."""
    began = time.perf_counter()
    with scheduler.runner.ops.compiling() as compilations:
        if scheduler.runner.has_pool and (slot := scheduler.allocator.take(1)) is not None:
            try:
                speculator = scheduler.speculator
                _run_everything(scheduler.runner, slot, speculator.drafter if speculator else None)
                if speculator and isinstance(speculator.drafter, CombinedDrafter):
                    _run_everything(speculator.drafter.model.runner, slot, None)
                if speculator and speculator.on_device:
                    speculator.on_device.warm_up()
            finally:
                scheduler.allocator.give(slot)
    return {"compile": sum(compilations), "capture": time.perf_counter() - began - sum(compilations)}


def _run_everything(runner: Runner, slot: Ints, drafter: Drafter | None) -> None:
    """A step of each captured size, one above them, and each small op."""
    ops, shapes = runner.ops, {(1, 1)}
    if runner.device.type == "cuda":
        sizes = {ops.bucket(rows, rows)[0] for rows in range(1, ops.graph_rows + 1)}
        shapes = {ops.bucket(rows, outputs) for rows in sizes for outputs in range(rows + 1)}
        shapes |= {(ops.graph_rows + 1, 2), (ops.step_rows // 2, 2)}
    for rows, outputs in sorted(shapes, reverse=True):  # the largest first, so that the others fit in its memory
        batch = Batch(rows, rows)
        for row in range(rows):  # the rows are equal, so it does not matter which of them writes the slot last
            batch.add([0], slot, outputs=int(row < outputs))
            batch.walks.append(Walk(NONE, NONE, [row]))
        step = runner.run(batch)
        if drafter:
            drafter.follow(batch, step)
        if outputs:
            step.pick([(0, Sampling(temperature=1.0), 0)], 1)
        step.ended.wait()
    latents = torch.zeros(1, runner.decoder.spec.hidden, device=runner.device)
    ops.update(ops.perturb(latents, 1.0, 0, 0, 1)[0], latents[0, :1], 0, 0)
