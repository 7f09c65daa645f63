"""LatentMAS: agents that think in hidden states and write nothing, on one growing context. A last agent answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentfuse.methods.settings import Settings, setting
from latentfuse.question import Question, Solution
from latentfuse.runtime.rules import Fed, Rule

if TYPE_CHECKING:
    from latentfuse import Model
    from latentfuse.methods.shared.alignment import Alignment
    from latentfuse.runtime.execute.feedback import Moment
    from latentfuse.text.chat import Chat, Message

AGENTS = (
    "You are the planner. Think of a short plan for the problem below, but do not solve it yet.",
    "You are the critic. Look for mistakes and gaps in the plan for the problem below.",
    "You are the refiner. Use that criticism to make a better plan for the problem below.",
)
SOLVER = "You are the solver. Use the plan where it helps, and solve the problem below."


@dataclass(frozen=True)
class LatentMAS(Settings):
    """A planner, a critic and a refiner think in hidden states on one growing context. A solver then answers."""

    steps: int = setting(10, "latent steps for each of the three agents", least=0, most=10_000)
    realign: bool = setting(False, "map a hidden state to the embeddings' space by ridge regression")

    async def solve(self, question: Question, model: Model) -> Solution:
        from latentfuse.methods.shared.alignment import alignment

        planner, *others = model.chat.pieces(self.turns(question, model.chat), question.thinking)
        rule, context = LatentSteps(self.steps, alignment(model.checkpoint, self.realign)), model.context(planner)
        for prompt in others:
            thought = await model.generate(context, max_new_tokens=0, feedback=rule, keep_context=True)
            context = model.context(thought.context, prompt)
        output = await model.generate(context, max_new_tokens=question.max_new_tokens, final=True)
        return Solution(output, {"latent_steps": len(AGENTS) * self.steps})

    @staticmethod
    def turns(question: Question, chat: Chat) -> list[Message]:
        """The whole conversation, with a cut where an agent's latent steps stand."""
        *turns, _ = chat.turns(question)
        for role in AGENTS:
            turns.append({"role": "user", "content": f"{role}\n\n{question.statement}"})
            turns.append({"role": "assistant", "content": chat.CUT})
        return [*turns, {"role": "user", "content": f"{SOLVER}\n\n{question.prompt}"}]


@dataclass(frozen=True)
class LatentSteps(Rule):
    steps: int
    align: Alignment
    silent = True

    def next(self, now: Moment) -> Fed:
        return Fed(self.align(now.hidden, now.ops))
