"""Tokens a step on real weights, with trees of 15. These are counts, so they hold on any hardware."""

import sys
from pathlib import Path

import pytest
from measure import SMOL, questions

from latentfuse import Engine, Solution
from latentfuse.methods import CoT

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny


class Rollouts:
    """Samples of one question, one after another, so that each drafts from those before."""

    async def solve(self, question, model):
        prompt = model.context(model.chat.ask(question))
        options = {"max_new_tokens": question.max_new_tokens, "temperature": 0.7}
        outputs = [await model.generate(prompt, key=question.key(sample), **options) for sample in range(6)]
        return Solution(outputs[0], {"outputs": outputs[1:]})


@pytest.mark.parametrize(("dataset", "method", "count"), [("gsm8k", CoT, 12), ("math", CoT, 6), ("gsm8k", Rollouts, 3)])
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
