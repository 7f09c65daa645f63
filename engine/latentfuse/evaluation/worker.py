"""One engine that answers a run's questions: in this process, or as one of a cluster's actors."""

from __future__ import annotations

import gc
import json
import os
import sys
import traceback
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from latentfuse.evaluation.recording import Outcome
from latentfuse.evaluation.settings import EngineSettings, InputError
from latentfuse.methods.learning import Learner
from latentfuse.question import Question, Solution

Wave = Sequence[tuple[int, Question]]  # each question after its index in the run


def require_room(model: str, shortest: Question) -> None:
    """Refuses a token cap under which no question fits the model's context. It reads no weights."""
    import torch
    from transformers import AutoConfig

    from latentfuse.model.chat import Chat, require_folder_or_hub_id
    from latentfuse.model.spec import read_spec

    require_folder_or_hub_id(model := os.path.expanduser(model))
    context = read_spec(AutoConfig.from_pretrained(model, trust_remote_code=False), torch.device("cpu")).context_length
    cap, text = shortest.max_new_tokens, shortest.prompt + (shortest.system or "")
    if cap + len(text.encode()) < context // 2:  # far from the limit: a tokenizer can take seconds to load
        return
    if (prompt := len(Chat.load(model).ask(shortest))) + cap > context:
        way_out = f"lower it to {context - prompt:,} or less" if prompt < context else "use shorter questions"
        raise InputError(
            f"--max-new-tokens is {cap:,}, but the context of {model} holds {context:,} tokens, "
            f"and the shortest prompt takes {prompt:,}; {way_out}"
        )


@contextmanager
def _lasting_imports() -> Iterator[None]:
    """The collector would search torch's and transformers' objects over and over: a fifth of a short run."""
    if "torch" in sys.modules:  # there may be tensors among the garbage
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class Worker:
    def __init__(self, settings: EngineSettings, shortest: Question) -> None:
        with _lasting_imports():
            from latentfuse import Engine

        require_room(settings.model, shortest)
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
