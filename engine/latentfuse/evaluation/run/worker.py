"""One engine that answers a run's questions: in this process, or as one of several workers."""

from __future__ import annotations

import atexit
import errno
import gc
import json
import sys
import traceback
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentfuse.evaluation.run.latents import stored_form
from latentfuse.evaluation.run.recording import Outcome
from latentfuse.evaluation.settings import EngineSettings, InputError
from latentfuse.methods.shared.learning import Learner
from latentfuse.methods.shared.preview import prompt_length
from latentfuse.question import Output, Question, Solution
from latentfuse.runtime.allowance import fit_threads

if TYPE_CHECKING:
    from latentfuse.model.pretrained import Pretrained

Wave = Sequence[tuple[int, Question]]  # each question after its index in the run


def require_room(model: Pretrained, shortest: Question, latents: int) -> None:
    """Refuses a prompt that the template cannot give, or a cap under which no question fits. It reads no weights."""
    import torch

    from latentfuse.model.spec import read_spec
    from latentfuse.text.chat import Chat

    context = read_spec(model.config, torch.device("cpu")).context_length
    cap, text = shortest.max_new_tokens, shortest.prompt + (shortest.system or "")
    text += "".join(said for _, said in (*shortest.examples, *shortest.history))
    if cap + latents + len(text.encode()) < context // 2 and not shortest.thinking:  # a tokenizer is slow to load
        return
    if (prompt := prompt_length(shortest, latents, Chat(model.tokenizer))) + cap > context:
        way_out = f"lower it to {context - prompt:,} or less" if prompt < context else "use shorter questions"
        way_out += ", or give fewer --shots" if shortest.examples else ""
        raise InputError(
            f"--max-new-tokens is {cap:,}, but the context of {model.files.name} holds {context:,} tokens, "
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
        atexit.register(gc.unfreeze)  # or Triton's bindings would report their objects as leaks
        gc.enable()


@contextmanager
def _no_exit() -> Iterator[None]:
    """A method's `sys.exit` would end the run without a word, and perhaps with the status of a success."""
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"the method called sys.exit({error.code!r})") from error


class Worker:
    def __init__(self, settings: EngineSettings, shortest: Question, neighbours: int = 1, latents: int = 0) -> None:
        """`neighbours` counts the workers that share this machine's memory, itself included. `latents` counts the
        latent tokens that a method will add to the prompt.
        """
        with _lasting_imports():
            from latentfuse import Engine
            from latentfuse.model.pretrained import Pretrained
            from latentfuse.runtime.kv.budget import shared_among

        options: dict[str, Any] = asdict(settings) | {"model": Pretrained(settings.model)}
        require_room(options["model"], shortest, latents)
        fit_threads()
        with shared_among(neighbours):
            self.engine = Engine(**options)
        self.engine.warm_up()

    def describe(self) -> dict[str, Any]:
        hardware = {name: value for name, value in self.engine.describe().items() if name != "model"}
        return {"hardware": hardware, "startup_seconds": self.engine.startup}

    @_no_exit()
    def begin(self, method: Any, concurrency: int | None, memory: Path) -> None:
        """Starts a method's run with no drafts, so that its latency owes nothing to the run before."""
        self.method, self.concurrency = method, concurrency
        self.learning = method.learning(memory) if isinstance(method, Learner) else None
        self.engine.forget_drafts()

    def solve(self, wave: Wave) -> Generator[tuple[int, Outcome], None, None]:
        """An error fails one question. Only Ctrl-C, a full disk and an engine that no longer works are raised."""
        hands = [deque(wave)]
        while hands:
            waiting, in_flight = hands.pop(), dict[int, Question]()
            try:
                yield from self._stream(waiting, in_flight) if waiting else ()
            except BaseException as error:  # such as sys.exit, which the engine lets through
                if _ends_run(error) or not (in_flight or waiting):
                    raise
                self.engine.prefill([0])  # raises if the engine is broken, as it is after a CUDA error
                hands.append(waiting)
                if len(in_flight) > 1:  # any of them may be the cause, so each runs again alone
                    hands += [deque([suspect]) for suspect in reversed(in_flight.items())]
                else:
                    yield (in_flight.popitem() if in_flight else waiting.popleft())[0], _failure(error)

    def _stream(
        self, waiting: deque[tuple[int, Question]], in_flight: dict[int, Question]
    ) -> Iterator[tuple[int, Outcome]]:
        """A question moves from `waiting` to `in_flight` when the engine takes it, and stays until it is yielded."""
        indices = [index for index, _ in waiting]

        def questions() -> Iterator[Question]:
            while waiting:
                index, in_flight[index] = waiting.popleft()
                yield in_flight[index]

        method = self.learning.snapshot(self.engine) if self.learning else self.method
        for position, solution in self.engine.stream(questions(), method, self.concurrency, keep_drafts=True):
            index = indices[position]
            outcome = _failure(solution) if isinstance(solution, Exception) else self._kept(index, solution)
            del in_flight[index]
            yield index, outcome

    def _kept(self, index: int, solution: Solution) -> Outcome:
        try:
            return _outcome(self.learning.keep(index, solution) if self.learning else solution) | (
                stored_form(self.engine, solution.latents) if solution.latents else {}
            )
        except BaseException as error:
            if _ends_run(error):
                raise
            return _failure(error)

    @_no_exit()
    def next_wave(self, total: int, finished: range | None) -> range:
        """Learns from the `finished` wave, or else checks that learning can start. Safe to repeat on another worker."""
        assert self.learning
        if finished is None:
            self.learning.begin(self.engine, total)
        elif self.learning.done < finished.stop:
            self.learning.commit(self.engine, finished)
        return self.learning.next_wave(total)


def disk_is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def message(error: BaseException, named: bool = True) -> str:
    try:
        text = str(error)
    except Exception:
        text = "its __str__ failed"
    return f"{type(error).__name__}: {text}" if named else text


def _ends_run(error: BaseException) -> bool:
    return isinstance(error, KeyboardInterrupt | GeneratorExit) or disk_is_full(error)


def _failure(error: BaseException) -> Outcome:
    return {"error": message(error), "traceback": "".join(traceback.format_exception(error))}


def _outcome(solution: Solution) -> Outcome:
    """As JSON values, which can be written and sent between machines whatever a method returned."""
    try:
        trace = json.loads(json.dumps(dict(solution.trace), default=repr))
    except (TypeError, ValueError) as error:
        raise TypeError(f"the method's trace is not a JSON object: {error}") from None
    samples = [_response(it) | {"flops": it.flops} for it in solution.samples]
    return {
        **_response(solution.output),
        "generated_tokens": solution.generated_tokens,
        **vars(solution.compute),
        "engine_positions": solution.engine_positions,
        "seconds": round(solution.seconds, 6),
        "phases": {name: round(seconds, 6) for name, seconds in solution.phases.items()},
        "trace": trace,
        **({"samples": samples} if samples else {}),
    }


def _response(output: Output) -> Outcome:
    return {"response": output.text, "finish_reason": output.finish_reason, "output_tokens": len(output.token_ids)}
