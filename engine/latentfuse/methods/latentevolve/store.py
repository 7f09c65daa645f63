"""A memory's folder. Data files are written first and never changed; replacing the manifest is what commits them.

memory.json                the manifest
episodes-N.safetensors     one wave's episodes, from number N on; the next such file starts where it ends
weaver-Q/                  the weaver as trained after Q questions
pending-I.safetensors      the episode of question I, until its wave is committed
copying                    present while another memory's files are being copied in
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from xxhash import xxh3_64_hexdigest

from latentfuse.durable import naming, replace_file, sync

FORMAT = 1
MANIFEST = "memory.json"
MAPS = "maps.safetensors"  # in a weaver's folder
WEAVER = re.compile(r"weaver-\d{8}")
_NUMBERED = re.compile(r"(episodes|pending|weaver)-(\d{8})(\.safetensors(\.part)?)?")
_COPYING = "copying"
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
        for name in ("latents", "done", "questions", "first_file", "oldest", "archived"):
            if not isinstance(count := getattr(self, name), int) or count < 0:
                raise ValueError(f"its {name} is {count!r}, not a count")
        if self.backbone is not None and not {"name", "fingerprint"} <= dict(self.backbone).keys():
            raise ValueError("its backbone lacks a name or a fingerprint")
        if not isinstance(self.nights, list):
            raise ValueError("its nights are not a list")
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
                # A count that went missing must not pass for zero.
                return Manifest(**{field.name: stored[field.name] for field in fields(Manifest)})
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
        manifest, marker = Manifest(latents), self.folder / _COPYING  # which `commit` removes
        if not marker.exists() and any(kind != "pending" for kind, _, _ in self.numbered()):
            raise ValueError(
                f"{self.folder / MANIFEST} is missing, though the memory's other files are there; "
                "restore it, or start a new memory in another folder"
            )
        if source:
            manifest = replace(source.verified(), source=str(source.folder), done=0)
            marker.touch()
            for path in source.data_files(manifest):
                _link(path, self.folder / path.relative_to(source.folder))
        self.commit(manifest)

    def verified(self) -> Manifest:
        """The manifest, once every file that it lists is known to be whole, and it is known to be the latest."""
        # A wave that was killed leaves one file of episodes beyond the manifest, and never a second.
        newest = max((number for kind, number, _ in self.numbered() if kind == "episodes"), default=0)
        manifest = self.manifest()
        if newest > manifest.archived:
            raise ValueError(
                f"{self.folder / MANIFEST} is older than {self.episodes_path(newest).name} beside it; "
                "restore the latest one, or start a new memory in another folder"
            )
        for first, _ in self.files(manifest.first_file, manifest.archived):
            read_episode(self.episodes_path(first), 0)
        if manifest.weaver:
            require_weaver_files(self.folder / manifest.weaver)
        return manifest

    def data_files(self, manifest: Manifest) -> list[Path]:
        """The files of the episodes and the weaver that `manifest` lists."""
        episodes = [self.episodes_path(first) for first, _ in self.files(manifest.first_file, manifest.archived)]
        weaver = sorted((self.folder / manifest.weaver).rglob("*")) if manifest.weaver else []
        return [*episodes, *filter(Path.is_file, weaver)]

    def numbered(self) -> list[tuple[str, int, Path]]:
        """The kind, number and path of each data file and weaver in the folder, whether committed or not."""
        matches = filter(None, map(_NUMBERED.fullmatch, os.listdir(self.folder)))
        return [(match[1], int(match[2]), self.folder / match[0]) for match in matches]

    def sweep(self, manifest: Manifest) -> None:
        """Delete the files that the manifest has left behind, now or before a kill."""
        # Only an older weaver has been superseded.
        weaver = int(manifest.weaver.removeprefix("weaver-")) if manifest.weaver else 0
        first_needed = {"episodes": manifest.first_file, "pending": manifest.done, "weaver": weaver}
        for kind, number, path in self.numbered():
            if number < first_needed[kind]:
                shutil.rmtree(path) if kind == "weaver" else path.unlink()

    def commit(self, manifest: Manifest) -> None:
        sync(self.folder)  # the names of the files that it lists
        replace_file(self.folder / MANIFEST, [json.dumps(asdict(manifest), indent=1)])
        (self.folder / _COPYING).unlink(missing_ok=True)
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
                _check(_contents(file).get("keys_digest"), keys)
            yield first, keys
            first += len(keys)


def write_episodes(path: Path, episodes: Sequence[Episode]) -> None:
    base, refined = np.stack([it.base for it in episodes]), np.stack([it.refined for it in episodes])
    tensors = {"keys": base[:, 0].copy(), "base": base, "refined": refined}
    # One entry, since several are written in no fixed order.
    contents = {"format": FORMAT, "notes": [it.note for it in episodes], "keys_digest": _digest(tensors["keys"])}
    contents["digests"] = [_digest(*rows) for rows in zip(base, refined, strict=True)]
    replace_file(path, [save(tensors, {"latentfuse": json.dumps(contents)})])


def read_episode(path: Path, row: int) -> Episode:
    with _open(path) as file:
        base, refined, contents = file.get_slice("base")[row], file.get_slice("refined")[row], _contents(file)
        _check(contents["digests"][row] if "digests" in contents else None, base, refined)
        return Episode(base, refined, contents["notes"][row])


def require_weaver_files(folder: Path) -> None:
    """Names the first file of a saved weaver that is missing or cut short. transformers' own errors name none."""
    with reading(folder / "config.json") as path:
        json.loads(path.read_bytes())["model_type"]
    weights = {"model.safetensors"}
    if (index := folder / "model.safetensors.index.json").exists():
        with reading(index):
            weights = set(json.loads(index.read_bytes())["weight_map"].values())
    for name in (MAPS, *sorted(weights)):
        with _open(folder / name):
            pass


def summary(path: str | os.PathLike[str], newest: int = 5) -> dict[str, Any]:
    """What the memory at `path` holds, with the notes of its `newest` episodes."""
    store = Store(find_memory(path))
    manifest, notes = store.verified(), []
    for first, _ in store.files(manifest.first_file, manifest.archived):
        with _open(store.episodes_path(first)) as file:
            numbered = enumerate(_contents(file)["notes"], first)
            notes += [{"episode": n, **note} for n, note in numbered if n >= manifest.oldest]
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


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        with naming(target):
            shutil.copyfile(source, target)


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turns any failure to read one of a memory's files into a line that names it."""
    try:
        yield path
    except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"{path} is missing or damaged ({cause}); restore it, or start a new memory") from None


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    with reading(path), safe_open(path, "numpy") as file:
        yield file


def _contents(file: Any) -> dict[str, Any]:
    return json.loads(file.metadata()["latentfuse"])


def _digest(*arrays: np.ndarray) -> str:
    return xxh3_64_hexdigest(b"".join(array.tobytes() for array in arrays))


def _check(digest: str | None, *arrays: np.ndarray) -> None:
    """Catches damage that leaves a file's length as it was. An older memory's files have no digests."""
    if digest not in (None, _digest(*arrays)):
        raise ValueError("its numbers are not those that were written")
