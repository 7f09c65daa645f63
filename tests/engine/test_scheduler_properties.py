"""The scheduler and the allocator with no model: random forests of contexts, in pools that barely hold them.

A slot's "KV" is a hash of the tokens up to its position. Every row checks all the slots that it attends to, and its
next token follows from its own hash, so a slot that is lost, shared or stale shows at once. A recurrent
state is that same hash, carried along the step's walks.
"""

import random
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from latentfuse.runtime.execute.batch import Sampling
from latentfuse.runtime.execute.walks import NONE, pack_walks
from latentfuse.runtime.kv.allocator import SlotAllocator
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.schedule.decoding import Decoding
from latentfuse.runtime.schedule.generate import Generate
from latentfuse.runtime.schedule.prefill import Prefill
from latentfuse.runtime.schedule.scheduler import Scheduler
from latentfuse.runtime.schedule.score import Candidates, Score
from latentfuse.runtime.speculate.tree import Tree
from latentfuse.runtime.tasks.timeline import Timeline
from latentfuse_kernels.delta import read_walks

VOCABULARY, VECTOR = 199, -1
DECODER = SimpleNamespace(spec=SimpleNamespace(vocabulary=VOCABULARY))
CHECKPOINT = SimpleNamespace(chat=SimpleNamespace(decode=lambda ids: ""), decoder=DECODER)


def hashes(tokens):
    states = [0]
    for token in tokens:
        states.append(hash((states[-1], token)))
    return states[1:]


def answer(prompt, count):
    """What the stand-in for a model writes. Token 0 stops it."""
    state, tokens = hashes(prompt)[-1], []
    while len(tokens) < count and tokens[-1:] != [0]:
        tokens.append(state % VOCABULARY)
        state = hash((state, tokens[-1]))
    return tokens


class HashStep:
    def __init__(self, tokens, rows):
        self.tokens, self.rows, self.picks = tokens, rows, SimpleNamespace(tokens=tokens)

    def pick(self, draws, alternatives, relative):
        pass

    def top(self, k):
        return (torch.tensor(self.tokens)[:, None],) * 2


class HashRunner:
    ops, device, has_pool, short_length = SimpleNamespace(step_rows=512), torch.device("cpu"), True, None
    decoder = DECODER

    def __init__(self, most_rows, snapshots):
        self.snapshots = [None] * snapshots
        self.kv, self.most_rows = {}, most_rows  # by slot: the hash before its row, and after

    def run(self, batch, previous):
        if len(batch) > self.most_rows:
            raise torch.OutOfMemoryError
        table, (tokens, positions, slots, starts, _, _) = (it.tolist() for it in batch.pack(len(batch)))
        for row, output in batch.fed:
            tokens[row] = previous.tokens[output]
        written = [slot for slot in slots if slot >= 0]
        assert len(set(written)) == len(written)
        steps = []
        for token, position, slot, start in zip(tokens, positions, slots, starts, strict=True):
            state = 0
            for earlier in table[start : start + position]:
                assert self.kv[earlier][0] == state
                state = self.kv[earlier][1]
            steps.append((state, hash((state, max(token, VECTOR)))))
            self.kv[slot] = steps[-1]
            assert self.kv[table[start + position]] == steps[-1]
        if self.snapshots:
            self.walk(pack_walks(batch.walks).tolist(), steps)
        return HashStep([steps[row][1] % VOCABULARY for row in batch.outputs], len(batch))

    def walk(self, words, steps):
        """Groups run side by side, so none may touch a snapshot that another saves."""
        spans = pairwise(words[1 : words[0] + 2])
        groups = [list(read_walks([1, 3, 3 + end - start, *words[start:end]])) for start, end in spans]
        savers = {save: number for number, group in enumerate(groups) for _, save, _ in group if save != NONE}
        assert {row for group in groups for *_, rows in group for row in rows} == set(range(len(steps)))
        for number, group in enumerate(groups):
            for load, save, rows in group:
                assert savers.get(load, number) == savers.get(save, number) == number
                state = 0 if load == NONE else self.snapshots[load]
                for row in rows:
                    assert state == steps[row][0]
                    state = steps[row][1]
                if save != NONE:
                    self.snapshots[save] = state


class RandomDrafts:
    """Offers each answer its true next tokens, beside a wrong one, half of the time."""

    drafter = SimpleNamespace(alternatives=1, follow=lambda batch, step: None)
    can_draft_ahead = False

    def __init__(self, draws):
        self.draws = draws

    def should_draft(self, *state):
        return self.draws.random() < 0.5

    def draft(self, depths):
        answers = {it: answer(it.prompt.token_ids() + it.token_ids, min(depth, 3)) for it, depth in depths.items()}
        return {it: Tree.of([*enumerate(true, -1), (-1, true[0] + 1)]) for it, true in answers.items()}

    def launched(self, *state):
        pass

    settle = launched


def run_forest(seed, with_states):
    draws = random.Random(seed)
    size = draws.randint(12, 48)
    cache = SlotAllocator(size, size // draws.choice([1, 2, 3, 12]) if with_states else 0)
    drafts, snapshots = (
        RandomDrafts(draws) if draws.random() < 0.3 else None,
        cache.snapshots.size if with_states else 0,
    )
    scheduler = Scheduler(HashRunner(draws.choice([4, 512, 512, 512]), snapshots), cache, drafts, Timeline())
    scheduler.max_rows, scheduler.read_late = draws.choice([3, 16, 512]), draws.random() < 0.5
    contexts, outcomes, expected = [Context(cache, [])], {}, {}

    def fork():
        parent = draws.choice(contexts)
        kept = parent.cut(min(draws.choice([min(len(parent), 1), draws.randint(0, len(parent))]), size // 2))
        contexts.append(Context(cache, [draws.randrange(1, 9) for _ in range(draws.randint(1, size // 3))], kept))

    def submit():
        if draws.random() < 0.3:
            fork()
        context = draws.choice([it for it in contexts if 0 < len(it) < size])
        prompt, room, kind = context.token_ids(), size - len(context), draws.random()
        if kind < 0.7:
            count = draws.choice([room, draws.randint(1, room)])
            stops = frozenset([0])
            decoding = Decoding(count, stops, Sampling(), keep_context=draws.random() < 0.5)
            request, right = Generate(context, decoding, CHECKPOINT, None), answer(prompt, count)
        elif kind < 0.9:
            count, rows = draws.randint(1, 4), draws.randint(1, room)
            request = Score(context, Candidates(torch.zeros(count, rows, 1)), 1, False, False)
            right = [state % VOCABULARY for state in hashes(prompt + [VECTOR] * rows)[-rows:]] * count
        else:
            request, right = Prefill(context), None
        expected[request] = right

        def done(outcome):
            if getattr(outcome, "context", None):
                contexts.append(outcome.context)
            tokens = outcome.top_ids.flatten().tolist() if isinstance(request, Score) else outcome
            outcomes[request] = getattr(tokens, "token_ids", tokens)

        request.on_done = done
        scheduler.submit(request)

    for _ in range(3):
        fork()
    late = draws.randint(0, 3)
    for _ in range(draws.randint(2, 4)):
        submit()
    for _ in range(40 * size):
        if late and (not scheduler.busy or draws.random() < 0.1):
            late -= 1
            submit()
        if draws.random() < 0.01 and (request := draws.choice(list(expected))) not in outcomes:
            scheduler.cancel(request)
            outcomes[request] = expected[request]
        if not (scheduler.busy or late):
            break
        scheduler.step()
    assert not scheduler.busy, f"forest {seed} does not finish"
    assert outcomes == expected, seed
    cache.evict_all()
    assert sorted(cache.take(size)) == list(range(size)), seed
    assert not with_states or not (cache.snapshots.by_slot or cache.snapshots.pins), seed
    assert not with_states or {cache.snapshots.take() for _ in range(snapshots)} == set(range(snapshots)), seed


@pytest.mark.parametrize("growth", [0, 4, 96])
@pytest.mark.parametrize("with_states", [False, True])
@pytest.mark.parametrize("seeds", [range(200), range(200, 1000)], ids=["first", "more"])
def test_every_forest_finishes_with_the_right_tokens_and_an_empty_pool(seeds, growth, with_states, monkeypatch):
    monkeypatch.setattr("latentfuse.runtime.kv.snapshots.INTERVAL", 7)
    monkeypatch.setattr("latentfuse.runtime.schedule.generate.GROWTH", growth)
    for seed in seeds:
        run_forest(1000 * growth + seed, with_states)
