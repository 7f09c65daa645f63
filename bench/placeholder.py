"""How far do LTPO's latent tokens move a model from its own CoT answer, before any step? By placeholder.

python bench/placeholder.py test.jsonl --model HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
from torch import Tensor

from latentfuse import Engine, Model, Question, Solution
from latentfuse.methods.thoughts import Thoughts
from latentfuse.runtime.kv.context import Context

FIRST = 1000  # far from the questions that accuracy is reported on
TOKENS, LATENTS = 128, 8


class Probe:
    async def solve(self, question: Question, model: Model) -> Solution:
        *opening, last = model.chat.ask(question)
        prompt = model.context(opening)
        answer = await model.generate(prompt, [last], max_new_tokens=TOKENS)

        async def predictions(context: Context, *rows: Tensor) -> Tensor:
            inputs = torch.cat([*rows, model.embed(answer.token_ids[:-1])]).float()
            logits = (await model.score(context, inputs[None], logits=True)).logits
            assert logits is not None
            return logits[0, -len(answer.token_ids) :].log_softmax(-1)

        own = await predictions(prompt, model.embed([last]))
        text, special = (Thoughts.lay_out(question, model, LATENTS, it) for it in ("_", None))
        divergences = {}
        for name, latents in {"no latents": text.start[:0], "_": text.start, "special": special.start}.items():
            moved = await predictions(text.head, latents, model.embed(text.tail))
            divergences[name] = (own.exp() * (own - moved)).sum(-1).mean()
        return Solution(answer, divergences)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="GSM8K as JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=4)
    arguments = parser.parse_args()
    lines = arguments.dataset.read_bytes().splitlines()[FIRST : FIRST + arguments.questions]
    engine = Engine(arguments.model, batch_invariant=True)
    traces = [it.trace for it in engine.solve([json.loads(line)["question"] for line in lines], Probe())]
    for name in traces[0]:
        nats = [trace[name] for trace in traces]
        print(f"{name}: KL {statistics.mean(nats):.3f} nats a token ({min(nats):.3f} to {max(nats):.3f})")
