"""What a position costs, in floating-point operations. A multiplication and an addition count as two."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from latentfuse_kernels.arguments import Attention, DeltaNet
from latentfuse_kernels.matrix import Matrix


@dataclass(frozen=True)
class Cost:
    """Of one block or of many. Norms, activations and softmaxes are too small to count."""

    per_position: int = 0
    per_key: Counter[int | None] = field(default_factory=Counter)  # by the window; None attends to every key

    @classmethod
    def of_products(cls, *matrices: Matrix, share: float = 1.0) -> "Cost":
        """A position is multiplied by that `share` of their rows."""
        return cls(2 * sum(round(len(it) * share) * it.inputs for it in matrices))

    @classmethod
    def of_attention(cls, attention: Attention | DeltaNet) -> "Cost":
        if isinstance(attention, DeltaNet):  # each number of a head's matrix is decayed, read twice and written
            shape = attention.shape
            return cls.of_products(attention.weight) + cls(7 * shape.heads * shape.key_dim * shape.value_dim)
        per_key = Counter({attention.window: 4 * attention.heads * attention.head_dim})
        return cls(cls.of_products(attention.weight).per_position, per_key)

    @classmethod
    def total(cls, costs: Iterable["Cost"]) -> "Cost":
        return sum(costs, cls())

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.per_position + other.per_position, self.per_key + other.per_key)

    def forward(self, first: int, end: int) -> int:
        """For the positions from `first` up to `end`."""
        return self.per_position * (end - first) + self._attention(first, end)

    def backward(self, first: int, end: int) -> int:
        """Weights get no gradient, so a product costs what it did forward. Attention has two operands that do."""
        return self.per_position * (end - first) + 2 * self._attention(first, end)

    def _attention(self, first: int, end: int) -> int:
        return sum(cost * (_keys(end, window) - _keys(first, window)) for window, cost in self.per_key.items())


def _keys(positions: int, window: int | None) -> int:
    """How many keys a sequence's first positions attend to, all together."""
    growing = min(positions, window or positions)
    return growing * (growing + 1) // 2 + (positions - growing) * growing
