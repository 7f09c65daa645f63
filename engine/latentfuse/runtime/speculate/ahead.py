"""Drafts for a step while the step before it still runs, so that a GPU never waits for the host.

The device accepts the earlier step's tree, searches for the next and completes the next step's rows. The host stages
those rows, files n-grams and reads tokens, all one step behind.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.step import Step, to_device
from latentfuse.runtime.speculate import combined
from latentfuse.runtime.speculate.draft_model import GUESSES
from latentfuse.runtime.speculate.drafter import DEEPEST_AHEAD, Generation, UnreadTree
from latentfuse.runtime.speculate.head import Head
from latentfuse.runtime.speculate.ngrams import LONGEST, MAX_FOLLOWERS, SOURCES, Changes, NgramDrafter, strength
from latentfuse.runtime.speculate.tree import Tree
from latentfuse_kernels.arguments import Ints
from latentfuse_kernels.gpu import drafts

NODES, SPAN, NOTHING = drafts.NODES.value, drafts.SPAN.value, drafts.NOTHING.value


class DeviceTrees:
    """One step's trees, with `nodes` rows for each. Rows for which the search found no node are padding."""

    def __init__(self, trees: Tensor, chances: Tensor, accepted: drafts.Accepted, nodes: int, lag: int) -> None:
        """`lag` is the most drafts that the step before can accept."""
        self.on_device, self.nodes, self.depth = trees, nodes, min(nodes, DEEPEST_AHEAD)
        self._tail = lag + 1 + self.depth
        self._complete = partial(drafts.lay_out_trees, trees, accepted, nodes, self._tail)
        self._copies = [it.to("cpu", non_blocking=it.is_cuda) for it in (trees, chances)]

    def add_rows(self, batch: Batch, trunk: Ints, slots: Sequence[int]) -> None:
        """The root and the nodes of the next tree in order, which must be all that the batch holds."""
        tables = np.full((len(slots), len(trunk) + self._tail), -1, np.int32)
        tables[:, : len(trunk)], tables[:, -1] = trunk, slots
        for row, table in enumerate(tables):
            batch.add([0], table, 1, len(trunk) if row else None)
        batch.complete, batch.lag = self._complete, self._tail

    @property
    def chances(self) -> np.ndarray:
        """[trees, at least nodes], likeliest first. Like `read`, it is valid once the step has ended."""
        return self._copies[1].numpy()

    def read(self, index: int) -> Tree:
        tokens, parents, depths = self._copies[0][index].tolist()
        count = depths.index(0)
        return Tree(tokens[:count], parents[:count], depths[:count])


@dataclass(frozen=True)
class DeviceTree:
    """One generation's."""

    trees: DeviceTrees
    index: int

    @property
    def nodes(self) -> int:
        return self.trees.nodes

    @property
    def depth(self) -> int:
        return self.trees.depth

    def add_rows(self, batch: Batch, trunk: Ints, slots: Sequence[int]) -> None:
        self.trees.add_rows(batch, trunk, slots)

    def read(self) -> Tree:
        return self.trees.read(self.index)


class DeviceDrafter:
    """It keeps a copy of the n-gram indexes on the device, and can ask a head too."""

    def __init__(self, ngrams: NgramDrafter, head: Head | None, vocabulary: int, device: torch.device) -> None:
        self._ngrams, self.head, self._device = ngrams, head, device
        self._changes: Changes = {}
        ngrams.changes = self._changes
        is_digit = np.isin(np.arange(vocabulary), list(ngrams.digits)).astype(np.int32)
        kinds = [it.order for it in SOURCES], [it.masks_numbers for it in SOURCES]
        self._table = drafts.Ngrams(*kinds, torch.from_numpy(is_digit).to(device))

    def forget(self) -> None:
        self._changes.clear()
        self._table.table.zero_()

    def warm_up(self) -> None:
        drafts.rehearse(self._table)

    def send_changes(self) -> None:
        """Bring the device's n-grams up to date with the host's."""
        if not (changes := self._changes):
            return
        marks = np.array([mark for mark, _ in changes])
        ngrams = _padded([ngram[::-1] for _, ngram in changes], LONGEST, NOTHING)
        tokens = _padded([tuple(it) for _, it in changes.values()], MAX_FOLLOWERS, 0)
        counts = _padded([tuple(it.values()) for _, it in changes.values()], MAX_FOLLOWERS, 0.0)
        weights = np.array([weight for weight, _ in changes.values()]) * strength(counts.max(1), counts.sum(1))
        changes.clear()
        self._table.write(to_device(self._table.lines(marks, ngrams, tokens, weights[:, None] * counts), self._device))

    def draft(
        self, unread: Mapping[Generation, UnreadTree], step: Step, nodes: int, searched: int, with_head: bool
    ) -> list[DeviceTree]:
        """Trees of `nodes` nodes, below the tokens that `step` will have picked. `searched` nodes get a chance."""
        matchers, parts = [self._ngrams.matcher(it) for it in unread], list(unread.values())
        histories = [
            it.history(owner.token_ids, len(owner.token_ids)) for it, owner in zip(matchers, unread, strict=True)
        ]
        trees, places, lag = self._earlier_trees([part.tree for part in parts])
        places_and_outputs, slots, latest, trunks, marks = self._upload(
            np.array([places, [part.root_output for part in parts]]).T,
            _padded([part.slots for part in parts], NODES, -1),
            _padded([half[::-1] for history in histories for half in history], SPAN, NOTHING),
            np.array([len(it.slots) for it in unread]),
            _padded([it.marks for it in matchers], SPAN, 0),
        )
        accepted = drafts.accept(
            trees, places_and_outputs, slots, step.tokens.contiguous(), latest, trunks, self._table
        )
        guesses = self._guess([it.slots for it in unread], accepted, lag) if with_head else None
        blend = combined.UNSEEN, combined.UNGUESSED, combined.OTHER
        found = DeviceTrees(
            *drafts.search(self._table, marks, latest, nodes, searched, guesses, blend), accepted, nodes, lag
        )
        return [DeviceTree(found, index) for index in range(len(parts))]

    def _earlier_trees(self, trees: list) -> tuple[Tensor, list[int], int]:
        """On the device, with each one's place there, and their greatest depth. One side made them all."""
        if isinstance(trees[0], DeviceTree):
            return trees[0].trees.on_device, [it.index for it in trees], trees[0].depth
        lines = [line for tree in trees for line in (tree.tokens, tree.parents, tree.depths)]
        return self._upload(_padded(lines, NODES, 0))[0], list(range(len(trees))), max(it.depth for it in trees)

    def _guess(self, trunks: list[Ints], accepted: drafts.Accepted, lag: int) -> tuple[Tensor, Tensor]:
        assert self.head
        size, unknown = self.head.head.block_size, np.full(lag, -1, np.int32)
        batch = self.head.blocks([(np.append(trunk, unknown), 0) for trunk in trunks])
        batch.complete = partial(drafts.lay_out_blocks, accepted, size, lag + size, self.head.runner.block_ends)
        batch.lag += lag
        return self.head.launch(batch).top(GUESSES)

    def _upload(self, *arrays: np.ndarray) -> list[Tensor]:
        """As int32 in one copy, each from a multiple of 16 bytes, or Triton would build a kernel for each offset."""
        parts = [np.resize(it, -(-it.size // 4) * 4) for it in arrays]
        sent = to_device(np.concatenate(parts, dtype=np.int32), self._device).split([len(it) for it in parts])
        return [part[: it.size].view(it.shape) for part, it in zip(sent, arrays, strict=True)]


def _padded(rows: Sequence[Sequence[float]], width: int, filler: float) -> np.ndarray:
    fill = (filler,) * width
    return np.array([(*row, *fill[len(row) :]) for row in rows])
