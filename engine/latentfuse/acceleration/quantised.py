"""An int8 copy of a live model's layers, which follows edits to their weights."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from latentfuse.model.blocks import Store, Weights
from latentfuse_kernels import Ops
from latentfuse_kernels.matrix import Matrix


class QuantisedLayers:
    def __init__(self, shared: Weights, take: Callable[[Store], Weights], ops: Ops, quantize: str) -> None:
        """`take` lays the model's weights out again with a given `Store`. They already lie as `shared` has them."""
        self._ops, self._quantize = ops, quantize
        self._copies: list[tuple[Matrix, Tensor, int]] = []  # each with its source, and that one's count of parts

        def store(source: Tensor, parts: int) -> Matrix:
            if source is shared.embedding.data or source is shared.head.data:  # no checksum watches these
                return Matrix(source)
            self._copies.append((ops.store(source, parts, quantize), source, parts))
            return self._copies[-1][0]

        self.weights = replace(shared, layers=take(store).layers)

    def renew(self) -> None:
        """In place, since captured steps hold the copies' addresses."""
        for copy, source, parts in self._copies:
            fresh = self._ops.store(source, parts, self._quantize)
            assert copy.units is not None and fresh.units is not None
            copy.data.copy_(fresh.data)
            copy.units.copy_(fresh.units)
