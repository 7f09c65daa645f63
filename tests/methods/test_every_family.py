"""Each method on each family gives the same answers with drafts, in a shared batch, as it does alone without."""

import pytest
import tiny

from latentfuse import Question
from latentfuse.methods import METHODS

SMALL = {"steps": 2, "rounds": 2, "rollouts": 2, "samples": 2, "latents": 3, "night": False, "critique_tokens": 4}
QUESTIONS = [Question(text, instruction="", max_new_tokens=10) for text in ("Why?", "What is 6 times 7?")]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_method(family, drafter=None):
    busy = tiny.draft_freely(tiny.engine(tiny.model(family), batch_invariant=True, drafter=drafter))
    alone = tiny.engine(tiny.model(family), batch_invariant=True, speculate=False)
    for name, kind in METHODS.items():
        method = kind(**{key: value for key, value in SMALL.items() if key in kind.__dataclass_fields__})
        together, apart = busy.solve(QUESTIONS, method), alone.solve(QUESTIONS, method, concurrency=1)
        assert [(it.token_ids, it.trace) for it in together] == [(it.token_ids, it.trace) for it in apart], name
        if name == "cot":
            assert together[0].token_ids == tiny.greedy(tiny.model(family), busy.chat.ask(QUESTIONS[0]), 10)


def test_every_method_with_a_small_model_as_drafter(tiny_checkpoint):
    test_every_method("llama", tiny_checkpoint)
