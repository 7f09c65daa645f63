"""What one question has used. It counts what the method asks for, and not how the engine gets it done."""

from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor

from latentfuse.model.blocks import Weights
from latentfuse.model.cost import Cost
from latentfuse.question import Compute
from latentfuse.runtime.kv.context import Context


class Account:
    def __init__(self, weights: Weights) -> None:
        self.generated_tokens = self.engine_positions = 0
        self.compute = Compute()
        self.contexts: WeakSet[Context] = WeakSet()
        self.streamed = 0  # characters of the answer that have been shown
        self.latents: dict[str, Tensor] = {}  # those that its answer was generated from, if it keeps them
        self._costs, self._head = weights.costs, Cost.of_products(weights.head).per_position
        self._counted: WeakKeyDictionary[Context, int] = WeakKeyDictionary()  # each link's rows that are paid for

    def read(self, context: Context) -> None:
        """Count the positions that this question has not read before, whoever computes them and however often."""
        for link, used in context.lineage():
            if (counted := self._counted.get(link, 0)) < used:
                self._counted[link] = used
                self.forward(link.start + counted, link.start + used)

    def settle(self, context: Context) -> None:
        """Note that its positions have been counted already."""
        for link, used in context.lineage():
            self._counted[link] = max(self._counted.get(link, 0), used)

    def forward(self, first: int, end: int, sequences: int = 1) -> None:
        self.compute += Compute(sequences * (end - first), 0, sequences * self._costs[0].forward(first, end))

    def backward(self, first: int, end: int, sequences: int, lowest: int) -> None:
        """From the logits down to the output of the layer `lowest`."""
        layers, rows = self._costs[min(lowest + 1, len(self._costs) - 1)], sequences * (end - first)
        self.compute += Compute(0, rows, sequences * layers.backward(first, end) + rows * self._head)

    def head(self, rows: int) -> None:
        """Count a product with the LM head, in either direction."""
        self.compute += Compute(flops=rows * self._head)
