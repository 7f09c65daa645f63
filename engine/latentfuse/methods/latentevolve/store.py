"""A memory's folder. Data files are written first and never changed; replacing the manifest is what commits them.

memory.json                the manifest
episodes-N.safetensors     one wave's episodes, from number N on; the next such file starts where it ends
weaver-Q/                  the weaver as trained after Q questions
pending-I.safetensors      the episode of question I, until its wave is committed
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from latentfuse.durable import replace_file, sync

FORMAT = 1
MANIFEST = "memory.json"
WEAVER = re.compile(r"weaver-\d{8}")
MOST_EPISODES = 1_000_000


@dataclass(frozen=True)
class Episode:
    """fp32. Rows from `note["length"]` on are zero: the answer was shorter than L. The key e is `base[0]`."""

    base: np.ndarray  # [L, hidden]
    refined: np.ndarray  # [L, hidden]
    note: dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    """Episodes are numbered in the order of archiving. Those from `oldest` up to `archived` are in the memory."""

    latents: int
    backbone: dict[str, str] | None = None  # its name and fingerprint, from the first wave on
    source: str | None = None  # the memory that this one started as a copy of
    done: int = 0  # questions committed in this folder
    questions: int = 0  # those learnt from, the source's included
    first_file: int = 0
    oldest: int = 0
    archived: int = 0
    weaver: str | None = None  # its folder
    nights: list[dict[str, Any]] = field(default_factory=list)
    format: int = FORMAT

    def __post_init__(self) -> None:
        if self.weaver is not None and not WEAVER.fullmatch(self.weaver):  # a path could lead out of the folder
            raise ValueError(f"its weaver is {self.weaver!r}, not a name such as weaver-00000200")
        if not 0 <= (episodes := self.archived - self.oldest) <= MOST_EPISODES:
            raise ValueError(f"it counts {episodes:,} episodes, and a memory holds at most {MOST_EPISODES:,}")


def find_memory(path: str | os.PathLike[str]) -> Path:
    """The memory at `path`, or the only one in the run or method folder there."""
    given = Path(path).expanduser().resolve()
    for pattern in (MANIFEST, f"memory/{MANIFEST}", f"*/memory/{MANIFEST}"):
        found = sorted(manifest.parent for manifest in given.glob(pattern))
        if len(found) > 1:
            raise ValueError(f"{path} holds {len(found)} memories; choose one of {', '.join(map(str, found))}")
        if found:
            return found[0]
    raise ValueError(f"{path} holds no LatentEvolve memory; give a folder with a {MANIFEST}, or the run that made one")


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def manifest(self) -> Manifest:
        path = self.folder / MANIFEST
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] <= FORMAT:
                return Manifest(**stored)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or is not a LatentEvolve memory: {error}") from None
        raise ValueError(f"{path} has format {stored['format']}, and this release reads {FORMAT}; upgrade latentfuse")

    def require_latents(self, latents: int) -> None:
        if (stored := self.manifest().latents) != latents:
            raise ValueError(
                f"the memory {self.folder} was made with latents={stored}, not {latents}; "
                f"set latents={stored}, or start a new memory"
            )

    def create(self, latents: int, source: Store | None) -> None:
        """Start empty, or as `source` is now. Files are hard links to its own, where the file system allows."""
        self.folder.mkdir(parents=True, exist_ok=True)
        manifest = Manifest(latents)
        if source:
            manifest = replace(source.manifest(), source=str(source.folder), done=0)
            for first, _ in source.files(manifest.first_file, manifest.archived):
                _link(source.episodes_path(first), self.episodes_path(first))
            if manifest.weaver:
                weaver = manifest.weaver
                shutil.copytree(source.folder / weaver, self.folder / weaver, copy_function=_link, dirs_exist_ok=True)
        self.commit(manifest)

    def commit(self, manifest: Manifest) -> None:
        sync(self.folder)  # the names of the files that it lists
        replace_file(self.folder / MANIFEST, [json.dumps(asdict(manifest), indent=1)])
        sync(self.folder)

    def episodes_path(self, first: int) -> Path:
        return self.folder / f"episodes-{first:08d}.safetensors"

    def pending_path(self, index: int) -> Path:
        return self.folder / f"pending-{index:08d}.safetensors"

    def files(self, first: int, end: int) -> Iterator[tuple[int, np.ndarray]]:
        """Each file's first number and its keys, from the file that starts at `first` up to episode `end`."""
        while first < end:
            with _open(self.episodes_path(first)) as file:
                if not len(keys := file.get_tensor("keys")):
                    raise SafetensorError("no episodes")
            yield first, keys
            first += len(keys)


def write_episodes(path: Path, episodes: Sequence[Episode]) -> None:
    base, refined = np.stack([it.base for it in episodes]), np.stack([it.refined for it in episodes])
    tensors = {"keys": base[:, 0].copy(), "base": base, "refined": refined}
    # One entry, since several are written in no fixed order.
    metadata = {"latentfuse": json.dumps({"format": FORMAT, "notes": [it.note for it in episodes]})}
    replace_file(path, [save(tensors, metadata)])


def read_episode(path: Path, row: int) -> Episode:
    with _open(path) as file:
        return Episode(file.get_slice("base")[row], file.get_slice("refined")[row], _notes(file)[row])


def summary(path: str | os.PathLike[str], newest: int = 5) -> dict[str, Any]:
    """What the memory at `path` holds, with the notes of its `newest` episodes."""
    store = Store(find_memory(path))
    manifest, notes = store.manifest(), []
    for first, _ in store.files(manifest.first_file, manifest.archived):
        with _open(store.episodes_path(first)) as file:
            notes += [{"episode": n, **note} for n, note in enumerate(_notes(file), first) if n >= manifest.oldest]
    return {
        "folder": str(store.folder),
        "format": manifest.format,
        "backbone": manifest.backbone and manifest.backbone["name"],
        "latents": manifest.latents,
        "source": manifest.source,
        "questions": manifest.questions,
        "episodes": len(notes),
        "evicted": manifest.oldest,
        "mean_quality": sum(note["quality"] for note in notes) / len(notes) if notes else None,
        "bytes": sum(file.stat().st_size for file in store.folder.rglob("*") if file.is_file()),
        "weaver": manifest.weaver,
        "nights": manifest.nights,
        "newest": notes[max(len(notes) - newest, 0) :],
    }


def _link(source: str | Path, target: str | Path) -> None:
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (FileNotFoundError, SafetensorError) as error:
        raise ValueError(f"{path} is missing or damaged ({error}); restore it, or start a new memory") from None


def _notes(file: Any) -> list[dict[str, Any]]:
    return json.loads(file.metadata()["latentfuse"])["notes"]
