"""What a source of drafts must do. The policy and the verification know sources only through this."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.step import Picks, Step
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.speculate.tree import Proposal, Tree
from latentfuse_kernels.arguments import Ints

DEEPEST_AHEAD = 15  # of a tree that a GPU drafts or accepts by itself


class Topic:
    """Generations that share one, such as a question's rollouts, are likely to repeat each other."""


class Generation(Protocol):
    """A running generation, as a drafter may read it."""

    prompt: Context
    token_ids: list[int]
    topic: Topic

    @property
    def slots(self) -> Ints:
        """Those of every position before its last token's."""


class TreeAhead(Protocol):
    """A tree that a GPU drafts by itself, below a token that the host has not read yet."""

    @property
    def nodes(self) -> int:
        """The rows that it has, after its root's."""

    @property
    def depth(self) -> int:
        """The most that it can have."""

    def add_rows(self, batch: Batch, trunk: Ints, slots: Sequence[int]) -> None:
        """`trunk` has the slots of the positions that the host knows, and `slots` those of the root and the nodes."""

    def read(self) -> Tree:
        """Once its step has ended."""


@dataclass(slots=True)
class UnreadTree:
    """A generation's part in a step that has not been read."""

    tree: Tree | TreeAhead
    slots: Sequence[int]  # of its nodes
    root_output: int


@dataclass(slots=True)
class Verified:
    """A generation's part in a step that has been read."""

    known: int  # the tokens that it had before that step
    tree: Tree
    picks: Picks
    root_output: int  # its row of `picks`, which those of the tree's nodes follow


@dataclass(frozen=True)
class Prices:
    """What a drafter weighs its own work against. Costs are in seconds, or in plain steps where no clock is used."""

    step: float  # the cost of the coming step without drafts
    token: float  # what a token has lately cost, drafts included
    row: float  # what each of the first few draft rows adds to the step
    least_chance: float  # below which no draft row can pay for itself

    @property
    def usual_chance(self) -> float:
        """At which a draft row pays for itself if it costs `row`."""
        return max(self.least_chance, self.row / self.token)


class Drafter(Protocol):
    alternatives: int  # how many of each row's likeliest tokens it wants in `Verified.picks`
    most_nodes: int = 15  # in one tree, so that 16 rows are verified

    def follow(self, batch: Batch, step: Step) -> None:
        """Called with every step of the model, just after its launch."""
        return

    def prepare(self, depths: Mapping[Generation, int], prices: Prices) -> float | None:
        """Run a model, if that pays, before `propose` is called for these generations. Returns the cost if it did."""
        return None

    def propose(self, generation: Generation, depth: int, least_chance: float) -> Iterator[Proposal]:
        """The nodes of a tree below the last token, likeliest first. The caller takes as many as pay."""

    def model_cost(self, rows: int) -> float | None:
        """What a pass of its model costs. None if it has no model, or if that is resting."""
        return None

    def settle(self, verified: Mapping[Generation, Verified], prices: Prices | None, cost: float | None) -> None:
        """Called as each step is read, with its prices if it had drafts, and the `cost` of a model that made them."""
        return

    def learn(self, running: Sequence[Generation], verified: Mapping[Generation, Verified]) -> None:
        """Catch up with what has been generated and predicted. A GPU is busy with the next step meanwhile."""

    def forget(self) -> None:
        """Drop what it has learnt from earlier answers."""
