"""What a drafter's own model must do, and the KV pool that it keeps beside the engine's."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.runner import Runner
from latentfuse.runtime.execute.step import Step
from latentfuse.runtime.speculate.drafter import Generation
from latentfuse.runtime.speculate.tree import Followers, Path

# The model keeps a position's KV in the slot with the same number as the engine's, so its KV is shared by forks, and
# is cut, evicted and preempted, with no bookkeeping of its own. These many more slots hold the rows of its guesses.
SCRATCH_SLOTS = 512
GUESSES = 8  # the likeliest tokens that are read from each of its rows


class Forecast(Protocol):
    """What the model has said about the tokens that follow one generation's last, during one step."""

    backlog: int  # rows of the generation's past that its first pass must compute too

    def after(self, path: Path) -> Followers | None:
        """The chances of the token after `path`, or None until a pass has covered it."""

    def rows(self, paths: Sequence[Path]) -> int:
        """The rows of a pass that covers these paths, apart from the backlog."""


class DraftModel(Protocol):
    most_nodes: int
    worth: float  # the tokens gained by asking it about a node that is reached, and of which n-grams know nothing

    @property
    def runner(self) -> Runner: ...

    def follow(self, batch: Batch, step: Step) -> None:
        """As `Drafter.follow`."""

    def forecasts(self, generations: Sequence[Generation]) -> dict[Generation, Forecast]:
        """Empty ones, for those that it can draft for. They end all earlier ones."""

    def run(self, wanted: Mapping[Any, Sequence[Path]]) -> Step:
        """One pass, which covers these paths of each forecast. A path's parent is covered, or comes before it."""


def read_guesses(step: Step, vocabulary: int) -> list[Followers]:
    """Each output's likeliest tokens. A padded vocabulary can have ids that the engine's model lacks."""
    logprobs, ids = step.top(min(GUESSES, step.logits.shape[1]))
    return [
        {token: chance for token, chance in zip(tokens, chances, strict=True) if 0 <= token < vocabulary}
        for tokens, chances in zip(ids.tolist(), logprobs.exp().tolist(), strict=True)
    ]
