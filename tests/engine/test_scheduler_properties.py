"""The scheduler and the allocator with no model: random forests of contexts, in pools that barely hold them.

A slot's "KV" is a hash of the tokens up to its position. Every row checks all the slots that it attends to, and its
next token follows from its own hash, so a slot that is lost, shared or stale shows at once.
"""

import random
from types import SimpleNamespace

import pytest
import torch

from latentfuse.runtime.execute.batch import Sampling
from latentfuse.runtime.kv.allocator import SlotAllocator
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.schedule.decoding import Decoding
from latentfuse.runtime.schedule.generate import Generate
from latentfuse.runtime.schedule.prefill import Prefill
from latentfuse.runtime.schedule.scheduler import Scheduler
from latentfuse.runtime.schedule.score import Candidates, Score
from latentfuse.runtime.speculate.tree import Tree
from latentfuse.runtime.tasks.timeline import Timeline

VOCABULARY, VECTOR = 199, -1
CHECKPOINT = SimpleNamespace(chat=SimpleNamespace(decode=lambda ids: ""))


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

    def pick(self, draws, alternatives):
        pass

    def top(self, k):
        return (torch.tensor(self.tokens)[:, None],) * 2


class HashRunner:
    ops, device, has_pool, short_length = SimpleNamespace(step_rows=512), torch.device("cpu"), True, None

    def __init__(self, most_rows):
        self.kv, self.most_rows = {}, most_rows  # by slot: the hash before its row, and after

    def run(self, batch, previous):
        if len(batch) > self.most_rows:
            raise torch.OutOfMemoryError
        table, (tokens, positions, slots, starts, _, _) = (it.tolist() for it in batch.pack(len(batch)))
        for row, output in batch.fed:
            tokens[row] = previous.tokens[output]
        assert len(set(slots)) == len(slots)
        for token, position, slot, start in zip(tokens, positions, slots, starts, strict=True):
            state = 0
            for earlier in table[start : start + position]:
                assert self.kv[earlier][0] == state
                state = self.kv[earlier][1]
            self.kv[slot] = state, hash((state, max(token, VECTOR)))
        return HashStep([self.kv[slots[row]][1] % VOCABULARY for row in batch.outputs], len(batch))


class RandomDrafts:
    """Offers each answer its true next tokens, beside a wrong one, half of the time."""

    drafter = SimpleNamespace(alternatives=1, follow=lambda batch, step: None)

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


def run_forest(seed):
    draws = random.Random(seed)
    size = draws.randint(12, 48)
    cache, drafts = SlotAllocator(size), RandomDrafts(draws) if draws.random() < 0.3 else None
    scheduler = Scheduler(HashRunner(draws.choice([4, 512, 512, 512])), cache, drafts, Timeline())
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


@pytest.mark.parametrize("growth", [0, 4, 96])
def test_every_forest_finishes_with_the_right_tokens_and_an_empty_pool(growth, monkeypatch):
    monkeypatch.setattr("latentfuse.runtime.schedule.generate.GROWTH", growth)
    for seed in range(1000):
        run_forest(1000 * growth + seed)
