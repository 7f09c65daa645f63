"""A new method: hill climbing on latent tokens.

python examples/hill_climb.py [MODEL]
latentfuse run --method examples.hill_climb:HillClimb --set steps=5
"""

import sys
from dataclasses import dataclass

from latentfuse import Engine, Model, Question, Solution
from latentfuse.methods.settings import Settings, setting
from latentfuse.methods.thoughts import Thoughts


@dataclass(frozen=True)
class HillClimb(Settings):
    """Score a few random moves of the latents, and take the best if it is better."""

    steps: int = setting(4, "rounds of moves", least=1)
    moves: int = setting(4, "moves a round, scored in one pass", least=1)
    sigma: float = setting(0.5, "size of a move, in units of the embeddings' RMS", above=0)

    async def solve(self, question: Question, model: Model) -> Solution:
        thoughts = Thoughts.lay_out(question, model, 4)
        latents, sigma = thoughts.start, self.sigma * model.checkpoint.embedding_rms
        rewards = []
        for step in range(self.steps):
            candidates = model.ops.perturb(latents, sigma, question.key("moves"), step, 1 + self.moves)
            candidates[0] = latents
            scores = await model.score(thoughts.head, thoughts.rows(candidates))
            latents = candidates[scores.confidence.argmax()]
            rewards.append(scores.confidence.max())
        return Solution(await thoughts.answer(latents), {"rewards": rewards})


if __name__ == "__main__":
    engine = Engine(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct")
    questions = ["A box holds 12 eggs. How many eggs are in 7 boxes?", "What is 15% of 80?"]
    for solution in engine.solve(questions, HillClimb(), max_new_tokens=64):
        print(solution.text, solution.trace, sep="\n")
