"""What a source of drafts must do. The policy and the verification know sources only through this."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from latentfuse.runtime.execute.step import Picks
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.speculate.tree import Tree

Proposal = tuple[float, int, int]  # a node: its chance of being accepted, its parent among those before it, its token


class Topic:
    """Generations that share one, such as a question's rollouts, are likely to repeat each other."""


class Generation(Protocol):
    """A running generation, as a drafter may read it."""

    prompt: Context
    token_ids: list[int]
    topic: Topic


@dataclass(slots=True)
class Verified:
    """A generation's part in a step that has been read."""

    known: int  # the tokens that it had before that step
    tree: Tree
    picks: Picks
    root_output: int  # its row of `picks`, which those of the tree's nodes follow


class Drafter(Protocol):
    alternatives: int  # how many of each row's likeliest tokens it wants in `Verified.picks`

    def propose(self, generation: Generation, depth: int, least_chance: float) -> Iterator[Proposal]:
        """The nodes of a tree below the last token, likeliest first. The caller takes as many as pay."""

    def learn(self, running: Sequence[Generation], verified: Mapping[Generation, Verified]) -> None:
        """Catch up with what has been generated and predicted. A GPU is busy with the next step meanwhile."""

    def forget(self) -> None:
        """Drop what it has learnt from earlier answers."""
