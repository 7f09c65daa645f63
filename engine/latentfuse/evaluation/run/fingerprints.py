"""Digests of the files that a run's answers depend on, which can change while the settings stay as they were."""

from __future__ import annotations

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from latentfuse.durable import file_digest, replace_file
from latentfuse.evaluation.run.own_code import own_code
from latentfuse.evaluation.run.provenance import is_sampled_whole
from latentfuse.methods.latentevolve import LatentEvolve
from latentfuse.methods.latentevolve.store import MANIFEST, Store
from latentfuse.repository import ADAPTER_CONFIG, CONFIG, Repository

# What transformers can read from a checkpoint's folder. A model card, a log or a trainer's state changes no answer.
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.index.json", "*config.json")
_TOKENIZER = ("*tokenizer*", "*vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json", "*tokens*.json")
_TEMPLATES = ("chat_template*", "*.jinja", "additional_chat_templates/*")
_TRAINER_STATE = ("optimizer", "scheduler", "scaler", "rng_state", "random_states", "training_args")

_SETTLED_SECONDS = 2  # the coarsest clock of a file system: a second write within one tick leaves the times alike
_TOGETHER_SECONDS = 0.1  # files written this close together were copied or checked out together


@dataclass(frozen=True)
class Source:
    """One thing that answers depend on: a model, a weaver, a memory to start from, or the user's code."""

    files: dict[str, Path] = field(default_factory=dict)  # by the name that messages use
    labels: dict[str, str] = field(default_factory=dict)  # what is known without a digest, such as a revision
    times: dict[str, float] = field(default_factory=dict)  # when each part last changed

    def newer_than(self, moment: float) -> list[str]:
        """The parts that changed after `moment`, which is all the evidence for answers stored with no digests."""
        return [name for name, changed in self.times.items() if changed > moment + _TOGETHER_SECONDS]


def model_source(name: str, sampled: bool = False) -> Source | None:
    """None if `name` cannot be found from here. With `sampled`, the run's settings hold its sampled digest."""
    if (own := _own_source(name, None, sampled)) is None:
        return None
    try:
        base = (files := Repository(name)).base
    except ValueError:  # loading the model reports it
        return own
    if base is not files:
        if (under := _own_source(base.name, base.revision)) is None:
            return None
        for mine, theirs in zip(vars(own).values(), vars(under).values(), strict=True):
            mine.update({f"the base model's {part}": value for part, value in theirs.items()})
    return own


def _own_source(name: str, revision: str | None, sampled: bool = False) -> Source | None:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return _hub_source(name, revision, CONFIG) or _hub_source(name, revision, ADAPTER_CONFIG)
    paths = {path for pattern in (*_WEIGHTS, *_TOKENIZER, *_TEMPLATES) for path in folder.glob(pattern)}
    for index in folder.glob("*.index.json"):  # shards can have any name
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # loading the model reports these
            paths |= {folder / shard for shard in json.loads(index.read_bytes())["weight_map"].values()}
    files = {
        str(path).removeprefix(f"{folder}/"): path
        for path in sorted(paths)
        if path.is_file() and not path.name.startswith((".", *_TRAINER_STATE))
    }
    unproven = {name: path for name, path in files.items() if not (sampled and is_sampled_whole(path))}
    return Source(files, times=_times(unproven))


def _times(files: dict[str, Path]) -> dict[str, float]:
    return {name: path.stat().st_mtime for name, path in files.items()}


def _hub_source(name: str, revision: str | None, file: str) -> Source | None:
    """The revision that transformers would load: the hub's newest, or the cache's when the hub is out of reach."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    newest = config = None
    with suppress(Exception):  # whatever the fault, transformers too goes on with the cache, or reports it
        newest = get_hf_file_metadata(hf_hub_url(name, file, revision=revision)).commit_hash
    with suppress(ValueError):  # not a hub id
        config = try_to_load_from_cache(name, file, revision=revision)
    if not isinstance(config, str):
        return Source(labels={"revision": newest}) if newest else None
    snapshot, changed = Path(config).parent, -math.inf
    if newest not in (None, snapshot.name):  # it has never been loaded here
        changed = math.inf
    elif revision is None and any(other != snapshot and other.is_dir() for other in snapshot.parent.iterdir()):
        changed = (snapshot.parents[1] / "refs" / "main").stat().st_mtime  # when it replaced another in the cache
    return Source(labels={"revision": newest or snapshot.name}, times={"revision": changed})


def method_sources(method: object, total: int) -> dict[str, Source | None]:
    """What a method reads besides the model, in a run of `total` questions."""
    files, names = own_code(method)
    labels = {"functions": ", ".join(names)} if names else {}
    sources: dict[str, Source | None] = {"code": Source(files, labels, _times(files))}
    if isinstance(method, LatentEvolve):
        if method.memory:
            store = Store(Path(method.memory))
            paths = [store.folder / MANIFEST, *store.data_files(store.manifest())]
            files = {str(path.relative_to(store.folder)): path for path in paths}
            sources["memory"] = Source(files, times=_times(files))
        if method.reads_weaver(total):
            sources["weaver"] = model_source(method.weaver)
    return sources


class Digests:
    """Reads a file again only if its size, inode or times have changed. No tool can set the change time back."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._known: dict[str, str] = {}  # each digest by its file's name and status
        self._used: dict[str, str] = {}
        with suppress(OSError, ValueError, TypeError):  # without this cache, the files are read again
            self._known = dict(json.loads(path.read_bytes()))

    def of(self, source: Source) -> dict[str, str]:
        with ThreadPoolExecutor(8) as pool:
            digests = list(pool.map(self._digest, source.files.values()))
        return source.labels | dict(zip(source.files, digests, strict=True))

    def save(self) -> None:
        if not self._used.items() <= self._known.items():
            with suppress(OSError):  # a run can do without its cache
                replace_file(self._path, [json.dumps(self._known | self._used, indent=1)])

    def _digest(self, path: Path) -> str:
        status = path.stat()
        key = f"{path.absolute()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if isinstance(known := self._known.get(key) or self._used.get(key), str):
            return known
        settled = time.time() - status.st_ctime > _SETTLED_SECONDS
        digest = file_digest(path)
        if settled:
            self._used[key] = digest
        return digest
