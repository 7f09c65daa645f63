"""Steps that the device drafts while the one before is unread. With no GPU, its kernels run in Triton's interpreter."""

import numpy as np
import pytest
import tiny
import torch

from latentfuse.runtime import engine as engine_module
from latentfuse.runtime.execute.step import Mark, Step

ahead = pytest.importorskip("latentfuse.runtime.speculate.ahead")
PROMPTS = [tiny.ids(9), tiny.vectors(5, 64)]


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    make = engine_module.make_speculator
    monkeypatch.setattr(engine_module, "make_speculator", lambda *given: make(*given[:-1], True))
    draft = ahead.DeviceDrafter.draft  # the interpreter is slow, so search no further than the rows go
    monkeypatch.setattr(ahead.DeviceDrafter, "draft", lambda *given: draft(*given[:4], given[3], given[5]))


def drafting(model=None, most_rows=None, **options):
    """An engine, and a list that gains whether each of its steps was drafted ahead."""
    engine, steps = tiny.draft_freely(tiny.engine(model, **options)), []
    scheduler, run = engine.scheduler, engine.scheduler.runner.run
    scheduler.read_late, scheduler.max_rows = True, most_rows or scheduler.max_rows
    scheduler.runner.run = lambda batch, last=None: steps.append(batch.ahead) or run(batch, last)
    return engine, steps


def prime(engine, prompts, count, **decoding):
    """Teach it these answers, among wrong ones, with the host's search, which is quicker than the interpreter."""
    engine.scheduler.read_late = False
    for options in ({"temperature": 0.5, "seed": 7}, decoding):
        engine.generate(prompts, count, **{"stop_ids": [], **options})
    engine.scheduler.read_late = True


def test_output_is_unchanged_and_a_step_is_launched_before_the_last_is_read(monkeypatch):
    def answers(engine):
        """One is greedy and one is sampled."""
        asked = [(prompt, {"temperature": heat, "key": 5}) for prompt, heat in zip(PROMPTS, (0, 0.9), strict=True)]
        outputs = engine.run(
            lambda it: it.gather(it.generate(p, max_new_tokens=30, stop_ids=[], **how) for p, how in asked)
        )
        return [it.token_ids for it in outputs]

    model = tiny.model("gemma3_text")
    (engine, steps), unread_at_launch = drafting(model, most_rows=10), []
    prime(engine, PROMPTS, 30)
    engine.scheduler.read_late = False
    assert answers(engine) == (plain := answers(tiny.engine(model, speculate=False)))
    engine.scheduler.read_late = True
    pick, picked = Step.pick, []

    def watched(step, *given):
        unread_at_launch.append(bool(picked) and "picks" not in vars(picked[-1]))
        picked.append(step)
        pick(step, *given)

    monkeypatch.setattr(Step, "pick", watched)
    steps.clear()
    assert answers(engine) == plain
    assert sum(steps) >= 4 and len(steps) < 20 and unread_at_launch == steps
    assert engine.kv_tokens_used == 0


def test_a_stop_inside_a_tree_leaves_a_context_that_can_go_on():
    (engine, steps), sampled = drafting(most_rows=8), {"temperature": 0.7}
    prime(engine, PROMPTS, 20, **sampled)
    [whole, other] = (it.token_ids for it in tiny.engine(speculate=False).generate(PROMPTS, 20, stop_ids=[], **sampled))
    stop = next(token for token in whole[5:] if whole.index(token) >= 5 and token not in other)
    steps.clear()
    stopped, going_on = engine.generate(PROMPTS, 20, stop_ids=[stop], keep_context=True, **sampled)
    count = whole.index(stop) + 1
    assert stopped.token_ids == whole[:count] and going_on.token_ids == other and sum(steps) >= 3
    engine.scheduler.read_late = False
    assert engine.generate([stopped.context], 5, stop_ids=[])[0].token_ids == tiny.greedy(
        tiny.model(), PROMPTS[0] + whole[:count], 5, stop_ids=()
    )
    del stopped, going_on
    assert engine.kv_tokens_used == 0


def test_the_device_finds_the_tree_that_the_host_would(monkeypatch):
    """The prompt has numbers, so that n-grams with masked digits take part."""
    engine, _ = drafting()
    prompt = engine.chat.encode("a=12; b=345; a=6; b=78; a=9; b=1; a=")
    engine.warm_up()
    prime(engine, [prompt], 30)
    speculator, draft, compared = engine.scheduler.speculator, ahead.DeviceDrafter.draft, []

    def both(self, unread, step, *given):
        [(generation, part)], [tree] = unread.items(), draft(self, unread, step, *given)
        earlier, node, tokens = part.tree.read(), -1, list(generation.token_ids)
        while node is not None:
            generation.token_ids.append(int(step.tokens[part.root_output + 1 + node]))
            node = earlier.child(node, generation.token_ids[-1])
        expected = list(speculator.drafter.propose(generation, 15, 0.03))[:6]
        generation.token_ids[:] = tokens
        Mark(engine.device).wait()
        compared.append((tree.read().tokens[0] == expected[0][2][0], tree.trees.chances[0, : len(expected)], expected))
        return [tree]

    monkeypatch.setattr(ahead.DeviceDrafter, "draft", both)
    engine.scheduler.max_rows = 7
    engine.generate([prompt], 24, stop_ids=[])
    assert len(compared) >= 3
    for same_first, chances, expected in compared:  # the host leaves out a source with under 2% of the votes
        assert same_first and np.allclose(chances, [it[0] for it in expected], atol=0.03)


def test_a_heads_block_is_filled_in_on_the_device(tmp_path):
    import test_draft_head as heads

    model, prompts = tiny.model("qwen3", num_hidden_layers=4), [tiny.ids(9), tiny.ids(12, seed=1)]
    head = heads.saved_head(tmp_path, **heads.HEADS["a causal sliding layer"])
    engine, steps = drafting(model, most_rows=12, drafter=tmp_path)
    answers = [it.token_ids for it in tiny.engine(model, speculate=False).generate(prompts, 20, stop_ids=[])]
    runner, errors = engine.scheduler.speculator.drafter.model.runner, []
    run = runner.run

    def checked_and_made_right(batch):
        step = run(batch)
        positions = step.layout.positions[: len(batch) : 6].tolist()
        running = [prompts.index(it.prompt.token_ids()) for it in engine.scheduler.running]
        for index, position, logits in zip(running, positions, step.logits.split(5), strict=False):
            text = prompts[index] + answers[index]
            if batch.complete:
                expected = heads.expected_logits(head, model, tiny.embed(model, text[: position + 1]))
                errors.append(tiny.error(logits, expected))
            for depth, token in enumerate(text[position + 1 :][:5]):
                logits[depth, token] = 12.0
        return step

    runner.run = checked_and_made_right
    assert [it.token_ids for it in engine.generate(prompts, 20, stop_ids=[])] == answers
    assert len(errors) >= 4 and max(errors) < 1e-4 and len(steps) <= 8


@pytest.mark.skipif(tiny.DEVICE == "cuda", reason="the other tests then run the GPU's attention")
def test_the_plan_for_the_farthest_positions_serves_the_true_ones(monkeypatch):
    """On the GPU's ops, where a tree crosses from one chunk of keys to the next, and a window leaves the first."""
    from latentfuse_kernels import gpu

    model, prompt = tiny.model("mistral", num_hidden_layers=1, num_key_value_heads=1, sliding_window=6), tiny.ids(28)
    engine, steps = drafting(model)
    prime(engine, [prompt], 20)
    ops = gpu.GpuOps(torch.device("cpu"), target=gpu.Target(80, 1, 1 << 17))
    runner = engine.scheduler.runner
    monkeypatch.setattr(runner.ops, "plan", ops.plan)
    monkeypatch.setattr(runner.ops, "attention", ops.attention)
    runner.graph_rows, context = 0, engine.prefill(prompt)
    engine.scheduler.max_rows = 4
    steps.clear()
    assert engine.generate([context], 20, stop_ids=[])[0].token_ids == tiny.greedy(model, prompt, 20, stop_ids=())
    assert 3 <= sum(steps) < len(steps) < 12
