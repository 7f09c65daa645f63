"""Contexts: immutable sequences of tokens and vectors that share their prefixes' KV."""

from __future__ import annotations

from operator import index
from typing import Any

from torch import Tensor

from latentfuse.runtime.cache import Cache, Residence

Inputs = list[int] | Tensor  # token ids, or [n, hidden] fp32 vectors that nothing else writes to


class Context:
    """The first `start` positions of `parent`, then `inputs`.

    It keeps its inputs, so its KV is only a cache: computed when a request first reads it, dropped when the pool
    is short or the context is garbage, and computed again when needed.
    """

    hidden_states: Tensor | None = None  # [n, hidden] for the n positions that `prefill` added, if it was asked

    def __init__(self, cache: Cache, inputs: Inputs, parent: Context | None = None, start: int | None = None) -> None:
        self.cache = cache
        self.residence = Residence()
        self.inputs = inputs
        self.start: int = (len(parent) if parent else 0) if start is None else start
        while parent is not None and self.start <= parent.start:
            parent = parent.parent
        self.parent: Context | None = parent

    def __len__(self) -> int:
        return self.start + len(self.inputs)

    def __repr__(self) -> str:
        return f"Context({len(self)} positions)"

    def __del__(self) -> None:
        if hasattr(self, "residence") and len(self.residence.slots):  # Ctrl-C can cut __init__ short
            self.cache.abandoned.append(self.residence)

    def __deepcopy__(self, memo: Any = None) -> Context:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has its inputs and hidden states, but no part in a pool. It is flat, as pickling recurses."""
        parts = [node.inputs[:used] for node, used in self.lineage()]
        return _unpickle, (parts,), {"hidden_states": self.hidden_states}

    def cut(self, length: int) -> Context:
        """The first `length` positions, on the same KV."""
        if not 0 <= length <= len(self):
            raise ValueError(f"cannot cut a context of {len(self)} positions at {length}")
        return Context(self.cache, [], self, index(length))

    def lineage(self) -> list[tuple[Context, int]]:
        """The contexts whose rows make this one, from the root, each with the count of its rows that are used."""
        links = []
        node: Context | None = self
        end = len(self)
        while node is not None:
            if end > node.start:
                links.append((node, end - node.start))
            end, node = node.start, node.parent
        return links[::-1]

    def last_input(self) -> Inputs:
        node, used = self.lineage()[-1]
        return node.inputs[used - 1 : used]

    def token_ids(self) -> list[int]:
        """Its tokens in order, without the positions that hold vectors."""
        return [token for node, used in self.lineage() if isinstance(node.inputs, list) for token in node.inputs[:used]]


def _unpickle(parts: list[Inputs]) -> Context:
    context = Context(Cache(0), [])
    for inputs in parts:
        context = Context(context.cache, inputs, context)
    return context
