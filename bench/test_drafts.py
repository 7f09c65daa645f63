"""Tokens a step on real weights, with trees of 15. These are counts, so they hold on any hardware."""

import pytest
import tiny
from measure import SMOL, questions

from latentfuse import Engine, Solution
from latentfuse.methods import CoT


class Rollouts:
    """As in LatentEvolve: sampled openings, continued greedily. Eight come first, and four more are counted."""

    async def solve(self, question, model):
        prompt, cap = model.context(model.chat.ask(question)), question.max_new_tokens
        openings = {}
        for sample in range(24):
            if len(openings) < 12:
                opening = await model.generate(prompt, max_new_tokens=15, temperature=1.0, key=question.key(sample))
                openings[tuple(opening.token_ids)] = None
        outputs = [await model.generate(prompt, opening, max_new_tokens=cap) for opening in openings]
        return Solution(outputs[0], {"outputs": outputs[8:]})


@pytest.mark.parametrize(
    ("dataset", "method", "count"), [("gsm8k", CoT, 12), ("math", CoT, 16), ("gsm8k", Rollouts, 3)]
)
def test_tokens_a_step(figures, dataset, method, count):
    """Drafts start empty. Answers that reach the cap often loop, so they are counted apart."""

    def measure():
        engine = tiny.draft_freely(Engine(SMOL["360M"]))
        solutions = engine.solve(questions(dataset, count, max_new_tokens=300), method(), concurrency=1)
        outputs = [output for it in solutions for output in it.trace.get("outputs", [it.output])]
        found = {}
        for reason, name in {"stop": "finished", "length": "capped"}.items():
            if group := [output for output in outputs if output.finish_reason == reason]:
                found[name] = len(group)
                found[f"{name}: tokens a step"] = sum(len(it.token_ids) for it in group) / sum(it.steps for it in group)
        return found

    figures(measure)
