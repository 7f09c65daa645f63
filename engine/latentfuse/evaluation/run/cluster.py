"""Several workers behind a single worker's interface: who answers which question, and what a lost worker costs."""

from __future__ import annotations

import logging
import pickle
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from latentfuse.evaluation.run.host import Call, Reply, Transport
from latentfuse.evaluation.run.processes import local_processes
from latentfuse.evaluation.run.ray_actors import cluster_address, ray_actors
from latentfuse.evaluation.run.recording import Outcome
from latentfuse.evaluation.run.worker import Wave
from latentfuse.evaluation.settings import EngineSettings, InputError, RunSettings
from latentfuse.question import Question
from latentfuse.runtime.allowance import cores

logger = logging.getLogger("latentfuse")

_IN_FLIGHT = {"cuda": 256, "cpu": 32}  # an engine's default concurrency; too low a figure would cost only restarts


def check_cluster(engine: EngineSettings, run: RunSettings) -> None:
    on_ray = cluster_address(run.ray_address) is not None
    if on_ray and find_spec("ray") is None:
        raise InputError("--ray-address needs Ray; install the extra with: pip install '.[ray]'")
    if engine.device not in ("auto", "cpu", "cuda"):
        raise InputError(
            f"--device is {engine.device}, but each worker is given its own GPU; "
            "use auto, cpu or cuda, and choose GPUs with CUDA_VISIBLE_DEVICES"
        )
    if not on_ray and run.workers > (most := max(cores(), 8)):
        raise InputError(f"--workers is {run.workers}, and this machine takes {most} at most; add --ray-address")


@contextmanager
def started(engine: EngineSettings, run: RunSettings, shortest: Question, latents: int = 0) -> Iterator[Cluster]:
    address, seats = cluster_address(run.ray_address), (engine.device, run.workers)
    with ray_actors(address, *seats) if address else local_processes(*seats) as transport:
        yield Cluster(transport, run.workers, engine, shortest, latents)


class Cluster:
    def __init__(
        self, transport: Transport, workers: int, engine: EngineSettings, shortest: Question, latents: int = 0
    ) -> None:
        self._transport = transport
        self._start: Call = ("start", replace(engine, device=transport.device), shortest, transport.neighbours, latents)
        self._seats = list(range(workers))  # those with a live worker
        self._vacant: list[int] = []  # those whose worker is yet to be replaced
        for seat in self._seats:
            transport.start(seat)
        self._descriptions = []
        for _, reply in self._tell(self._seats, self._start):
            if reply.kind == "lost":
                raise ChildProcessError(f"a worker died as it started ({reply.value}); fewer --workers may fit")
            self._descriptions.append(_result(reply))

    def describe(self) -> dict[str, Any]:
        first = self._descriptions[0]
        kinds = sorted({description["hardware"]["hardware"] for description in self._descriptions})
        return first | {"hardware": first["hardware"] | {"hardware": "; ".join(kinds)}}

    def begin(self, method: Any, concurrency: int | None, memory: Path) -> None:
        import cloudpickle  # unlike pickle, it takes a reward that is a lambda or a closure

        try:
            self._begin: Call = ("begin", cloudpickle.dumps((method, concurrency, memory)))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"{type(method).__name__} cannot be sent to a worker ({error}); make that object in solve"
            ) from None
        self._in_flight = concurrency or _IN_FLIGHT[self._transport.device]
        for seat, reply in self._tell(self._seats, self._begin):
            self._settle(seat, reply)

    def next_wave(self, total: int, finished: range | None) -> range:
        for _ in range(2):
            self._replace_lost()
            [(seat, reply)] = self._tell(self._seats[:1], ("next_wave", total, finished))
            if (wave := self._settle(seat, reply)) is not None:
                return wave
        raise ChildProcessError(f"two workers in turn died while the method was learning ({reply.value})")

    def solve(self, wave: Wave) -> Generator[tuple[int, Outcome], None, None]:
        """Deals the questions out in turn, and deals again those that a lost worker held.

        Any question that it had in flight may have killed it. These suspects are each answered alone, and one whose
        worker is lost again fails.
        """
        waiting, suspects = dict(wave), set[int]()
        while waiting:
            self._replace_lost()
            alone, seats = sorted(suspects & waiting.keys()), len(self._seats)
            hands = [[index] for index in alone] or [list(waiting)[seat::seats] for seat in range(seats)]
            calls = (("solve", [(index, waiting[index]) for index in hand]) for hand in hands if hand)
            for seat, (_, hand), reply in self._deal(self._seats, calls):
                if reply.kind == "answer":
                    del waiting[reply.value[0]]
                    yield reply.value
                    continue
                self._settle(seat, reply)
                held = [index for index, _ in hand if index in waiting]
                suspects.update(held[: self._in_flight])  # an engine takes its questions in order
                if alone and held:
                    del waiting[held[0]]
                    error = f"ChildProcessError: two workers in turn died while answering it ({reply.value})"
                    yield held[0], {"error": error, "traceback": ""}

    def _deal(self, seats: list[int], calls: Iterable[Call]) -> Iterator[tuple[int, Call, Reply]]:
        """Gives each call to the next seat that is free, and yields the replies. It ends early if all are lost."""
        free, busy, calls = deque(seats), dict[int, Call](), iter(calls)
        while True:
            while free and (call := next(calls, None)):
                busy[seat := free.popleft()] = call
                self._transport.send(seat, call)
            if not busy:
                return
            for seat, reply in self._transport.receive(busy):
                yield seat, busy[seat] if reply.kind == "answer" else busy.pop(seat), reply
                if reply.kind == "returned":
                    free.append(seat)

    def _tell(self, seats: list[int], call: Call) -> Iterator[tuple[int, Reply]]:
        """Makes the same call of each seat."""
        return ((seat, reply) for seat, _, reply in self._deal(seats, [call] * len(seats)))

    def _settle(self, seat: int, reply: Reply) -> Any:
        """A call's result, or None if its worker was lost."""
        if reply.kind != "lost":
            return _result(reply)
        logger.warning("A worker was lost (%s); a new one will take its place.", reply.value)
        self._transport.stop(seat)
        self._seats.remove(seat)
        self._vacant.append(seat)
        return None

    def _replace_lost(self) -> None:
        """A seat whose new worker does not start stays empty."""
        fresh, self._vacant = self._vacant, []
        for seat in fresh:
            self._transport.start(seat)
        for call in (self._start, self._begin):
            for seat, reply in self._tell(fresh, call):
                if reply.kind != "returned":
                    cause = reply.value if reply.kind == "lost" else reply.value.text
                    self._transport.stop(seat)
                    fresh.remove(seat)
                    if not (fresh or self._seats):
                        raise ChildProcessError(f"the last worker was lost, and no new one starts ({cause})")
                    logger.warning("A new worker did not start (%s); the others take over.", cause)
        self._seats += fresh


def _result(reply: Reply) -> Any:
    if reply.kind == "raised":
        raise reply.value.error()
    return reply.value
