"""One engine that answers a run's questions: in this process, or as one of a cluster's actors."""

from __future__ import annotations

import json
import traceback
from collections.abc import Generator, Sequence
from dataclasses import asdict
from typing import Any

from latentfuse.evaluation.recording import Outcome
from latentfuse.evaluation.settings import EngineSettings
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

    def begin(self, method: Any, concurrency: int | None) -> None:
        """Starts a method's run with no drafts, so that its latency owes nothing to the run before."""
        self.method, self.concurrency = method, concurrency
        self.engine.forget_drafts()

    def solve(self, wave: Wave) -> Generator[tuple[int, Outcome], None, None]:
        questions = (question for _, question in wave)
        for position, solution in self.engine.stream(questions, self.method, self.concurrency, keep_drafts=True):
            yield wave[position][0], _outcome(solution)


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
