"""Workers as actors on a Ray cluster that is already running."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from latentfuse.evaluation.run.host import Call, Host, Reply
from latentfuse.evaluation.settings import InputError

_PLACEMENT_SECONDS = 60  # for a lost worker's replacement, whose node may be gone


def cluster_address(address: str | None) -> str | None:
    """The cluster to join. None for the addresses at which Ray would start a cluster, and not join one."""
    address = (address or "").strip()
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    return None if address in ("", "local") else address


@contextmanager
def ray_actors(address: str, device: str, workers: int) -> Iterator[Actors]:
    """Ray kills the actors when this process leaves the cluster or dies."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
        yield Actors(device, workers)
    finally:
        ray.shutdown()


class Actors:
    def __init__(self, device: str, workers: int) -> None:
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = int(sum(node.get("GPU", 0) for node in nodes))
        on_gpu = device == "cuda" or (device == "auto" and gpus > 0)
        if on_gpu and gpus < workers:
            raise InputError(f"--workers is {workers}, and each needs a GPU, but the cluster has {gpus}")
        cores = [int(node.get("CPU", 0)) for node in nodes]
        shares = [share for share in range(1, max(cores) + 1) if sum(n // share for n in cores) >= workers]
        if not shares:
            raise InputError(f"--workers is {workers}, and each needs a core, but the cluster has {sum(cores)}")
        self.device, self.neighbours = "cuda" if on_gpu else "cpu", min(max(cores) // shares[-1], workers)
        # Ray also sets a worker's thread count to its cores.
        self._host: Any = ray.remote(num_cpus=1 if on_gpu else shares[-1], num_gpus=int(on_gpu))(Host)
        self._actors: dict[int, Any] = {}
        self._streams: dict[int, Any] = {}

    def start(self, seat: int) -> None:
        import ray

        replaces, self._actors[seat] = seat in self._actors, self._host.remote()
        if replaces and not ray.wait([self._actors[seat].__ray_ready__.remote()], timeout=_PLACEMENT_SECONDS)[0]:
            self.stop(seat)

    def send(self, seat: int, call: Call) -> None:
        self._streams[seat] = self._actors[seat].serve.remote(call)

    def receive(self, seats: Collection[int]) -> Iterator[tuple[int, Reply]]:
        import ray

        streams = {self._streams[seat]: seat for seat in seats}
        ready: list[Any] = ray.wait(list(streams), timeout=1)[0]
        for stream in ready:
            try:
                reply = ray.get(next(stream))
            except ray.exceptions.RayError as error:
                reply = Reply("lost", f"{type(error).__name__}: {str(error).strip().splitlines()[-1]}")
            yield streams[stream], reply

    def stop(self, seat: int) -> None:
        import ray

        ray.kill(self._actors[seat])
