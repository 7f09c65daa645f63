"""The cores and memory that a run takes, under the cgroup files that Slurm and containers would give it."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from latentfuse import Question
from latentfuse.evaluation.run.worker import Worker
from latentfuse.evaluation.settings import EngineSettings
from latentfuse.runtime import allowance
from latentfuse.runtime.kv.budget import free_bytes

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="cgroups are Linux's")

MIB = 1 << 20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """32 cores of two hardware threads each and 4,096 MiB. The process is in /job/step/task of both cgroup versions."""

    def write(files, root="/"):
        mounts = {"v2": "cgroup2 cgroup2 rw", "cpu": "cgroup none rw,cpu,cpuacct", "memory": "cgroup none rw,memory"}
        lines = [f"30 1 0:1 {root} {tmp_path / name} rw shared:1 - {kind}\n" for name, kind in mounts.items()]
        groups = "3:cpuset:/other\n2:cpu,cpuacct:/job/step/task\n1:memory:/job/step/task\n0::/job/step/task\n"
        cpus = {f"cpu{n}/topology/thread_siblings_list": f"{n % 32},{n % 32 + 32}" for n in range(64)}
        for name, text in ({"mountinfo": "".join(lines), "cgroup": groups} | cpus | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".strip() + "\n")

    monkeypatch.setattr(allowance, "PROCESS", tmp_path)
    monkeypatch.setattr(allowance, "CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4096 * MIB))
    return write


def v1_quota(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "root", "cores"),
    [
        ({}, "/", 32),
        ({"v2/job/step/task/cpu.max": "max 100000", "v2/job/cpu.max": "300000 50000"}, "/", 6),
        ({"v2/job/step/cpu.max": "250000 100000", "v2/job/cpu.max": "800000 100000"}, "/", 2),
        ({"v2/cpu.max": "50000 100000"}, "/", 1),
        ({"v2/other/cpu.max": "100000 100000", "v2/cpu.max": "9900000 100000"}, "/", 32),
        (v1_quota("job/step/task", -1) | v1_quota("job", 400000), "/", 4),
        (v1_quota("task", 300000) | v1_quota(".", 500000), "/job/step", 3),
        (v1_quota(".", 500000), "/elsewhere", 5),
    ],
)
def test_cores_under_quotas(machine, files, root, cores):
    machine(files, root)
    assert allowance.cores() == cores


@pytest.mark.parametrize(("mask", "cores"), [({4, 5, 36, 37}, 2), ({4, 5, 6, 7}, 4)])
def test_cores_under_an_affinity(machine, monkeypatch, mask, cores):
    machine({})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: mask)
    assert allowance.cores() == cores


def test_a_real_affinity():
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(mask)])
    try:
        assert allowance.cores() == 1
    finally:
        os.sched_setaffinity(0, mask)


V2 = {"v2/job/step/task/memory.max": "max", "v2/job/step/task/memory.current": MIB, "v2/job/memory.current": 900 * MIB}
V1 = {"memory/job/memory.limit_in_bytes": 1000 * MIB, "memory/job/memory.usage_in_bytes": 900 * MIB}
CACHE = f"active_file {100 * MIB}\ninactive_file {400 * MIB}\nfile_mapped {200 * MIB}"


@pytest.mark.parametrize(
    ("files", "free"),
    [
        (V2, 4096),
        (V2 | {"v2/job/memory.max": 1000 * MIB}, 100),
        (V2 | {"v2/job/memory.max": 1000 * MIB, "v2/job/memory.stat": CACHE}, 400),
        (V2 | {"v2/job/memory.max": "max", "v2/job/memory.high": 800 * MIB}, 0),
        (V1 | {"memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {50 * MIB}"}, 150),
        (V1 | {"memory/job/memory.limit_in_bytes": 9223372036854771712}, 4096),
    ],
)
def test_free_memory_under_limits(machine, files, free):
    machine(files)
    assert free_bytes(torch.device("cpu")) == free * MIB


def worker(checkpoint, *neighbours):
    return Worker(EngineSettings(checkpoint, "float32", "cpu"), Question("Why?"), *neighbours)


def test_the_pools_of_a_machine_s_workers_together_take_half_of_what_is_free(machine, tiny_checkpoint):
    machine(V1 | {"memory/job/memory.usage_in_bytes": 968 * MIB})
    for neighbours in (4, 1):
        pool = worker(tiny_checkpoint, neighbours).engine.scheduler.runner.kv.nbytes
        assert pool * neighbours == pytest.approx(16 * MIB, rel=0.01)


@pytest.mark.parametrize(("asked", "threads"), [("", 1), ("2", 2)])
def test_one_engine_keeps_to_the_quota_unless_told_otherwise(machine, tiny_checkpoint, monkeypatch, asked, threads):
    machine({"v2/job/cpu.max": "100000 100000"})
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    torch.set_num_threads(2)
    assert worker(tiny_checkpoint).describe()["hardware"]["hardware"].endswith(f", {threads} threads")
