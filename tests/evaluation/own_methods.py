"""A user's methods and reward, named on the command line as own_methods:Name."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from latentfuse import Solution


@dataclass(frozen=True)
class Unlucky:
    """Samples an answer. A file in $MISHAPS makes question 5 fail, once, in the way that it names."""

    temperature: float = 1.0

    async def solve(self, question, model):
        prompt, tokens = model.chat.ask(question), question.max_new_tokens
        output = await model.generate(prompt, max_new_tokens=tokens, temperature=self.temperature, key=question.key())
        for mishap in Path(os.environ["MISHAPS"]).iterdir() if question.id == "5" else ():
            mishap.unlink()
            if mishap.name == "kill":
                time.sleep(0.2)  # earlier answers are on their way to the disk
                os.kill(os.getpid(), signal.SIGKILL)
            if mishap.name == "interrupt":
                signal.raise_signal(signal.SIGINT)
            raise RuntimeError("bad luck [/red]")
        return Solution(output, {"first": output.token_ids[0]})


@dataclass(frozen=True)
class Typed:
    needed: int
    flag: bool = False
    name: str | None = None
    sizes: tuple[int, ...] = ()
    limit: float | None = None

    async def solve(self, question, model):
        raise NotImplementedError


def slow_reward(scores):
    time.sleep(0.05)
    return scores.confidence
