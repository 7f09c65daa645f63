"""Puts an engine's sources of drafts together."""

from latentfuse.model.drafters import LoadedDrafter
from latentfuse.runtime.execute.runner import Runner
from latentfuse.runtime.speculate.combined import CombinedDrafter
from latentfuse.runtime.speculate.draft_model import SCRATCH_SLOTS
from latentfuse.runtime.speculate.head import BlockRunner, Head
from latentfuse.runtime.speculate.ngrams import NgramDrafter
from latentfuse.runtime.speculate.policy import Speculator
from latentfuse.runtime.speculate.small_model import SmallModel

LAYER_BYTES = 54e6  # an H100 reads this many in the 18 microseconds that a layer costs beyond its weights


def make_speculator(digits: frozenset[int], loaded: LoadedDrafter | None, runner: Runner, ahead: bool) -> Speculator:
    """N-grams, with the drafter's model if there is one. `runner` is the engine's. `ahead` lets the device draft."""
    ngrams = NgramDrafter(digits)
    model = _draft_model(loaded, runner) if loaded else None
    drafter = CombinedDrafter(ngrams, model, _step_bytes(model.runner) / _step_bytes(runner)) if model else ngrams
    # LongRoPE's rotation and the walks of recurrent states depend on positions that the host would not know.
    if not ahead or runner.short_length or runner.state_slots:
        return Speculator(drafter, runner.ops, repeats_drafts=bool(runner.state_slots))
    from latentfuse.runtime.speculate.ahead import DeviceDrafter

    head = model if isinstance(model, Head) else None
    return Speculator(drafter, runner.ops, DeviceDrafter(ngrams, head, runner.decoder.spec.vocabulary, runner.device))


def _draft_model(loaded: LoadedDrafter, runner: Runner) -> Head | SmallModel:
    pool = loaded.ops, runner.kv.shape[3] + SCRATCH_SLOTS, not runner.graph_rows
    if loaded.head is None:
        return SmallModel(Runner(loaded.decoder, *pool), runner.decoder.spec.vocabulary)
    runner.points_read = loaded.head.points
    return Head(loaded.head, BlockRunner(loaded.head, *pool))


def _step_bytes(runner: Runner) -> float:
    return runner.decoder.weights.step_bytes + LAYER_BYTES * len(runner.decoder.spec.layers)
