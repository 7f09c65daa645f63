"""A user's methods and reward, named on the command line as own_methods:Name."""

import asyncio
import errno
import json
import os
import signal
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from latentfuse import Output, Solution
from latentfuse.methods.shared.learning import Learning


def meet_mishap(*names):
    for name in names:
        if (mishap := Path(os.environ["MISHAPS"], name)).exists():
            mishap.unlink()
            if "kill" in name:
                time.sleep(0.2)  # earlier answers are on their way to the disk
                os.kill(os.getpid(), signal.SIGKILL)
            if "interrupt" in name:
                signal.raise_signal(signal.SIGINT)
            raise RuntimeError("bad luck [/red]")


@dataclass(frozen=True)
class Unlucky:
    """Samples an answer. A file in $MISHAPS makes question 5 fail, once, in the way that it names."""

    temperature: float = 1.0

    async def solve(self, question, model):
        prompt, tokens = model.chat.ask(question), question.max_new_tokens
        output = await model.generate(prompt, max_new_tokens=tokens, temperature=self.temperature, key=question.key())
        if question.id == "5":
            meet_mishap("kill", "interrupt", "raise")
        return Solution(output, {"first": output.token_ids[0]})


@dataclass(frozen=True)
class Collector(Unlucky):
    """Learns, in waves of three, the first token of each answer. A trace shows what its question knew."""

    known: tuple[int, ...] = ()

    async def solve(self, question, model):
        solution = await super().solve(question, model)
        return replace(solution, trace=solution.trace | {"known": self.known})

    def learning(self, folder):
        folder.mkdir(exist_ok=True)
        return Collection(folder)


@dataclass
class Collection(Learning):
    folder: Path

    @property
    def known(self):
        return json.loads((self.folder / "known").read_text()) if (self.folder / "known").exists() else []

    @property
    def done(self):
        return len(self.known)

    def next_wave(self, total):
        return range(self.done, min(total, self.done + 3))

    def begin(self, engine, total):
        pass

    def snapshot(self, engine):
        return Collector(known=tuple(self.known))

    def keep(self, index, solution):
        (self.folder / str(index)).write_text(str(solution.trace["first"]))
        return solution

    def commit(self, engine, wave):
        if wave.stop == 8:
            meet_mishap("interrupt-last-commit", "kill-last-commit")
        kept = [int(file.read_text()) if (file := self.folder / str(index)).exists() else None for index in wave]
        (self.folder / "known").write_text(json.dumps(self.known + kept))


class Unpicklable(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} {why}")
        self.retry = lambda: None


class Unprintable(Exception):
    def __str__(self):
        return self.missing


def throw(error):
    raise error


def hang():
    Path(os.environ["MISHAPS"], "hanging").touch()
    sum(range(10**15))  # holds the interpreter's lock


FAULTS = {
    "unpicklable": lambda: throw(Unpicklable("no", "luck")),
    "unprintable": lambda: throw(Unprintable()),
    "cancelled": lambda: throw(asyncio.CancelledError()),
    "exit": lambda: sys.exit(0),
    "missing-file": lambda: throw(FileNotFoundError(errno.ENOENT, "No such file")),
    "full-disk": lambda: throw(OSError(errno.ENOSPC, "No space left on device")),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": hang,
}


@dataclass(frozen=True)
class Faulty(Unlucky):
    """Question 5 meets one of FAULTS, every time."""

    fault: str = "exit"
    where: str = "solve"

    async def solve(self, question, model):
        if question.id == "5" and self.where == "hook":
            await model.generate([1, 2], max_new_tokens=2, process=lambda *_: FAULTS[self.fault]())
        if question.id == "5" and self.where == "solve":
            FAULTS[self.fault]()
        return await super().solve(question, model)


@dataclass(frozen=True)
class FaultyLearner(Faulty):
    """So does keeping its answer, committing its wave, or the first snapshot that $MISHAPS has a file for."""

    def learning(self, folder):
        folder.mkdir(exist_ok=True)
        return FaultyCollection(folder, self.where, FAULTS[self.fault])


@dataclass
class FaultyCollection(Collection):
    where: str
    fault: object

    def snapshot(self, engine):
        if self.done and (mishap := Path(os.environ["MISHAPS"], "snapshot")).exists():
            mishap.unlink()
            self.fault()
        return super().snapshot(engine)

    def keep(self, index, solution):
        if (self.where, index) == ("keep", 5):
            self.fault()
        return super().keep(index, solution)

    def commit(self, engine, wave):
        if self.where == "commit" and 5 in wave:
            self.fault()
        super().commit(engine, wave)


@dataclass(frozen=True)
class Typed:
    needed: int
    flag: bool = False
    name: str | None = None
    sizes: tuple[int, ...] = ()
    limit: float | None = None

    async def solve(self, question, model):
        raise NotImplementedError


def unlucky_judge(question, answer):
    meet_mishap("kill")
    return sum(map(ord, answer)) % 11 / 10


doubt = (lambda sign: lambda scores: sign * scores.confidence)(-1)  # pickle cannot find it by its name


def slow_reward(scores):
    time.sleep(0.05)
    return scores.confidence


@dataclass(frozen=True)
class Parrot:
    """Repeats a question's number if it is below `until`, at a cost that grows with that."""

    until: int = 0

    async def solve(self, question, model):
        if Path(os.environ["MISHAPS"], "parrot").exists() and question.id == "1":
            raise RuntimeError("bad luck")
        number = int(question.text.split()[-1][:-1])
        await model.prefill([5] * (1 + self.until))
        output = Output([5], f"\\boxed{{{number if number < self.until else -1}}}", "stop")
        return Solution(output, latents={"number": model.embed([5]).new_tensor([number])})
