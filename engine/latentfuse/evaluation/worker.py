"""One engine that answers a run's questions: in this process, or as one of a cluster's actors."""

from __future__ import annotations

import json
import traceback
from collections.abc import Generator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from latentfuse.evaluation.recording import Outcome
from latentfuse.evaluation.settings import EngineSettings
from latentfuse.methods.learning import Learner
from latentfuse.question import Question, Solution

Wave = Sequence[tuple[int, Question]]  # each question after its index in the run


class Worker:
    def __init__(self, settings: EngineSettings) -> None:
        from latentfuse import Engine

        self.engine = Engine(**asdict(settings))
        self.engine.warm_up()

    def describe(self) -> dict[str, Any]:
        hardware = {name: value for name, value in self.engine.describe().items() if name != "model"}
        return {"hardware": hardware, "startup_seconds": self.engine.startup}

    def begin(self, method: Any, concurrency: int | None, memory: Path) -> None:
        """Starts a method's run with no drafts, so that its latency owes nothing to the run before."""
        self.method, self.concurrency = method, concurrency
        self.learning = method.learning(memory) if isinstance(method, Learner) else None
        self.engine.forget_drafts()

    def solve(self, wave: Wave) -> Generator[tuple[int, Outcome], None, None]:
        method = self.learning.snapshot(self.engine) if self.learning else self.method
        questions = (question for _, question in wave)
        for position, solution in self.engine.stream(questions, method, self.concurrency, keep_drafts=True):
            index = wave[position][0]
            if self.learning and isinstance(solution, Solution):
                solution = self.learning.keep(index, solution)
            yield index, _outcome(solution)

    def next_wave(self, total: int, finished: range | None) -> range:
        """Learns from the `finished` wave, or else checks that learning can start. Safe to repeat on another worker."""
        assert self.learning
        if finished is None:
            self.learning.begin(self.engine, total)
        elif self.learning.done < finished.stop:
            self.learning.commit(self.engine, finished)
        return self.learning.next_wave(total)


def _outcome(solution: Solution | Exception) -> Outcome:
    """As JSON values, which can be written and sent between machines whatever a method returned."""
    if not isinstance(solution, Exception):
        try:
            trace = json.loads(json.dumps(dict(solution.trace), default=repr))
        except (TypeError, ValueError) as error:
            return _outcome(TypeError(f"the method's trace is not a JSON object: {error}"))
        return {
            "response": solution.text,
            "finish_reason": solution.finish_reason,
            "output_tokens": len(solution.token_ids),
            "generated_tokens": solution.generated_tokens,
            "seconds": round(solution.seconds, 6),
            "phases": {name: round(seconds, 6) for name, seconds in solution.phases.items()},
            "trace": trace,
        }
    lines = traceback.format_exception(solution)
    return {"error": f"{type(solution).__name__}: {solution}", "traceback": "".join(lines)}
