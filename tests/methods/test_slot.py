"""SLOT against autograd on a transformers model."""

import naive_latents
import pytest
import tiny

from latentfuse import Question
from latentfuse.methods import SLOT, CoT

QUESTIONS = [Question(text, max_new_tokens=12, keep_latents=True) for text in ("Why?", "What is 6 times 7? " * 6)]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granite"])
def test_it_is_the_naive_loop(family, monkeypatch):
    monkeypatch.setattr("latentfuse.methods.shared.lm_head.KEPT_BLOCKS", 2)  # as in a long prompt
    engine = tiny.draft_freely(tiny.engine(tiny.model(family)))
    for question, solution in zip(QUESTIONS, engine.solve(QUESTIONS, SLOT()), strict=True):
        tokens, losses, delta = naive_latents.slot(tiny.model(family), engine.chat.ask(question), 12, (2,))
        assert solution.token_ids == tokens
        assert solution.trace["losses"] == pytest.approx(losses, rel=1e-5) and losses[-1] < losses[0]
        assert tiny.error(solution.latents["final_tap"][0], delta) < 1e-4


def test_with_no_steps_it_is_cot():
    engine = tiny.engine()
    unfitted, fitted, cot = (engine.solve(QUESTIONS[:1], it)[0].token_ids for it in (SLOT(steps=0), SLOT(), CoT()))
    assert unfitted == cot != fitted
