"""Several workers on Ray, behind a single worker's interface."""

from __future__ import annotations

import logging
import os
import secrets
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest import mock

import psutil

from latentfuse.evaluation.recording import Outcome
from latentfuse.evaluation.settings import EngineSettings, InputError, RunSettings
from latentfuse.evaluation.worker import Wave, Worker
from latentfuse.question import Question

logger = logging.getLogger("latentfuse")

_BEYOND_LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # on Linux too; Ray reads it when imported


def check_cluster(engine: EngineSettings, run: RunSettings) -> None:
    if find_spec("ray") is None:
        raise InputError("--workers and --ray-address need Ray; install the extra with: pip install '.[ray]'")
    if engine.device not in ("auto", "cpu", "cuda"):
        raise InputError(f"--device is {engine.device}, but Ray gives each worker its own GPU; use auto, cpu or cuda")
    if _is_private(run) and run.workers > (most := max(_cores(), 8)):
        raise InputError(f"--workers is {run.workers}, and one machine takes {most} at most; add --ray-address")


@contextmanager
def connected(run: RunSettings) -> Iterator[None]:
    """Joins a cluster, or starts a private one: on loopback, behind a token, and in touch with no other host."""
    environment = {"RAY_USAGE_STATS_ENABLED": "0"}
    options: dict[str, Any] = {"address": run.ray_address}
    if _is_private(run):
        environment |= {_BEYOND_LOOPBACK: "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        # On finding what looks like a TPU, Ray asks the cloud's metadata server about it.
        resources = {"num_cpus": max(_cores(), run.workers), "resources": {"TPU": 0}}
        options = {"address": "local", "include_dashboard": False, **resources}
    with mock.patch.dict(os.environ, environment):
        import ray

        # Ray's API server, which we do not need, queries cloud metadata addresses even with statistics off.
        with mock.patch.object(_node_class(_is_private(run)), "start_api_server", create=True):
            try:
                ray.init(**options, logging_level=logging.ERROR)
                yield
            finally:
                ray.shutdown()


def _node_class(private: bool) -> type:
    """Ray's Node. A private cluster is refused unless it would stay on loopback, and start no API server."""
    import ray._private.node

    node = ray._private.node.Node
    head = getattr(node, "start_head_processes", None)
    if private and not (head and "start_api_server" in head.__code__.co_names):
        raise InputError(
            f"Ray {ray.__version__} cannot be kept from starting its API server, which contacts other hosts; "
            "install Ray 2.61, or start a cluster yourself and pass --ray-address"
        )
    if private and getattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", True):
        raise InputError(
            "Ray was imported before the run began, and would listen beyond loopback; "
            "import it inside your functions, or start a cluster yourself and pass --ray-address"
        )
    return node


def _is_private(run: RunSettings) -> bool:
    return run.ray_address in (None, "", "local")


def _cores() -> int:
    return psutil.cpu_count(logical=False) or 1


class Cluster:
    def __init__(self, engine: EngineSettings, run: RunSettings, shortest: Question) -> None:
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = int(sum(node.get("GPU", 0) for node in nodes))
        on_gpu = engine.device == "cuda" or (engine.device == "auto" and gpus > 0)
        if on_gpu and gpus < run.workers:
            raise InputError(f"--workers is {run.workers}, and each needs a GPU, but the cluster has {gpus}")
        cores = [int(node.get("CPU", 0)) for node in nodes]
        shares = [share for share in range(1, max(cores) + 1) if sum(n // share for n in cores) >= run.workers]
        if not shares:
            raise InputError(f"--workers is {run.workers}, and each needs a core, but the cluster has {sum(cores)}")
        # Ray also sets a worker's thread count to its cores.
        actor = ray.remote(num_cpus=1 if on_gpu else shares[-1], num_gpus=int(on_gpu))(Worker)
        self.actors: list[Any] = [actor.remote(engine, shortest) for _ in range(run.workers)]
        try:
            self.descriptions = ray.get([actor.describe.remote() for actor in self.actors])
        except ray.exceptions.RayActorError as error:
            raise InputError(f"a worker could not start: {error}") from None

    def describe(self) -> dict[str, Any]:
        first = self.descriptions[0]
        kinds = sorted({description["hardware"]["hardware"] for description in self.descriptions})
        return first | {"hardware": first["hardware"] | {"hardware": "; ".join(kinds)}}

    def begin(self, *arguments: Any) -> None:
        for actor, call in [(actor, actor.begin.remote(*arguments)) for actor in self.actors]:
            self._result(actor, call)

    def next_wave(self, *arguments: Any) -> range:
        while (wave := self._result(self.actors[0], self.actors[0].next_wave.remote(*arguments))) is None:
            pass
        return wave

    def solve(self, wave: Wave) -> Generator[tuple[int, Outcome], None, None]:
        """Deals the questions out in turn. Those that a dead worker held are dealt again to the others."""
        import ray

        waiting = dict(wave)
        while waiting:
            hands = [list(waiting.items())[seat :: len(self.actors)] for seat in range(len(self.actors))]
            dealt = zip(self.actors, hands, strict=True)
            streams: dict[Any, Any] = {actor.solve.remote(hand): actor for actor, hand in dealt if hand}
            while streams:
                ready: list[Any] = ray.wait(list(streams), timeout=1)[0]  # wakes now and then for Ctrl-C
                for stream in ready:
                    try:
                        index, outcome = ray.get(next(stream))
                    except StopIteration:
                        del streams[stream]
                    except ray.exceptions.RayError as error:
                        self._drop(streams.pop(stream), error)
                    else:
                        del waiting[index]
                        yield index, outcome

    def _result(self, actor: Any, call: Any) -> Any:
        """None if the worker died. An error that it raised is raised here."""
        import ray

        try:
            return ray.get(call)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            self._drop(actor, error)
            return None

    def _drop(self, actor: Any, error: Exception) -> None:
        self.actors.remove(actor)
        if not self.actors:
            raise ChildProcessError(f"the last worker was lost: {error}")
        logger.warning("A worker was lost (%s); the other %d take over.", type(error).__name__, len(self.actors))
