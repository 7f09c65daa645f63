"""Drafts change the count of steps, and nothing else."""

import random

import pytest
import tiny
import torch

from latentfuse import Question
from latentfuse.methods import LTPO, CoT
from latentfuse.runtime.speculate.costs import StepCosts
from latentfuse.runtime.speculate.ngrams import Index
from latentfuse.runtime.speculate.policy import Speculator
from latentfuse.runtime.speculate.tree import Tree

PROMPTS = [tiny.ids(9), tiny.vectors(5, 64), tiny.ids(126, seed=3)]


def primed(source=None, **decoding):
    """An engine whose drafts know the answers, among wrong ones from other seeds."""
    engine = tiny.draft_freely(tiny.engine(source))
    for options in ({"temperature": 0.5, "seed": 7}, decoding):
        engine.generate(PROMPTS, 40, **{"stop_ids": [], **options})
    return engine


@pytest.mark.parametrize("family", [it for it in ("llama", "gemma3_text", "qwen3_5_text") if it in tiny.FAMILIES])
@pytest.mark.parametrize("decoding", [{}, {"temperature": 0.9, "top_p": 0.9}], ids=["greedy", "sampled"])
def test_output_is_unchanged(family, decoding):
    options = {"stop_ids": [], "hidden_states": 30, **decoding}
    drafted = primed(tiny.model(family), **decoding).generate(PROMPTS, 40, **options)
    plain = tiny.engine(tiny.model(family), speculate=False).generate(PROMPTS, 40, **options)
    for fast, slow in zip(drafted, plain, strict=True):
        assert fast.token_ids == slow.token_ids
        assert tiny.error(fast.hidden_states, slow.hidden_states) < 1e-5
        assert fast.steps < 25 and slow.steps == 40


@pytest.mark.parametrize("decoding", [{}, {"temperature": 0.9}], ids=["greedy", "sampled"])
def test_a_stop_token_or_the_cap_inside_a_draft(decoding):
    engine = primed(**decoding)
    [whole] = tiny.engine(speculate=False).generate(PROMPTS[:1], 40, stop_ids=[], **decoding)
    for end in range(5, 14):
        [capped] = engine.generate(PROMPTS[:1], end, stop_ids=[], **decoding)
        [stopped] = engine.generate(PROMPTS[:1], 40, stop_ids=[whole.token_ids[end]], **decoding)
        assert (capped.token_ids, capped.finish_reason) == (whole.token_ids[:end], "length")
        assert stopped.token_ids == whole.token_ids[: whole.token_ids.index(whole.token_ids[end]) + 1]
        assert capped.steps < end and stopped.finish_reason == "stop"
    assert engine.kv_tokens_used == 0


def test_each_run_starts_with_no_drafts():
    engine, questions = tiny.draft_freely(tiny.engine()), [Question("Why?", max_new_tokens=40)]
    first, second = (engine.solve(questions, CoT())[0].output.steps for _ in "ab")
    [(_, continued)] = engine.stream(questions, CoT(), keep_drafts=True)
    assert continued.output.steps < first == second


def verified_rows(engine, prompts, cost, **decoding):
    """The rows of each step, on a machine where a step takes `cost(rows)` seconds."""
    costs, rows = engine.scheduler.speculator.costs, []
    record = costs.record
    costs.record = lambda count, _: (rows.append(count), record(count, cost(count)))
    engine.generate(prompts, 200, stop_ids=[], **decoding)
    return rows


def test_drafts_fade_out_as_rows_become_dear():
    def cost(rows):
        return 100.0 * max(rows, 12)

    few, many = tiny.engine(batch_invariant=True), tiny.engine(kv_tokens=8192, batch_invariant=True)
    for engine in (few, many):
        tiny.draft_freely(engine).generate(PROMPTS[:1], 200, stop_ids=[])
        engine.scheduler.speculator = Speculator(engine.scheduler.speculator.drafter, engine.checkpoint.ops)
    assert len(verified_rows(few, PROMPTS[:1], cost)) < 50
    assert sum(map(cost, verified_rows(many, PROMPTS[:1] * 32, cost))) < 1.03 * 200 * cost(32)


def test_text_that_does_not_repeat_costs_under_three_percent():
    def cost(rows):
        return 100.0 * (4 + rows)

    engine = tiny.engine(batch_invariant=True)
    tiny.draft_freely(engine).generate(PROMPTS[:1], 200, stop_ids=[], temperature=50.0, seed=1)  # drafts that mislead
    engine.scheduler.speculator = Speculator(engine.scheduler.speculator.drafter, engine.checkpoint.ops)
    rows = verified_rows(engine, PROMPTS[:1], cost, temperature=50.0)
    assert max(rows) > 1
    assert sum(map(cost, rows)) < 1.03 * 200 * cost(1)


def test_step_costs_interpolate_and_forget():
    costs = StepCosts(lambda rows: rows)
    for rows, seconds in [(1, 1.0), (9, 3.0), (5, 50.0)]:
        costs.record(rows, seconds)
    assert (costs(3), costs(5)) == (1.5, 2.0)  # five rows cannot lie above the line from one to nine
    for _ in range(300):
        costs.record(1, 1.0)
    assert costs(9) < 3.0


def test_one_slow_step_does_not_hide_the_sizes_around_it():
    costs = StepCosts(lambda rows: rows)
    for rows, seconds in [(1, 40.0), (6, 45.0), (9, 72.0), (16, 55.0), (24, 80.0)]:
        costs.record(rows, seconds)
    assert (costs(9), costs(20)) == (48.0, 67.5)


def test_the_index_is_bounded():
    index = Index(100)
    for key in range(1000):
        index.add(key, {key: 1.0})
        index.add(-1, {key: 1.0})
    assert len(index) <= 100 and len(index.new[-1]) <= 8


def test_a_tree_is_laid_out_in_branches():
    tree = Tree.of([(-1, 10), (-1, 20), (0, 11), (1, 21), (0, 12), (2, 13)])
    assert (tree.tokens, tree.depths) == ([10, 11, 13, 12, 20, 21], [1, 2, 3, 2, 1, 2])
    assert (tree.branches(), tree.path(3), tree.child(0, 12), tree.child(-1, 11)) == (
        [(0, 2), (3, 3), (4, 5)],
        [0, 3],
        3,
        None,
    )


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_bf16_is_bit_identical_whatever_the_neighbours_drafts_or_evictions(family, monkeypatch):
    monkeypatch.setattr("latentfuse.runtime.schedule.generate.GROWTH", 0)  # so that answers are preempted
    model = tiny.model(family, hidden_size=1024, intermediate_size=1536).bfloat16()
    questions = [f"Question {'x' * 40 * index}?" for index in range(4)]

    def run(questions, max_rows=4096, **options):
        engine = tiny.engine(model, batch_invariant=True, **options)
        engine.scheduler.max_rows = max_rows
        if options.get("speculate", True):
            tiny.draft_freely(engine)
        solutions = engine.solve(questions, LTPO(steps=2), max_new_tokens=24)
        outputs = engine.generate(questions * 2, 40, hidden_states=40, stop_ids=[])[: len(questions)]
        return [
            (s.trace, s.token_ids, o.hidden_states.view(torch.int32).tolist())
            for s, o in zip(solutions, outputs, strict=True)
        ]

    alone = [run([question], speculate=False)[0] for question in questions]
    assert run(questions) == alone
    assert run(questions[::-1], kv_tokens=340, max_rows=37, enforce_eager=True) == alone[::-1]


def test_a_stall_does_not_end_drafting():
    engine = tiny.engine()
    tiny.draft_freely(engine).generate(PROMPTS[:1], 200, stop_ids=[])
    engine.scheduler.speculator._spent = 1e9
    assert engine.generate(PROMPTS[:1], 200, stop_ids=[])[0].steps < 130


@pytest.mark.parametrize("decoding", [{}, {"temperature": 0.9}], ids=["greedy", "sampled"])
def test_a_hook_is_called_once_a_token_and_never_for_a_rejected_draft(decoding):
    engine, seen = primed(**decoding), []

    def end_at_the_thirtieth(tokens, logits):
        seen.append(tokens)
        logits[2] = 1e4 if len(seen) == 30 else -1e4

    [output] = engine.generate(PROMPTS[:1], 40, process=end_at_the_thirtieth, **decoding)
    assert (len(output.token_ids), output.finish_reason) == (30, "stop")
    assert seen == [output.token_ids[:count] for count in range(30)]
    assert output.steps < 25


def test_where_rounding_depends_on_a_step_s_size_no_clock_sizes_it(monkeypatch):
    def steps(seed):
        noise, now = random.Random(seed), [0.0]
        monkeypatch.setattr("time.perf_counter", lambda: now.append(now.pop() + noise.random() ** 8) or now[0])
        engine, rows = tiny.engine(), []
        engine.checkpoint.ops.invariant_rows = 24
        engine.scheduler.speculator, run = (
            Speculator(engine.scheduler.speculator.drafter, engine.checkpoint.ops),
            engine.scheduler.runner.run,
        )
        engine.scheduler.runner.run = lambda batch, last: rows.append((len(batch), batch.drafted)) or run(batch, last)
        for _ in range(2):
            engine.generate([tiny.ids(9, seed) for seed in range(8)], 60, stop_ids=[])
        return rows

    first = steps(0)
    assert first == steps(1)
    assert max(rows for rows, drafted in first if drafted) == 24
