"""Workers as child processes of this one, each reached through two pipes."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from latentfuse.evaluation.run.host import Call, Host, Reply
from latentfuse.evaluation.settings import InputError
from latentfuse.runtime.allowance import cores

_PR_SET_PDEATHSIG = 1
_EXIT_SECONDS = 5  # for a worker that is ending by itself


class _Child(NamedTuple):
    process: BaseProcess
    calls: Connection
    replies: Connection


@contextmanager
def local_processes(device: str, workers: int) -> Iterator[Processes]:
    transport = Processes(device, workers)
    try:
        yield transport
        # The workers are idle, and end when their pipes close. That lets a user's code flush its own files.
        for child in transport.children.values():
            child.calls.close()
        for child in transport.children.values():
            child.process.join(_EXIT_SECONDS)
    finally:
        for seat in list(transport.children):
            transport.stop(seat)


class Processes:
    def __init__(self, device: str, workers: int) -> None:
        self.gpus = [] if device == "cpu" else _visible_gpus()
        self.device = "cuda" if self.gpus else device.replace("auto", "cpu")
        if self.device == "cuda" and len(self.gpus) < workers:
            raise InputError(
                f"--workers is {workers}, and each needs a GPU, but torch sees {len(self.gpus)}; "
                "lower it, or pass --device cpu"
            )
        self.neighbours = workers
        self.children: dict[int, _Child] = {}

    def environment(self, seat: int) -> dict[str, str]:
        """The variables that give a worker its own GPU and its share of the cores."""
        asked = os.environ.get("OMP_NUM_THREADS", "")
        share = cores() // self.neighbours
        threads = str(max(min(share, int(asked)) if asked.isdecimal() else share, 1))
        # Threads that OpenMP binds would take the same cores in every worker.
        variables = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "OMP_PROC_BIND": "false"}
        variables["TTY_COMPATIBLE"] = "0"  # or rich would draw a night's bar over the parent's own
        return variables | ({"CUDA_VISIBLE_DEVICES": self.gpus[seat]} if self.gpus else {})

    def start(self, seat: int) -> None:
        spawn = multiprocessing.get_context("spawn")
        # One pipe each way: a duplex one is a pair of sockets.
        (their_calls, calls), (replies, their_replies) = spawn.Pipe(duplex=False), spawn.Pipe(duplex=False)
        process = spawn.Process(target=_serve, args=(their_calls, their_replies), name=f"latentfuse-worker-{seat}")
        with their_calls, their_replies, _inherited(self.environment(seat)):
            process.start()
            self.children[seat] = _Child(process, calls, replies)

    def send(self, seat: int, call: Call) -> None:
        with suppress(BrokenPipeError):
            self.children[seat].calls.send(call)

    def receive(self, seats: Collection[int]) -> Iterator[tuple[int, Reply]]:
        children = {seat: self.children[seat] for seat in seats}
        wait([child.replies for child in children.values()], timeout=1)
        for seat, child in children.items():
            # A process that the worker forked can hold the pipe open after the worker's death.
            if not child.process.is_alive() or child.replies.poll():
                yield seat, _next_reply(child)

    def stop(self, seat: int) -> None:
        process, calls, replies = self.children.pop(seat)
        process.kill()
        process.join()
        calls.close()
        replies.close()


def _next_reply(child: _Child) -> Reply:
    with suppress(EOFError, OSError):
        if child.replies.poll():
            return child.replies.recv()
    child.process.join(_EXIT_SECONDS)
    code = child.process.exitcode or 0
    return Reply("lost", f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}")


def _visible_gpus() -> list[str]:
    """Each GPU as CUDA_VISIBLE_DEVICES names it: by number or by UUID."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")[:count]] if listed else list(map(str, range(count)))


@contextmanager
def _inherited(variables: dict[str, str]) -> Iterator[None]:
    """A process that starts in here has these variables from its first import on, and Ctrl-C held back."""
    variables = variables | {"PYTHONSAFEPATH": "1"}  # or a signal.py in the working directory would shadow Python's
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    resource_tracker.ensure_running()  # starting it would let Ctrl-C through again
    try:
        with _ctrl_c_held():
            yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _ctrl_c_held() -> Iterator[None]:
    """A child inherits this thread's mask. Other threads still take the signal, so Python's handler must wait too."""
    pressed: list[int] = []
    with ExitStack() as afterwards:
        afterwards.callback(lambda: signal.raise_signal(signal.SIGINT) if pressed else None)
        if threading.current_thread() is threading.main_thread():  # the only one that a handler interrupts
            handler = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
            afterwards.callback(signal.signal, signal.SIGINT, handler)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        afterwards.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def _serve(calls: Connection, replies: Connection) -> None:
    """A worker's process. Linux kills it when the parent dies; elsewhere it ends at its next use of a pipe."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    parent = multiprocessing.parent_process()
    # A terminal sends Ctrl-C to the workers too, but it is the parent that stops them.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    multiprocessing.set_start_method(None, force=True)  # a user's code gets the default, as it does with one worker
    del os.environ["PYTHONSAFEPATH"]
    host = Host()
    with suppress(EOFError, BrokenPipeError):
        while parent and parent.is_alive():
            for reply in host.serve(calls.recv()):
                replies.send(reply)
