"""With LongRoPE, a sequence that passes the original length rotates differently, all of it."""

import copy

import pytest
import tiny
import torch
from tiny import error

from latentfuse import Tap, accelerate

SHORT = 24


def model():
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": SHORT, **factors}
    return tiny.model("phi3", rope_parameters=rope, original_max_position_embeddings=SHORT, sliding_window=None)


@pytest.mark.parametrize("length", [SHORT - 1, SHORT, SHORT + 1, 60])
def test_on_either_side_of_the_original_length(length):
    engine, prompt = tiny.engine(model()), tiny.ids(length)
    logits, hidden = tiny.forward(model(), prompt)
    start = engine.prefill(prompt[:9])
    assert error(engine.prefill(prompt[9:], after=start, hidden_states=True).hidden_states, hidden[9:]) < 2e-5
    assert error(engine.score(start, [prompt[9:]], logits=True).logits[0], logits[9:]) < 2e-5
    candidates = tiny.embed(model(), prompt[-2:]).requires_grad_()
    tiny.forward(model(), torch.cat([tiny.embed(model(), prompt[:-2]), candidates]))[0][-1, 7].backward()
    _, [gradient] = engine.gradient(prompt[:-2], candidates[None].detach(), lambda scores: scores.logits[:, -1, 7])
    assert error(gradient, candidates.grad) < 1e-4


@pytest.mark.parametrize("setup", ["plain", "read late", "drafts", "tight"])
def test_answers_that_cross_it_in_shared_steps(setup):
    engine = tiny.engine(model(), kv_tokens=64 if setup == "tight" else 4096, speculate=setup == "drafts")
    engine.scheduler.read_late |= setup in ("read late", "tight")
    prompts = [tiny.ids(length, seed=length) for length in (2, 12, SHORT, SHORT + 1)]
    if setup == "drafts":
        tiny.draft_freely(engine).generate(prompts, 20, stop_ids=[])
    outputs = engine.generate(prompts, 20, stop_ids=[], keep_context=True, taps=Tap.read(0))
    assert [it.token_ids for it in outputs] == [tiny.greedy(model(), prompt, 20, ()) for prompt in prompts]
    assert setup != "drafts" or outputs[1].steps < 12
    [again] = engine.generate([outputs[1].context.cut(14)], 18, stop_ids=[])  # short again, and then long
    assert again.token_ids == outputs[1].token_ids[2:]
    del outputs
    assert engine.kv_tokens_used == 0


def test_a_live_model_and_accelerate_after_a_long_call():
    plain = model()
    fast, engine = accelerate(copy.deepcopy(plain)), tiny.engine(plain)
    for length in (10, 40, SHORT):
        ids = torch.tensor([tiny.ids(length)])
        assert error(fast(ids).logits, plain(ids.to(plain.device)).logits) < 2e-5
        assert engine.generate(ids, 1)[0].token_ids == tiny.greedy(model(), tiny.ids(length), 1)
    assert (fast.acceleration.calls, sum(fast.acceleration.fallbacks.values())) == (2, 1)
