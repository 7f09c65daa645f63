"""Do LatentEvolve's step, memory and weaver raise a reward that an opening decides? It uses no gold answers.

python bench/learning.py test.jsonl

The reward is a rule that prefers one way of opening. Answers end with their opening, which is all that it reads.
"""

import argparse
import statistics
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

from latentfuse import Engine
from latentfuse.evaluation import load_questions
from latentfuse.methods import LatentEvolve
from latentfuse.methods.latentevolve.store import summary


def rule(question: str, answer: str) -> float:
    return float(answer.startswith("Let"))


def measure(engine: Engine, seen: list[str], unseen: list[str]) -> None:
    method = LatentEvolve(judge=rule, period=len(seen), wave=10)

    def solve(name: str, questions: list[str], solver: Any) -> None:
        solutions = engine.solve(questions, solver, max_new_tokens=method.latents)
        means = [it.trace["rewards"] for it in solutions if it.trace["rewards"]]
        rounds = [f"{statistics.mean(it[at] for it in means):.2f}" if means else "" for at in (0, -1)]
        preferred = sum(rule("", it.text) for it in solutions)
        print(f"{name} | {' | '.join(rounds)} | {preferred:.0f} of {len(solutions)}", flush=True)

    print("run | first round's Q | last round's Q | answers that the rule prefers")
    with TemporaryDirectory() as folder, TemporaryDirectory() as without_night:
        solve("a step of zero", seen, replace(method, lr=0, night=False))
        solve("no memory", seen, replace(method, day=False, night=False))
        solve("with the memory", seen, method.learning(folder))
        engine.solve(seen, replace(method, night=False).learning(without_night), max_new_tokens=method.latents)
        print("night:", *summary(folder)["nights"])
        frozen = replace(method, rounds=0, frozen=True, memory=folder)
        solve("unseen, the model alone", unseen, replace(method, rounds=0, night=False))
        solve("unseen, the memory alone", unseen, replace(frozen, memory=without_night))
        solve("unseen, the weaver alone", unseen, replace(frozen, day=False))
        solve("unseen, both", unseen, frozen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    texts = [problem.text for problem in load_questions(arguments.dataset)]
    measure(Engine(arguments.model, batch_invariant=True), texts[:60], texts[60:80])
