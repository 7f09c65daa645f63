"""Can a model's own judge tell good answers from bad? Each GSM8K reference solution against two spoiled copies.

python bench/learning_judge.py test.jsonl --model HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import json
import re
import statistics
from pathlib import Path

from latentfuse import Engine, Model, Output, Question, Solution
from latentfuse.methods.latentevolve.states import CRITERIA
from latentfuse.methods.shared.judge import Judge, Judged


class Probe:
    def __init__(self, references: dict[str, str]) -> None:
        self.references = references

    async def solve(self, question: Question, model: Model) -> Solution:
        steps, gold = re.sub("<<.*?>>", "", self.references[question.text]).split("#### ")
        right = f"{steps}The answer is \\boxed{{{gold}}}."
        other = str(int(gold.replace(",", "")) + 7)
        texts = {
            "right": right,
            "wrong result": re.sub(rf"(?<![\d,.]){re.escape(gold)}(?!\d)", other, right),
            "cut off": right[: len(right) // 2],
        }
        answers = [Output(model.chat.encode(text), text, "stop") for text in texts.values()]
        judge = Judge(Judged(), CRITERIA, question, model)
        quality = dict(zip(texts, await judge.quality(answers), strict=True))
        head, gap, tails = judge._layout
        chances = (await model.last(head, answers[0].token_ids + gap, tails[0]))[0].softmax(0)
        words = [model.chat.encode(word)[0] for word in ("Yes", "yes", "No", "no")]
        return Solution(answers[0], {"quality": quality, "yes or no": chances[words].sum()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="GSM8K as JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=20)
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.dataset.read_bytes().splitlines()[: arguments.questions]]
    references = {row["question"]: row["answer"] for row in rows}
    traces = [it.trace for it in Engine(arguments.model, batch_invariant=True).solve(references, Probe(references))]
    print(f"probability on Yes and No: {statistics.mean(trace['yes or no'] for trace in traces):.0%}")
    for kind in traces[0]["quality"]:
        scores = [trace["quality"][kind] for trace in traces]
        below = sum(trace["quality"][kind] < trace["quality"]["right"] for trace in traces)
        print(
            f"{kind}: Q {statistics.mean(scores):.3f} ({min(scores):.2f} to {max(scores):.2f}); "
            f"below the right answer in {below}/{len(traces)}; reaches 0.5 in {sum(q >= 0.5 for q in scores)}"
        )
