"""A full pool, failures and interruptions."""

import json
import sys
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from latentfuse import Question, Solution
from latentfuse.methods import LTPO, CoT
from latentfuse.runtime.kv.allocator import Allocation, SlotAllocator
from latentfuse.runtime.schedule.decoding import Feedback


@pytest.fixture(params=[False, True], ids=["read at once", "read late"])
def make_engine(request):
    def make(**options):
        engine = tiny.engine(**options)
        engine.scheduler.read_late = request.param
        return engine

    return make


def test_three_fit_a_small_pool_in_turn_and_the_fourth_names_the_limit(make_engine):
    engine, prompts = make_engine(kv_tokens=64), [tiny.ids(count, seed) for seed, count in enumerate((10, 10, 10, 70))]
    *finished, refused = engine.generate(prompts, 30, stop_ids=[], return_exceptions=True)
    assert [output.token_ids for output in finished] == [tiny.greedy(tiny.model(), p, 30, ()) for p in prompts[:3]]
    assert "needs 100 KV slots but the pool has 64" in str(refused)
    assert engine.kv_tokens_used == 0


def test_vectors_evicted_in_mid_answer(make_engine, monkeypatch):
    engine, prompts = make_engine(kv_tokens=70), [tiny.vectors(6, 64, seed=seed) for seed in range(3)]
    preempt, preempted = engine.scheduler._preempt, []
    monkeypatch.setattr(engine.scheduler, "_preempt", lambda: preempted.append(preempt()))
    outputs = engine.generate(prompts, 45, stop_ids=[])
    assert preempted
    assert [output.token_ids for output in outputs] == [tiny.greedy(tiny.model(), p, 45, ()) for p in prompts]


def test_a_full_pool_computes_few_rows_twice(make_engine, monkeypatch):
    engine, prompts = make_engine(kv_tokens=600, speculate=False), [tiny.ids(8, seed) for seed in range(24)]
    run, rows = engine.scheduler.runner.run, []
    monkeypatch.setattr(engine.scheduler.runner, "run", lambda batch, last: rows.append(len(batch)) or run(batch, last))
    engine.generate(prompts, 90, stop_ids=[])
    assert sum(rows) < 1.15 * 24 * (8 + 90)
    assert max(rows[1:]) >= 6  # as many as the pool can hold to their ends


@dataclass
class Raising:
    error: BaseException

    async def solve(self, question, model):
        context = await model.prefill(question.text)
        if question.text == "bad":
            await model.gather([model.generate(context, max_new_tokens=50), self.fail(model, context)])
        return Solution(await model.generate(context, max_new_tokens=9))

    async def fail(self, model, context):
        await model.generate(context, max_new_tokens=3)
        raise self.error


@pytest.mark.parametrize("error", [ZeroDivisionError("mine"), KeyboardInterrupt("mine")])
def test_a_method_that_raises(make_engine, error):
    engine = make_engine()
    with pytest.raises(type(error), match="mine") as caught:
        engine.solve(["good", "bad"], Raising(error))
    assert engine.kv_tokens_used == 0
    [alone] = engine.solve(["good"], Raising(error))
    assert alone.token_ids == tiny.greedy(tiny.model(), tiny.tokenizer().encode("good"), 9)
    assert not isinstance(error, Exception) or caught.value.results[0].token_ids == alone.token_ids


def test_a_reward_that_raises(make_engine):
    engine = make_engine()
    with pytest.raises(ZeroDivisionError):
        engine.solve(["Why?"], LTPO(reward=lambda scores: 1 / 0))
    assert engine.kv_tokens_used == 0


@pytest.mark.parametrize("at_step", [1, 4])
def test_ctrl_c_in_mid_step(make_engine, at_step):
    engine, prompt = make_engine(), tiny.ids(12)
    kept, runner, steps = engine.prefill(prompt), engine.scheduler.runner, iter(range(1, 999))
    run = runner.run

    def interrupted(*arguments):
        if next(steps) == at_step:
            raise KeyboardInterrupt
        return run(*arguments)

    runner.run = interrupted
    with pytest.raises(KeyboardInterrupt) as caught:
        engine.generate([kept, tiny.ids(30)], 20)
    assert caught and engine.kv_tokens_used == 0
    assert engine.generate([kept], 10)[0].token_ids == tiny.greedy(tiny.model(), prompt, 10)


@pytest.mark.parametrize("slow", [CoT(), LTPO(steps=500)], ids=["in decoding", "in scoring"])
def test_an_abandoned_stream_frees_its_kv(make_engine, slow):
    class Either:
        async def solve(self, question, model):
            return await (CoT() if question.text == "a" else slow).solve(question, model)

    engine = make_engine()
    stream = engine.stream([Question("a", max_new_tokens=2), Question("b", max_new_tokens=500)], Either())
    assert next(stream)[0] == 0
    stream.close()
    assert engine.kv_tokens_used == 0


def test_a_stream_that_is_collected_in_mid_step(make_engine):
    engine, prompt = make_engine(), tiny.ids(9)
    stream = engine.stream([Question("a", max_new_tokens=2), Question("b", max_new_tokens=500)], CoT())
    next(stream)
    run = engine.scheduler.runner.run

    def collect_and_run(*step):
        used = engine.kv_tokens_used
        stream.close()
        assert engine.kv_tokens_used == used  # the step is about to write to these slots
        return run(*step)

    engine.scheduler.runner.run = collect_and_run
    assert engine.generate([prompt], 30, stop_ids=[])[0].token_ids == tiny.greedy(tiny.model(), prompt, 30, ())
    assert engine.kv_tokens_used == 0


def test_a_hook_that_calls_the_engine_fails_alone(make_engine):
    engine, prompt = make_engine(), tiny.ids(9)

    async def meddling(model):
        with pytest.raises(RuntimeError, match="cannot call the engine"):
            await model.generate(prompt, max_new_tokens=3, process=lambda *_: engine.prefill(prompt))

    _, output = engine.run(lambda model: model.gather([meddling(model), model.generate(prompt, max_new_tokens=9)]))
    assert output.token_ids == tiny.greedy(tiny.model(), prompt, 9)
    assert engine.kv_tokens_used == 0


def test_a_cancelled_future_fails_its_own_question():
    class Waiting:
        async def solve(self, question, model):
            future = Future()
            future.cancel() if question.text == "cancelled" else future.set_result(2)
            return Solution(await model.generate(question.text, max_new_tokens=await model.wait(future)))

    failed, solved = tiny.engine().solve(["cancelled", "kept"], Waiting(), return_exceptions=True)
    assert isinstance(failed, CancelledError) and len(solved.token_ids) == 2


@contextmanager
def ctrl_c_after(events):
    """Python delivers a signal as a function starts, or as a built-in one returns. Yields a counter of those."""
    counter = count(1)

    def watch(frame, event, _):
        ours = "latentfuse" in frame.f_code.co_filename and frame.f_code.co_name != "__del__"
        if ours and event in ("call", "c_return") and next(counter) == events:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        yield counter
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore:coroutine.*never awaited", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment():
    engine, prompt = tiny.engine(kv_tokens=48, speculate=False), tiny.ids(12)
    engine.scheduler.read_late = True

    async def work(model):
        calls = model.generate(kept, max_new_tokens=3, keep_context=True), model.score(prompt, tiny.vectors(2, 2, 64))
        output, scores = await model.gather(calls)
        return output.token_ids, scores.top_ids.tolist()

    kept = engine.prefill(prompt)
    engine.run(work)  # captures its steps
    expected = engine.run(work)
    with ctrl_c_after(0) as counter:
        engine.run(work)
    for events in range(1, next(counter)):
        with suppress(KeyboardInterrupt), ctrl_c_after(events):
            engine.run(work)
        assert engine.run(work) == expected, events
        engine.scheduler.allocator.evict_all()
        assert engine.kv_tokens_used == 0 and not engine.scheduler.busy, events
        engine.prefill(kept)


def test_the_profile_is_a_timeline_of_questions_and_steps(tmp_path):
    engine = tiny.engine()
    with engine.profile(tmp_path / "timeline.json"):
        [solution] = engine.solve([Question("Why?", id="q7")], LTPO(steps=3), max_new_tokens=4)
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["ph"] == "M"}
    bars = {name: [e["name"] for e in events if e["ph"] == "X" and e["tid"] == tid] for name, tid in tracks.items()}
    *scores, last = [name for name in bars["question q7"] if name != "method"]
    assert (set(scores), last) == ({"score"}, "generate") and len(scores) >= 4
    assert bars["steps"][:5] == ["score"] * 4 + ["generate"]
    assert set(engine.phase_seconds()) == {"score", "generate", "between steps"}
    assert sum(solution.phases.values()) == pytest.approx(solution.seconds)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["take", "unpin", "drop"]), st.integers(0, 12)), max_size=60))
def test_no_slot_is_ever_lost_or_held_twice(actions):
    cache, held = SlotAllocator(32), []
    for action, number in actions:
        pinned = {allocation: allocation.slots.tolist() for allocation in held if allocation.pins}
        if action == "take":
            slots = cache.take(number)
            assert (slots is None) == (number > 32 - sum(map(len, pinned.values())))
            if slots is not None:
                held.append(Allocation())
                cache.adopt(held[-1], slots)
                cache.pin(held[-1])
            assert all(allocation.slots.tolist() == slots for allocation, slots in pinned.items())
        elif held:
            allocation = held[number % len(held)]
            allocation.pins = 0
            if action == "drop":
                held.remove(allocation)
                cache.abandoned.append(allocation)
        free = cache.free
        assert sorted([*cache._stack[:free], *(slot for it in held for slot in it.slots)]) == list(range(32))


@pytest.mark.parametrize("seed", range(12))
def test_random_forks_in_a_tight_pool_equal_a_roomy_run(seed, monkeypatch):
    """Each job forks any earlier context at any point, and then scores, generates or prefills on it."""
    monkeypatch.setattr("latentfuse.runtime.schedule.generate.GROWTH", 0)  # so that answers are preempted

    async def job(model, contexts, random):
        parent = contexts[random.integers(len(contexts))]
        extra = tiny.ids(random.integers(1, 9), int(random.integers(99)))
        extra = extra if random.random() < 0.6 else tiny.vectors(len(extra), 64, seed=extra[0])
        context = model.context(parent.cut(min(random.integers(len(parent) + 1), 24)), extra)
        contexts.append(context)
        kind, count = random.integers(4), int(random.integers(1, 9))
        if kind == 0:
            return (await model.score(context, tiny.vectors(count, 3, 64))).confidence.cpu()
        if kind == 1:
            return (await model.prefill(context, tiny.ids(count), hidden_states=True)).hidden_states.cpu()
        feedback = [None, Feedback("soft", 2), Feedback("hidden", 2)][count % 3]
        options = {"temperature": float(kind - 2), "key": count, "feedback": feedback, "keep_context": True}
        first = await model.generate(context, max_new_tokens=2 * count, **options)
        return torch.tensor(first.token_ids + (await model.generate(first.context, max_new_tokens=4)).token_ids)

    async def jobs(model):
        contexts = [model.context(tiny.ids(10))]
        return await model.gather(job(model, contexts, np.random.default_rng([seed, index])) for index in range(25))

    tight = tiny.engine(kv_tokens=56 + 4 * seed)
    tight.scheduler.max_rows, tight.scheduler.read_late = [5, 16, 512][seed % 3], seed % 2 == 1
    tiny.draft_freely(tight)
    torch.testing.assert_close(tight.run(jobs), tiny.engine(speculate=False).run(jobs), atol=1e-4, rtol=1e-4)
    assert tight.kv_tokens_used == 0


def test_an_answer_and_its_short_fork_both_finish_in_a_pool_that_holds_one(make_engine):
    engine, first, more = make_engine(kv_tokens=150), tiny.ids(40), tiny.ids(35, seed=1)
    whole = engine.prefill(first)
    outputs = engine.generate([engine.prefill(more, after=whole.cut(5)), whole], 100, stop_ids=[])
    expected = [tiny.greedy(tiny.model(), prompt, 100, ()) for prompt in (first[:5] + more, first)]
    assert [output.token_ids for output in outputs] == expected
