"""Counts of positions and FLOPs, against torch's own counter; and the latents that a solution keeps."""

import pytest
import tiny
import torch
from torch.utils.flop_counter import FlopCounterMode

from latentfuse import Compute, Feedback, Question, Solution, Tap
from latentfuse.methods import (
    LTPO,
    METHODS,
    CoT,
    LatentEvolve,
    LatentSeek,
    LTPOGradient,
    SelfConsistency,
    SelfRefine,
    SoftThinking,
)
from latentfuse.methods.latentevolve.weaver import Weaver
from latentfuse.methods.thoughts import thought_turns


def compute_of(engine, work):
    async def job(model):
        await work(model)
        return model.account.compute

    return engine.run(job)


def products(action):
    """The FLOPs of torch's products with weights. Attention's own are of another op."""
    with FlopCounterMode(display=False) as counter:
        action()
    counts = counter.get_flop_counts()["Global"]
    return sum(count for op, count in counts.items() if op in (torch.ops.aten.mm, torch.ops.aten.addmm))


def attention(config, positions):
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    windows = [kind == "sliding_attention" and getattr(config, "sliding_window", None) for kind in kinds]
    width = config.num_attention_heads * (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    return sum(4 * width * min(at + 1, window or at + 1) for window in windows for at in positions)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "qwen3_moe"])
def test_a_forward_pass_costs_what_torch_counts(family):
    reference, rows = tiny.model(family), tiny.vectors(1, 12, 64)
    if family == "qwen3_moe":
        reference.set_experts_implementation("eager")
    flops = products(lambda: reference(inputs_embeds=rows)) + attention(reference.config, range(12))
    assert compute_of(tiny.engine(tiny.model(family)), lambda model: model.score([], rows)) == Compute(12, 0, flops)


def test_a_backward_pass_costs_what_torch_counts():
    reference, engine, rows = tiny.model(), tiny.engine(), tiny.vectors(2, 5, 64)
    loss = reference(inputs_embeds=rows.clone().requires_grad_()).logits.sum()
    backward = Compute(0, 10, products(loss.backward) + 2 * 2 * attention(reference.config, range(5)))
    forward = compute_of(engine, lambda model: model.score([], rows))

    async def with_autograd(model):
        (await model.score([], rows.clone().requires_grad_())).confidence.sum().backward()

    assert compute_of(engine, lambda model: model.gradient([], rows)) == forward + backward
    assert compute_of(engine, with_autograd) == forward + backward
    tap = Tap.add("final", torch.zeros(64))
    at_the_head = compute_of(engine, lambda model: model.gradient([], rows, taps=tap, of=tap))
    assert at_the_head == forward + Compute(0, 10, 10 * 2 * 64 * tiny.VOCABULARY)


def test_a_prompt_counts_once_however_many_samples_share_it():
    engine, question = tiny.engine(), Question("Why?", max_new_tokens=6)
    prompt = engine.chat.ask(question)
    [solution] = engine.solve(question, SelfConsistency(samples=4))
    assert solution.compute.forward_positions == len(prompt) + sum(len(it.token_ids) - 1 for it in solution.samples)
    shared = compute_of(engine, lambda model: model.prefill(prompt)).flops
    assert solution.compute.flops == shared + sum(it.flops for it in solution.samples)


def test_a_growing_context_counts_each_position_once():
    async def work(model):
        first = await model.generate(tiny.ids(9), max_new_tokens=4, stop_ids=(), keep_context=True)
        await model.generate(first.context, tiny.ids(3), max_new_tokens=5, stop_ids=(), feedback=Feedback("hidden", 2))

    assert compute_of(tiny.engine(), work).forward_positions == 9 + 4 + 3 + 2 + 5 - 1


@pytest.mark.parametrize(
    "method",
    [CoT(), LTPOGradient(steps=2), LatentSeek(steps=1), SelfRefine(critique_tokens=9)],
    ids=lambda it: type(it).__name__,
)
def test_drafts_and_a_short_pool_are_the_engine_s_cost(method):
    questions = [Question("Why? " * n, max_new_tokens=30) for n in range(1, 5)]
    alone = tiny.engine(speculate=False).solve(questions, method, concurrency=1)
    crowded = tiny.draft_freely(tiny.engine(kv_tokens=520)).solve(questions, method)
    assert [it.compute for it in alone] == [it.compute for it in crowded]
    assert sum(it.engine_positions for it in crowded) > sum(it.engine_positions for it in alone)


def test_the_judge_is_counted():
    engine = tiny.engine()
    plain, judged, outside = (
        engine.solve("Why?", it, max_new_tokens=10)[0].compute
        for it in (CoT(), LatentSeek(steps=0), LatentSeek(steps=0, judge=lambda question, answer: 1.0))
    )
    assert outside == plain and judged.forward_positions > plain.forward_positions + 4 * len("Reply Yes or No.")


def test_kept_latents_are_those_that_were_answered_from():
    engine, reference, question = tiny.engine(), tiny.model(), Question("Why?", max_new_tokens=6)
    assert engine.solve(question, LTPO(steps=2))[0].latents == {}
    [solution] = engine.solve(question, LTPO(steps=2, tokens=3), keep_latents=True)
    head, tail = (tiny.embed(reference, it) for it in engine.chat.pieces(thought_turns(question, engine.chat)))
    assert solution.token_ids == tiny.greedy(reference, torch.cat([head, solution.latents["inputs"], tail]), 6)
    assert [row[0][0] for row in engine.nearest_tokens(solution.latents["start"])] == ["_"] * 3
    assert engine.solve(question, SoftThinking(steps=4), keep_latents=True)[0].latents["inputs"].shape == (4, 64)

    class Steered:
        async def solve(self, question, model):
            taps = Tap.add(1, torch.ones(64)), Tap.add("final", torch.zeros(64))
            return Solution(await model.generate("Go", max_new_tokens=2, taps=taps))

    latents = engine.solve(question, Steered(), keep_latents=True)[0].latents
    assert {name: it.tolist() for name, it in latents.items()} == {"layer_1_tap": [[1] * 64], "final_tap": [[0] * 64]}


def test_the_lens_and_the_nearest_tokens():
    engine, reference, vectors = tiny.engine(), tiny.model(), tiny.vectors(3, 64)
    table = reference.get_input_embeddings().weight[:260]
    for found, scores in (
        (engine.logit_lens(vectors, 4), reference.lm_head(reference.model.norm(vectors)).softmax(1)),
        (engine.logit_lens(vectors, 4, norm=False), reference.lm_head(vectors).softmax(1)),
        (engine.nearest_tokens(vectors, 4), torch.cosine_similarity(vectors[:, None], table[None], dim=2)),
    ):
        values, ids = scores.topk(4)
        assert [[text for text, _ in row] for row in found] == [
            list(map(engine.chat.token_text, it)) for it in ids.tolist()
        ]
        assert tiny.error(torch.tensor([[value for _, value in row] for row in found]), values) < 1e-4
    assert list(map(engine.chat.token_text, [2, *engine.chat.encode("a "), 270])) == ["<|end|>", "a", " ", "<270>"]
    with pytest.raises(ValueError, match=r"\[\.\.\., 64\], not \[3, 5\]"):
        engine.nearest_tokens(vectors[:, :5])


@pytest.mark.parametrize(
    ("name", "key", "rows"), [("latentmas", "inputs", 6), ("slot", "final_tap", 1), ("swireasoning", "inputs", None)]
)
def test_methods_with_no_code_for_it_keep_their_latents(name, key, rows):
    method, question = METHODS[name](**({"steps": 2} if rows else {"window": 2})), Question("Why?", max_new_tokens=12)
    [plain] = tiny.engine(speculate=False).solve(question, method)
    [kept] = tiny.draft_freely(tiny.engine()).solve(question, method, keep_latents=True)
    assert (kept.token_ids, kept.compute) == (plain.token_ids, plain.compute)
    assert kept.latents[key].shape == (rows or kept.trace["soft_steps"], 64)


def test_the_weaver_is_counted_by_day_and_the_night_once(tiny_checkpoint, tmp_path):
    """Openings of three tokens fill the cap, so all questions cost the same apart from the weaver."""
    shape = {"latents": 3, "rounds": 1, "rollouts": 2, "day": False, "period": 5, "threshold": 0, "night_epochs": 2}
    method = LatentEvolve(**shape, latent="state", judge=lambda question, answer: 1.0, weaver=tiny_checkpoint)
    questions = [f"What is {n}?" for n in range(7)]
    *_, before, first, later = (
        it.compute for it in tiny.engine().solve(questions, method.learning(tmp_path), max_new_tokens=3)
    )
    weaver = Weaver.load(tmp_path / "weaver-00000005")
    assert later.forward_positions - before.forward_positions == 4
    assert later.flops - before.flops == pytest.approx(products(lambda: weaver(tiny.vectors(1, 3, 64))), rel=0.03)
    # Four episodes train twice. They are measured once, and the one that is held out twice.
    assert (first.backward_positions, later.backward_positions) == (4 * 2 * 4, 0)
    assert first.forward_positions - later.forward_positions == (4 * 2 + 4 + 2) * 4
