"""Does LatentEvolve learn? Measurements on real weights and GSM8K's test questions, with no use of gold answers.

    python bench/learning.py steps   test.jsonl    # reward gain by advantage and step size
    python bench/learning.py undoing test.jsonl    # whether a signal's steps are kept, and those of noise undone
    python bench/learning.py memory  test.jsonl    # what memory and weaver carry to unseen questions

The reward is a rule that prefers one way of opening. Answers end with their opening, which is all that it reads.
"""

import argparse
import random
import statistics
from dataclasses import replace
from tempfile import TemporaryDirectory

from latentfuse import Engine, Solution
from latentfuse.evaluation import load_questions
from latentfuse.methods import LatentEvolve
from latentfuse.methods.latentevolve.store import summary

LATENTS = 15
STEPS = [
    ("raw", 0.3, "absolute"),
    ("raw", 16, "logits"),
    ("leave-one-out", 16, "logits"),
    ("leave-one-out", 64, "logits"),
    ("normalised", 2, "logits"),
    ("normalised", 4, "logits"),
    ("normalised", 16, "logits"),
]


def rule(question: str, answer: str) -> float:
    return float(answer.startswith("Let"))


def faint_rule(question: str, answer: str) -> float:
    """The same preference as a model's judge might show it: high scores, close together, and noisy."""
    return 0.8 + 0.1 * rule(question, answer) + random.Random(question + answer).gauss(0, 0.03)


def noise(question: str, answer: str) -> float:
    return 0.8 + random.Random(question + answer).gauss(0, 0.005)


def preferred(solutions: list[Solution]) -> str:
    return f"{sum(rule('', solution.text) for solution in solutions):.0f}/{len(solutions)}"


def first_and_last(solutions: list[Solution]) -> list[float]:
    return [statistics.mean(solution.trace["rewards"][round] for solution in solutions) for round in (0, -1)]


def compare(engine: Engine, questions: list[str], variants: list[dict], cap: int = LATENTS) -> None:
    """Each variant's settings, with no memory or weaver, against the greedy openings."""
    greedy = engine.solve(questions, LatentEvolve(rounds=0), max_new_tokens=LATENTS)
    print(f"greedy answers that the rule prefers: {preferred(greedy)}")
    print("settings | first round's Q | last round's Q | undone | preferred | other tokens changed")
    for settings in variants:
        solutions = engine.solve(questions, LatentEvolve(day=False, night=False, **settings), max_new_tokens=cap)
        pairs = [zip(a.token_ids[1:], b.token_ids[1:], strict=False) for a, b in zip(greedy, solutions, strict=True)]
        changed = statistics.mean(old != new for pair in pairs for old, new in pair)
        undone = sum(solution.trace["undone"] for solution in solutions)
        name = ", ".join(f"{key}={getattr(value, '__name__', value)}" for key, value in settings.items())
        first, last = first_and_last(solutions)
        print(f"{name} | {first:.3f} | {last:.3f} | {undone} | {preferred(solutions)} | {changed:.0%}", flush=True)


def steps(engine: Engine, questions: list[str], count: int) -> None:
    variants = [
        {"judge": judge, "advantage": advantage, "lr": lr, "lr_unit": unit, "significance": None}
        for judge in (rule, faint_rule)
        for advantage, lr, unit in STEPS
    ]
    compare(engine, questions[:count], variants)


def undoing(engine: Engine, questions: list[str], count: int) -> None:
    variants = [{"judge": judge} for judge in (rule, faint_rule, noise)]
    compare(engine, questions[:count], [*variants, {"judge": noise, "significance": None}])
    compare(engine, questions[: count // 2], [{"judge": None}], cap=32)  # the model's own, which is far slower


def memory(engine: Engine, questions: list[str], count: int) -> None:
    """One cycle of `3 * count` questions, then one round on each of `count` unseen ones."""
    seen, unseen = questions[: 3 * count], questions[3 * count : 4 * count]
    method = LatentEvolve(judge=rule, period=len(seen), wave=10, significance=None)
    with TemporaryDirectory() as folder, TemporaryDirectory() as without_night:

        def probe(name: str, **settings) -> None:
            start = replace(method, rounds=1, lr=0, wave=count, night=False, **settings)
            solutions = engine.solve(unseen, start, max_new_tokens=LATENTS)
            print(f"{name} | {first_and_last(solutions)[0]:.3f} | {preferred(solutions)}", flush=True)

        solutions = engine.solve(seen, method.learning(folder), max_new_tokens=LATENTS)
        engine.solve(seen, replace(method, night=False).learning(without_night), max_new_tokens=LATENTS)
        for first in range(0, len(seen), method.wave):
            wave = solutions[first : first + method.wave]
            print(f"wave from {first}: Q {'{:.3f} to {:.3f}'.format(*first_and_last(wave))}, {preferred(wave)}")
        print(summary(folder, newest=2))
        print("unseen questions start from | first round's Q | preferred")
        probe("nothing")
        probe("memory alone", memory=without_night, frozen=True)
        probe("weaver alone", memory=folder, frozen=True, day=False)
        probe("both", memory=folder, frozen=True)


if __name__ == "__main__":
    measurements = {"steps": steps, "undoing": undoing, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("dataset")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=20)
    arguments = parser.parse_args()
    texts = [problem.text for problem in load_questions(arguments.dataset)]
    measurements[arguments.measurement](Engine(arguments.model, batch_invariant=True), texts, arguments.questions)
