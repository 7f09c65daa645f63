"""On a GPU, two layers of each published shape in bf16."""

import copy
import json
import math
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from latentfuse import Output, Solution
from latentfuse.methods import LTPO, LTPOGroup
from latentfuse.methods.thoughts import Thoughts

pytestmark = pytest.mark.gpu
SHAPES = json.loads((Path(__file__).parents[2] / "bench" / "shapes.json").read_text())
MIXED = ("gemma-3-12b-it", "Olmo-3-7B")  # with sliding and full layers


def two_layers(name):
    changes = {"layer_types": ["sliding_attention", "full_attention"]} if name in MIXED else {}
    changes |= {"no_rope_layers": [0, 1]} if name == "SmolLM3-3B" else {}
    changes |= {"layer_types": ["linear_attention", "full_attention"]} if name.startswith("Qwen3.5") else {}
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = AutoConfig.for_model(**{**SHAPES[name], "num_hidden_layers": 2, "vocab_size": 32_000, **changes})
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


@pytest.mark.parametrize("name", SHAPES)
def test_errs_at_most_twice_as_much_as_transformers(name):
    """FlashAttention on a fresh prompt and on a cached one, then graphs of several sizes."""
    model, prompt = two_layers(name), tiny.ids(2000)
    logits, hidden = tiny.forward(copy.deepcopy(model).float(), prompt)
    their_logits, their_hidden = tiny.forward(model, prompt)
    engine, context = tiny.engine(model), None
    for rows in (slice(0, 1200), slice(1200, 1800), slice(1800, 1980), slice(1980, 1999)):
        context = engine.prefill(prompt[rows], after=context, hidden_states=True)
        assert tiny.error(context.hidden_states, hidden[rows]) <= 2 * tiny.error(their_hidden[rows], hidden[rows])
    last = engine.score(context, engine.embed(prompt[-1:])[None], logits=True).logits[0, 0]
    assert tiny.error(last, logits[-1]) <= 2 * tiny.error(their_logits[-1], logits[-1])


@pytest.mark.parametrize("name", ["Qwen3-8B", "Qwen2.5-7B-Instruct", "gemma-3-12b-it", "Qwen3-30B-A3B", "Qwen3.5-9B"])
def test_a_row_is_bit_identical_in_steps_of_every_size(name):
    engine, prompt = tiny.engine(two_layers(name), batch_invariant=True), tiny.ids(2600)
    whole = engine.prefill(prompt, hidden_states=True).hidden_states
    scored = engine.score(prompt[:1], engine.embed(prompt[1:])[None]).top_logprobs[0]
    context = engine.prefill(prompt[:1])
    for count in (1, 3, 16, 17, 33, 72, 100, 129, 250, 300, 512, 700):
        rows = slice(len(context), len(context) + count)
        scores = engine.score(context, engine.embed(prompt[rows])[None])
        assert torch.equal(scores.top_logprobs[0], scored[rows.start - 1 : rows.stop - 1]), count
        context = engine.prefill(prompt[rows], after=context, hidden_states=True)
        assert torch.equal(context.hidden_states, whole[rows]), count


@pytest.mark.parametrize("method", [LTPO(), LTPOGroup()], ids=["ltpo", "ltpo-group"])
def test_an_ltpo_loop_never_waits_for_the_device(method, monkeypatch):
    engine = tiny.engine()
    [first] = engine.solve(["Why?"], method, max_new_tokens=2)  # captures the graphs
    answer, wait, modes = Thoughts.answer, torch.cuda.Event.synchronize, set()
    monkeypatch.setattr(
        torch.cuda.Event, "synchronize", lambda it: [modes.add(torch.cuda.get_sync_debug_mode()), wait(it)]
    )
    monkeypatch.setattr(Thoughts, "answer", lambda *given: [torch.cuda.set_sync_debug_mode(0), answer(*given)][1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        [second] = engine.solve(["Why?"], method, max_new_tokens=2)
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert second.trace == first.trace and modes == {0}


def test_the_pool_can_be_lent_out():
    engine = tiny.engine(kv_tokens=1 << 20)
    context, size = engine.prefill(tiny.ids(9)), engine.scheduler.runner.kv.nbytes
    [before], held = engine.generate([context], 9), torch.cuda.memory_allocated()
    with engine.pool_released():
        assert torch.cuda.memory_allocated() <= held - size
    assert engine.generate([context], 9)[0].token_ids == before.token_ids


def test_an_id_past_the_vocabulary_in_a_methods_loop_gives_nan_and_no_device_fault():
    class Careless:
        async def solve(self, question, model):
            vectors = model.embed(torch.tensor([5, 10**6], device=model.device))
            return Solution(Output([], "", "stop"), {"nan": vectors.isnan().all(1)})

    assert tiny.engine().solve(["?"], Careless())[0].trace["nan"] == [False, True]


def test_a_nan_candidate_harms_neither_its_neighbour_nor_the_prompt():
    """In a method's loop, values on a GPU are not checked."""
    prompt, candidates = tiny.ids(9), tiny.vectors(2, 2, 64)
    expected = tiny.engine().score(prompt, candidates).confidence[1]
    candidates[0, 1, 3] = torch.nan

    class Careless:
        async def solve(self, question, model):
            scores = await model.score(prompt, candidates)
            return Solution(Output([], "", "stop"), {"confidence": scores.confidence})

    spoiled, clean = tiny.engine().solve(["?"], Careless())[0].trace["confidence"]
    assert math.isnan(spoiled) and clean == pytest.approx(float(expected))
