"""Puts an engine's sources of drafts together."""

from latentfuse.model.drafters import LoadedDrafter
from latentfuse.runtime.execute.runner import Runner
from latentfuse.runtime.speculate.combined import CombinedDrafter
from latentfuse.runtime.speculate.draft_model import SCRATCH_SLOTS, DraftModel
from latentfuse.runtime.speculate.drafter import Drafter
from latentfuse.runtime.speculate.head import BlockRunner, Head
from latentfuse.runtime.speculate.ngrams import NgramDrafter
from latentfuse.runtime.speculate.small_model import SmallModel

LAYER_BYTES = 54e6  # an H100 reads this many in the 18 microseconds that a layer costs beyond its weights


def make_drafter(digits: frozenset[int], loaded: LoadedDrafter | None, runner: Runner) -> Drafter:
    """N-grams, with the model that was given as a drafter if there is one. `runner` is the engine's."""
    ngrams = NgramDrafter(digits)
    if loaded is None:
        return ngrams
    slots, eager = runner.kv.shape[3] + SCRATCH_SLOTS, not runner.graph_rows
    model: DraftModel
    if loaded.head:
        model, runner.points_read = (
            Head(loaded.head, BlockRunner(loaded.head, loaded.ops, slots, eager)),
            loaded.head.points,
        )
    else:
        model = SmallModel(Runner(loaded.decoder, loaded.ops, slots, eager), runner.decoder.spec.vocabulary)
    ours, theirs = (
        it.weights.step_bytes + LAYER_BYTES * len(it.spec.layers) for it in (loaded.decoder, runner.decoder)
    )
    return CombinedDrafter(ngrams, model, ours / theirs)
