"""Workers in real processes: children of the command, and actors on Ray."""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest
import torch

from latentfuse.evaluation.run import processes
from latentfuse.evaluation.settings import InputError


@pytest.fixture
def ray_address(run, monkeypatch):
    if not find_spec("ray"):
        pytest.skip("needs Ray")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on loopback, on Linux too
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "private_ray.py"], **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address


@pytest.mark.parametrize("on_ray", [False, True])
def test_a_question_that_kills_its_workers_and_a_reward_that_is_a_closure(run, unbroken, request, on_ray):
    words = ["--method", "ltpo,own_methods:Faulty", "--set", "steps=2", "reward=own_methods:doubt", "fault=kill"]
    cluster = ["--ray-address", request.getfixturevalue("ray_address")] if on_ray else []
    done = run.spawn(*words, "--workers", 2, *cluster)
    assert (done.returncode, done.stderr.count("A worker was lost")) == (1, 2), done.stderr
    assert run.untimed("own_methods.Faulty") == unbroken[:5] + unbroken[6:]
    assert (
        "two workers in turn died" in json.loads((run.folder / "own_methods.Faulty/errors.jsonl").read_text())["error"]
    )
    records, run.folder = run.untimed("ltpo"), run.folder.with_name("one-worker")
    assert run(*words[:-1], "--method", "ltpo") == 0
    assert run.untimed("ltpo") == records


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux kills a child when its parent dies")
@pytest.mark.parametrize("ending", ["ctrl-c", "ctrl-c while starting", "kill"])
def test_workers_hold_no_socket_and_end_with_the_command(run, ending):
    def ready():
        if "starting" in ending:
            return len(psutil.Process(command.pid).children()) == 3  # with multiprocessing's resource tracker
        return (run.mishaps / "hanging").exists()

    words = run.words("--method", "own_methods:Faulty", "--set", "fault=hang", "--workers", 2, "--concurrency", 1)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = subprocess.Popen([sys.executable, "-m", "latentfuse", *words], start_new_session=True, **pipes)
    try:
        while command.poll() is None and not ready():
            time.sleep(0.02)
        assert not any(child.net_connections("all") for child in psutil.Process(command.pid).children())
        command.kill() if ending == "kill" else os.killpg(command.pid, signal.SIGINT)
        _, errors = command.communicate(timeout=60)  # the workers hold these pipes open for as long as they live
    finally:
        with suppress(ProcessLookupError):
            os.killpg(command.pid, signal.SIGKILL)
    assert "Traceback" not in errors and "Warning" not in errors and "lost" not in errors
    if ending != "kill":
        assert command.returncode == 130
        assert errors.endswith("Interrupted.\n" if "starting" in ending else "the same command resumes.\n")


@pytest.mark.parametrize(
    ("listed", "gpus"), [(None, ["0", "1"]), ("5, 3", ["5", "3"]), ("GPU-a,2,-1,0", ["GPU-a", "2"])]
)
def test_each_worker_gets_one_of_the_visible_gpus(monkeypatch, listed, gpus):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": listed} if listed else {})
    transport = processes.Processes("auto", 2)
    assert transport.device == "cuda"
    assert [transport.environment(seat)["CUDA_VISIBLE_DEVICES"] for seat in range(2)] == gpus
    assert processes.Processes("cpu", 3).device == "cpu"
    with pytest.raises(InputError, match="--workers is 3, and each needs a GPU, but torch sees 2"):
        processes.Processes("auto", 3)


@pytest.mark.parametrize(("workers", "asked", "threads"), [(3, "", "2"), (2, "8", "4"), (2, "3", "3"), (9, "", "1")])
def test_each_worker_gets_a_share_of_eight_cores(monkeypatch, workers, asked, threads):
    monkeypatch.setattr(processes, "cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert processes.Processes("cpu", workers).environment(0)["OMP_NUM_THREADS"] == threads


def test_ctrl_c_that_another_thread_takes_waits_for_a_starting_worker():
    sent, finished = threading.Event(), False
    thread = threading.Thread(target=lambda: (sent.wait(), signal.raise_signal(signal.SIGINT)))
    thread.start()
    with pytest.raises(KeyboardInterrupt), processes._inherited({}):
        sent.set()
        thread.join()
        signal.pthread_sigmask(signal.SIG_BLOCK, [])  # runs the handlers that are due
        finished = True
    assert finished
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
