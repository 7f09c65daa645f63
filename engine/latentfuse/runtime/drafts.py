"""Guesses at the next tokens, from n-grams of what the model has read, written and predicted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush

Followers = dict[int, float]  # next tokens, weighted by how often and how surely they came

ORDERS = (1, 2, 3, 4, 6, 10)
RUN_ENTRIES = 400_000
QUESTION_ENTRIES = 60_000
MAX_FOLLOWERS = 8


@dataclass
class Tree:
    """Draft tokens in depth-first order. The root, node -1, is the last accepted token."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, nodes: Sequence[tuple[int, int]]) -> "Tree":
        """From (parent, token) pairs in which a parent comes before its children."""
        children: dict[int, list[int]] = {}
        for index, (parent, _) in enumerate(nodes):
            children.setdefault(parent, []).append(index)
        tree = cls()
        stack = [(index, -1, 1) for index in reversed(children.get(-1, []))]
        while stack:
            index, parent, depth = stack.pop()
            stack += [(child, len(tree), depth + 1) for child in reversed(children.get(index, []))]
            tree.tokens.append(nodes[index][1])
            tree.parents.append(parent)
            tree.depths.append(depth)
        return tree

    def __len__(self) -> int:
        return len(self.tokens)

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


class Index:
    """Followers by n-gram. It holds two generations and drops the older when the newer is full."""

    def __init__(self, entries: int) -> None:
        self._limit = entries // 2
        self.new: dict[int, Followers] = {}
        self.old: dict[int, Followers] = {}

    def __len__(self) -> int:
        return len(self.new) + len(self.old)

    def add(self, keys: Sequence[int], followers: Followers) -> None:
        if len(self.new) + len(keys) > self._limit:
            self.new, self.old = {}, self.new
        for key in keys:
            known = self.new.get(key)
            if known is None:
                known = self.new[key] = self.old.pop(key, None) or {}
            for token, weight in followers.items():
                known[token] = known.get(token, 0.0) + weight
            while len(known) > MAX_FOLLOWERS:
                del known[min(known, key=known.__getitem__)]


@dataclass
class Notes:
    """What a generation drafts from: its question's own texts, and those of the whole run."""

    run: Index
    question: Index = field(default_factory=lambda: Index(QUESTION_ENTRIES))
    prompts: set[int] = field(default_factory=set)  # hashes of those already read


def _keys(history: tuple[int, ...]) -> list[int]:
    return [hash(history[-order:]) for order in ORDERS]


class Reader:
    """Follows one generation: it files what it sees in the notes, and proposes what comes next."""

    def __init__(self, notes: Notes, prompt: list[int]) -> None:
        self._notes, self._prompt = notes, prompt
        self._seen = 0

    def history(self, tokens: list[int]) -> tuple[int, ...]:
        return tuple((self._prompt[-ORDERS[-1] :] + tokens[-ORDERS[-1] :])[-ORDERS[-1] :])

    def catch_up(self, tokens: list[int]) -> None:
        notes = self._notes
        if hash(tuple(self._prompt)) not in notes.prompts:
            notes.prompts.add(hash(tuple(self._prompt)))
            for end in range(max(1, len(self._prompt) - 1024), len(self._prompt)):
                notes.question.add(_keys(tuple(self._prompt[max(0, end - ORDERS[-1]) : end])), {self._prompt[end]: 1.0})
        for end in range(self._seen, len(tokens)):
            keys = _keys(self.history(tokens[max(0, end - ORDERS[-1]) : end]))
            notes.question.add(keys, {tokens[end]: 1.0})
            notes.run.add(keys, {tokens[end]: 1.0})
        self._seen = len(tokens)

    def recycle(self, history: tuple[int, ...], predictions: Followers) -> None:
        self._notes.run.add(_keys(history)[:3], predictions)

    def predict(self, history: tuple[int, ...]) -> Followers:
        chances: Followers = {}
        left = 1.0
        for key in reversed(_keys(history)):
            for index in (self._notes.question, self._notes.run):
                followers = index.new.get(key) or index.old.get(key)
                if followers:
                    total = sum(followers.values())
                    share = left * 0.6 / (total + 0.5)
                    for token, weight in followers.items():
                        chances[token] = chances.get(token, 0.0) + share * weight
                    left -= share * total
        return chances

    def propose(self, tokens: list[int], depth: int, floor: float) -> Iterator[tuple[float, int, int]]:
        """Nodes from the likeliest to be accepted down to `floor`: chance, parent among those yielded, token."""
        heap: list[tuple[float, int, int, int, tuple[int, ...]]] = []
        chance, node, level, history = 1.0, -1, 0, self.history(tokens)
        while True:
            if level < depth:
                for token, likelihood in self.predict(history).items():
                    if chance * likelihood >= floor:
                        heappush(heap, (-chance * likelihood, node, token, level + 1, history))
            if not heap:
                return
            chance, parent, token, level, history = heappop(heap)
            chance, node, history = -chance, node + 1, (*history[1 - ORDERS[-1] :], token)
            yield chance, parent, token
