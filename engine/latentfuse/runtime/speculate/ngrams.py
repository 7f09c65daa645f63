"""Guesses at the next tokens, from n-grams of what the model has read, written and predicted."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from latentfuse.runtime.speculate.drafter import Drafter, Generation, Topic, Verified
from latentfuse.runtime.speculate.tree import ROOT, Followers, Path, Proposal, best_first

# The latest tokens, and the same with each number as one mark, so that a phrase matches whatever its figures.
History = tuple[tuple[int, ...], tuple[int, ...]]
# Entries that were filed in: by their mark and n-gram, their source's weight and their followers.
Changes = dict[tuple[int, tuple[int, ...]], tuple[float, Followers]]

RUN_ENTRIES = 400_000
QUESTION_ENTRIES = 40_000
MAX_FOLLOWERS = 8
PROMPT_TOKENS = 1024  # of a longer prompt, only the end is indexed
LONGEST = 9
NUMBER = -1
LEAST_PREDICTION = 0.02  # a prediction with a lower probability is not filed


@dataclass(frozen=True)
class Source:
    """One kind of n-gram. The weights were fitted to SmolLM2-360M's answers to the last questions of GSM8K."""

    order: int
    weight: float
    predicted: bool  # from the model's top predictions at every verified row; otherwise from the text itself
    whole_run: bool  # otherwise from this question alone
    masks_numbers: bool = False


SOURCES = (
    Source(9, 36.0, predicted=False, whole_run=False),
    Source(4, 20.0, predicted=True, whole_run=False),
    Source(9, 8.0, predicted=False, whole_run=True),
    Source(2, 5.4, predicted=True, whole_run=False),
    Source(1, 3.0, predicted=True, whole_run=False),
    Source(4, 2.5, predicted=False, whole_run=True, masks_numbers=True),
    Source(2, 2.2, predicted=False, whole_run=False),
    Source(3, 1.6, predicted=True, whole_run=True),
    Source(1, 0.25, predicted=True, whole_run=True),
)


def strength(likeliest: Any, mass: Any) -> Any:
    """What each count of an entry weighs. An entry counts for more the more it has seen, and the more that agrees."""
    return likeliest / mass**1.5


class Index:
    """Followers by n-gram. It keeps a new and an old table, and drops the old one when the new one is full."""

    def __init__(self, entries: int) -> None:
        self._limit = entries // 2
        self.new: dict[int, Followers] = {}
        self.old: dict[int, Followers] = {}

    def __len__(self) -> int:
        return len(self.new) + len(self.old)

    def add(self, key: int, followers: Followers) -> Followers:
        known = self.new.get(key)
        if known is None:
            if len(self.new) >= self._limit:
                self.new, self.old = {}, self.new
            known = self.new[key] = self.old.pop(key, {})
        for token, weight in followers.items():
            known[token] = known.get(token, 0.0) + weight
        while len(known) > MAX_FOLLOWERS:
            del known[min(known, key=known.__getitem__)]
        return known


@dataclass
class Notes:
    """What a generation drafts from: its question's own index, and that of the whole run."""

    run: Index
    number: int  # the question's, which tells its n-grams from all others on a device. The run's is 0
    question: Index = field(default_factory=lambda: Index(QUESTION_ENTRIES))
    read: set[int] = field(default_factory=set)  # hashes of the prompts' n-grams, so that siblings file each once


class NgramDrafter(Drafter):
    alternatives = 4

    def __init__(self, digits: frozenset[int] = frozenset()) -> None:
        """`digits` are the tokens that numbers are written with."""
        self.digits = digits
        self.changes: Changes | None = None  # kept only for a device that has a copy of the indexes
        self._notes: WeakKeyDictionary[Topic, Notes] = WeakKeyDictionary()
        self._matchers: WeakKeyDictionary[Generation, Matcher] = WeakKeyDictionary()
        self.forget()

    def forget(self) -> None:
        self._run, self._questions = Index(RUN_ENTRIES), itertools.count(1)

    def matcher(self, generation: Generation) -> "Matcher":
        if (matcher := self._matchers.get(generation)) is None:
            notes = self._notes.setdefault(generation.topic, Notes(self._run, next(self._questions)))
            matcher = Matcher(notes, generation.prompt.token_ids(), self.digits, self.changes)
            self._matchers[generation] = matcher
        return matcher

    def propose(self, generation: Generation, depth: int, least_chance: float) -> Iterator[Proposal]:
        return best_first(self.chances(generation, len(generation.token_ids)), depth, least_chance)

    def chances(self, generation: Generation, known: int) -> Callable[[Path], Followers]:
        """For the token after a path below the generation's first `known` tokens. Ask for a path's parent first."""
        if (matcher := self._matchers.get(generation)) is None:
            return lambda path: {}
        histories = {Path(): matcher.history(generation.token_ids, known)}

        def after(path: Path) -> Followers:
            if path:
                histories[path] = matcher.extend(histories[path[:-1]], path[-1])
            return matcher.predict(histories[path])

        return after

    def learn(self, running: Sequence[Generation], verified: Mapping[Generation, Verified]) -> None:
        for generation in running:
            self.matcher(generation).catch_up(generation.token_ids)
        for generation, part in verified.items():
            if matcher := self._matchers.get(generation):
                matcher.file_predictions(generation.token_ids, part)


class Matcher:
    """Follows one generation: it files what it sees in the notes, and finds what followed its latest tokens."""

    def __init__(self, notes: Notes, prompt: list[int], digits: frozenset[int], changes: Changes | None) -> None:
        self._prompt, self._digits, self._changes = prompt[-PROMPT_TOKENS:], digits, changes
        self.marks = [
            ((0 if source.whole_run else notes.number) * len(SOURCES) + number) % 2**31
            for number, source in enumerate(SOURCES)
        ]
        # For each source: its index, which half of a history it reads, where that n-gram starts, and its weight.
        self._sources = [
            (notes.run if source.whole_run else notes.question, source.masks_numbers, -source.order, source.weight)
            for source in SOURCES
        ]
        self._predicted = [number for number, source in enumerate(SOURCES) if source.predicted]
        self._written = [number for number, source in enumerate(SOURCES) if not source.predicted]
        self._seen = 0
        if len(notes.read) > QUESTION_ENTRIES:
            notes.read.clear()
        own = [number for number in self._written if not SOURCES[number].whole_run]
        history: History = ((), ())
        for token in self._prompt:
            if (mark := hash((history[0], token))) not in notes.read:
                notes.read.add(mark)
                self._file(own, history, {token: 1.0})
            history = self.extend(history, token)

    def extend(self, history: History, token: int) -> History:
        plain, masked = history
        if token not in self._digits:
            masked = (*masked[1 - LONGEST :], token)
        elif masked[-1:] != (NUMBER,):
            masked = (*masked[1 - LONGEST :], NUMBER)
        return (*plain[1 - LONGEST :], token), masked

    def history(self, tokens: list[int], end: int) -> History:
        """After the prompt and `tokens[:end]`."""
        history: History = ((), ())
        for token in (self._prompt[-2 * LONGEST :] + tokens[max(end - 2 * LONGEST, 0) : end])[-2 * LONGEST :]:
            history = self.extend(history, token)
        return history

    def catch_up(self, tokens: list[int]) -> None:
        history = self.history(tokens, self._seen)
        for token in tokens[self._seen :]:
            self._file(self._written, history, {token: 1.0})
            history = self.extend(history, token)
        self._seen = len(tokens)

    def file_predictions(self, written: list[int], verified: Verified) -> None:
        """The model's likeliest tokens after each row that it verified, accepted or not."""
        tree, picks = verified.tree, verified.picks
        rows = slice(verified.root_output, verified.root_output + 1 + len(tree))
        histories = {ROOT: self.history(written, verified.known)}
        for node, (parent, token) in enumerate(zip(tree.parents, tree.tokens, strict=True)):
            histories[node] = self.extend(histories[parent], token)
        ids, chances = picks.top_ids[rows].tolist(), picks.top_logprobs[rows].exp().tolist()
        for history, tokens, weights in zip(histories.values(), ids, chances, strict=True):
            if likely := {token: it for token, it in zip(tokens, weights, strict=True) if it > LEAST_PREDICTION}:
                self._file(self._predicted, history, likely)

    def _file(self, sources: list[int], history: History, followers: Followers) -> None:
        for number in sources:
            index, masked, start, weight = self._sources[number]
            known = index.add(hash((number, ngram := history[masked][start:])), followers)
            if self._changes is not None:
                self._changes[self.marks[number], ngram] = weight, known

    def predict(self, history: History) -> Followers:
        """The next token's chances, from the sources' votes. One more vote stands for any other token."""
        votes: Followers = {}
        total = 1.0
        for number, (index, masked, start, weight) in enumerate(self._sources):
            key = hash((number, history[masked][start:]))
            if followers := index.new.get(key) or index.old.get(key):
                mass = sum(followers.values())
                weight *= strength(max(followers.values()), mass)
                if weight * mass > 0.02 * total:
                    total += weight * mass
                    for token, count in followers.items():
                        votes[token] = votes.get(token, 0.0) + weight * count
        return {token: count / total for token, count in votes.items()}
