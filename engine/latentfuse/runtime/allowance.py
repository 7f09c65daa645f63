"""The cores and memory that this process may use. Slurm, containers and systemd allow less than the machine has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

PROCESS = Path("/proc/self")
CPUS = Path("/sys/devices/system/cpu")

# A cgroup's files for its limit and its usage, and memory.stat's names for the file cache: two lists of it, and
# the part that is mapped, as weights are.
_MEMORY = (
    ("memory.max", "memory.current", "active_file", "inactive_file", "file_mapped"),
    ("memory.high", "memory.current", "active_file", "inactive_file", "file_mapped"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file", "total_mapped_file"),
)


def cores() -> int:
    """Physical cores in the affinity mask, or the whole cores of the tightest CPU quota if those are fewer."""
    counts = [len(set(map(_core, os.sched_getaffinity(0)))) if psutil.LINUX else psutil.cpu_count(logical=False) or 1]
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, and v1
            with suppress(OSError, ValueError):  # with no quota, v2 says "max" and v1 says -1
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                counts += [quota // period] if quota > 0 else []
    return max(min(counts), 1)


def fit_threads() -> None:
    """torch counts the machine's cores whatever the quota, and the system then stalls all its threads in turn."""
    import torch

    if not os.environ.get("OMP_NUM_THREADS") and torch.get_num_threads() > (allowed := cores()):
        torch.set_num_threads(allowed)


def free_memory() -> int:
    """Bytes that are free on the machine and under every cgroup's limit. Other processes draw on them too."""
    room = [psutil.virtual_memory().available]
    for folder in _cgroups("memory"):
        for limit, usage, *cache in _MEMORY:
            with suppress(OSError, ValueError):  # with no limit, v2 says "max"
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                active, inactive, mapped = _statistics(folder, cache)
                room.append(free + max(active + inactive - mapped, 0))  # the cache gives way
    return min(room)


def _statistics(folder: Path, names: list[str]) -> list[int]:
    found = dict(line.split() for line in _lines(folder / "memory.stat"))
    return [int(found.get(name, 0)) for name in names]


def _core(cpu: int) -> str:
    """A name that the hardware threads of one core share."""
    return "".join(_lines(CPUS / f"cpu{cpu}/topology/thread_siblings_list")) or str(cpu)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of each one above it, since all their limits apply."""
    # A line is ID:CONTROLLERS:PATH, with no controllers in v2.
    memberships = [line.split(":", 2) for line in _lines(PROCESS / "cgroup")]
    paths = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
    # A line is ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS.
    for line in _lines(PROCESS / "mountinfo"):
        mount, system = (part.split(" ") for part in line.split(" - ", 1))
        in_v1 = system[0] == "cgroup" and controller in system[-1].split(",")
        if path := paths.get(controller) if in_v1 else system[0] == "cgroup2" and paths.get(""):
            root, top = mount[3:5]  # a container mounts only its own part of the tree
            own = path.relative_to(root) if path.is_relative_to(root) else Path()
            yield from (top / folder for folder in (own, *own.parents))


def _lines(path: Path) -> list[str]:
    """No lines where the system has no such file."""
    try:
        return os.fsdecode(path.read_bytes()).split("\n")[:-1]
    except OSError:
        return []
