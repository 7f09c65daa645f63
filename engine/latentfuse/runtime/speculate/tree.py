"""The draft tokens that one step verifies for one sequence, and the search for the likeliest of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush

ROOT = -1
Path = tuple[int, ...]  # the tokens from below the root down to a node
Followers = dict[int, float]  # next tokens, each with a weight or a chance
Proposal = tuple[float, int, Path]  # a node: its chance of being accepted, its parent among those before it, its path


def best_first(chances: Callable[[Path], Followers], depth: int, floor: float) -> Iterator[Proposal]:
    """Nodes from the likeliest to be accepted down to `floor`. `chances` gives those of the token after a path."""
    heap: list[Proposal] = []
    chance, node, path = 1.0, ROOT, Path()
    while True:
        if len(path) < depth:
            for token, share in chances(path).items():
                if chance * share >= floor:
                    heappush(heap, (-chance * share, node, (*path, token)))
        if not heap:
            return
        chance, parent, path = heappop(heap)
        chance, node = -chance, node + 1
        yield chance, parent, path


@dataclass
class Tree:
    """Draft tokens, with parents before their children. The root is the last accepted token."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, nodes: Sequence[tuple[int, int]]) -> "Tree":
        """In depth-first order, from (parent, token) pairs in which a parent comes before its children."""
        children: dict[int, list[int]] = {}
        for index, (parent, _) in enumerate(nodes):
            children.setdefault(parent, []).append(index)
        tree = cls()
        stack = [(index, ROOT, 1) for index in reversed(children.get(ROOT, []))]
        while stack:
            index, parent, depth = stack.pop()
            stack += [(child, len(tree), depth + 1) for child in reversed(children.get(index, []))]
            tree.tokens.append(nodes[index][1])
            tree.parents.append(parent)
            tree.depths.append(depth)
        return tree

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def depth(self) -> int:
        return max(self.depths, default=0)

    def read(self) -> "Tree":
        """As for a tree that a GPU has drafted."""
        return self

    def child(self, node: int, token: int) -> int | None:
        return next(
            (i for i in range(node + 1, len(self)) if self.parents[i] == node and self.tokens[i] == token), None
        )

    def path(self, node: int) -> list[int]:
        """The nodes from below the root down to `node`."""
        path = []
        while node >= 0:
            path.append(node)
            node = self.parents[node]
        return path[::-1]

    def branches(self) -> list[tuple[int, int]]:
        """The first and last node of each run in which every node is the child of the one before."""
        firsts = [node for node, parent in enumerate(self.parents) if node == 0 or parent != node - 1]
        return [(first, after - 1) for first, after in zip(firsts, [*firsts[1:], len(self)], strict=False)]


# Shared, so that a plain step makes few objects that outlive it. Hundreds of sequences would otherwise set off a full
# garbage collection every few seconds, and with torch and transformers imported, each one stalls a GPU for 0.4 s.
NO_DRAFT = Tree()
