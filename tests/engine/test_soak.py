"""Mixed requests, with failures and cancellations, in a tight pool. LATENTFUSE_SOAK=10000 sets their number."""

import gc
import os
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest
import tiny
import torch

from latentfuse import Feedback, Question
from latentfuse.methods import LTPO, CoT, LTPOGradient, LTPOGroup

REQUESTS, ROUND = int(os.environ.get("LATENTFUSE_SOAK", 1500)), 25
METHODS = CoT(), LTPO(tokens=2, steps=2), LTPOGroup(tokens=2, steps=1, group=2), LTPOGradient(tokens=2, steps=1)


def fail(*_):
    raise ZeroDivisionError


def interrupt(*_):
    raise KeyboardInterrupt


async def request(model, random, contexts):
    count, rows = int(random.integers(1, 12)), torch.from_numpy(random.normal(0, 0.1, (random.integers(1, 4), 3, 64)))
    parent = contexts[random.integers(len(contexts))]
    prompt = model.context(parent.cut(min(len(parent), 30)), random.integers(4, 260, random.integers(1, 20)))

    def generate(*parts, **options):
        return model.generate(prompt, *parts, **{"max_new_tokens": count, **options})

    kind = random.integers(12)
    if kind < 4:
        failing = [
            lambda: generate(max_new_tokens=999),
            lambda: generate(process=fail),
            lambda: model.gradient(prompt, rows, fail),
            lambda: model.gather([generate(max_new_tokens=40), model.score(prompt, rows), generate(process=fail)]),
        ]
        with pytest.raises((ValueError, ZeroDivisionError)):
            await failing[kind]()
    elif kind == 4:
        contexts[random.integers(len(contexts))] = await model.prefill(prompt, rows[0], hidden_states=True)
    elif kind == 5:
        contexts[random.integers(len(contexts))] = (await generate(keep_context=True, hidden_states=2)).context
    elif kind == 6:
        assert (await model.score(prompt, rows, logits=True)).confidence.isfinite().all()
    elif kind == 7:
        assert (await model.gradient(prompt, rows))[1].isfinite().all()
    else:
        sampled, fed = {"temperature": 1.0, "top_p": 0.9, "key": count}, {"feedback": Feedback("soft", 2)}
        output = await generate(*rows[: kind % 2], **[{}, {}, sampled, fed][kind - 8])
        assert output.finish_reason == "stop" or len(output.token_ids) == count


def one_round(engine, number, contexts):
    """20 requests side by side and 5 questions. Now and then, Ctrl-C or an abandoned stream cuts them short."""
    random = np.random.default_rng(number)

    def requests(model):
        stop = [model.generate(tiny.ids(60), max_new_tokens=1, process=interrupt)] if number % 7 == 3 else []
        return model.gather([*(request(model, random, contexts) for _ in range(ROUND - 5)), *stop])

    with suppress(KeyboardInterrupt):
        engine.run(requests)
    questions = [Question(f"{number + i}?", instruction="", max_new_tokens=2 + 2 * i) for i in range(5)]
    with closing(engine.stream(questions, METHODS[number % 4], keep_drafts=number % 5 > 0)) as stream:
        for _, (_, outcome) in zip(range(2 if number % 3 == 0 else 5), stream, strict=False):
            assert not isinstance(outcome, Exception)


def in_use(engine):
    engine.forget_drafts()
    gc.collect()
    held = torch.cuda.memory_allocated() if tiny.DEVICE == "cuda" else psutil.Process().memory_info().rss
    return np.array([held, len(gc.get_objects())])


@pytest.mark.filterwarnings("ignore:coroutine.*never awaited")
def test_memory_stays_flat_and_the_pool_ends_empty():
    engine, rounds = tiny.draft_freely(tiny.engine(kv_tokens=160)), REQUESTS // ROUND
    contexts, marks = [engine.prefill(tiny.ids(8, seed)) for seed in range(4)], []
    for number in range(rounds):
        engine.scheduler.read_late = number % 2 == 1
        one_round(engine, number, contexts)
        if (number + 1) % (rounds // 2) == 0:
            engine.scheduler.runner._graphs.clear()  # a cache of bounded size, which a short soak would not fill
            marks.append(in_use(engine))
    print(f"bytes and objects in use after {REQUESTS // 2:,} and {REQUESTS:,} requests: {marks}")
    assert (marks[1] - marks[0] < [8 << 20, 500]).all()
    contexts.clear()
    gc.collect()
    assert engine.kv_tokens_used == 0 and not engine.scheduler.busy
    assert sorted(engine.scheduler.allocator.take(160)) == list(range(160))
