"""Days and nights in turn, on one memory's folder."""

import hashlib
import os
import shutil
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from latentfuse import Compute, Engine, Solution
from latentfuse.methods.latentevolve import LatentEvolve
from latentfuse.methods.latentevolve.day import Day, Lesson
from latentfuse.methods.latentevolve.memory import Memory
from latentfuse.methods.latentevolve.night import consolidate, require_weaver
from latentfuse.methods.latentevolve.shifts import ShiftDay
from latentfuse.methods.latentevolve.states import StateDay
from latentfuse.methods.latentevolve.store import MANIFEST, Manifest, Store, read_episode, write_episodes
from latentfuse.methods.latentevolve.weaver import Weaver, out_of_memory
from latentfuse.methods.shared.learning import Learning
from latentfuse.methods.shared.lm_head import LatentHead
from latentfuse.model.checkpoint import Checkpoint


def fingerprint(checkpoint: Checkpoint) -> str:
    """Of some weights' signs, which survive a cast, int8 or a new folder name, and do not survive fine-tuning."""
    weights, digest = checkpoint.decoder.weights, hashlib.sha256()
    for matrix in [weights.head, *(it for layer in weights.layers for it in (layer.attention.weight, layer.mlp.down))]:
        digest.update(matrix.signs())
    return digest.hexdigest()[:16]


class Evolution(Learning):
    def __init__(self, settings: LatentEvolve, folder: Path) -> None:
        self.settings, self.store = settings, Store(folder)
        if not (folder / MANIFEST).exists():
            self.store.create(settings.latents, Store(Path(settings.memory)) if settings.memory else None)
        self.store.require_latents(settings.latents)
        source = self.store.verified().source
        if settings.memory not in (None, source, str(folder.resolve())):
            raise ValueError(f"{folder} holds a memory that did not start as {settings.memory}; give another folder")
        self._checkpoint: Checkpoint | None = None
        self._weaver: dict[str, Weaver] = {}  # the loaded one, by its folder's name

    @property
    def frozen(self) -> bool:
        return self.settings.frozen

    @property
    def blank(self) -> bool:
        return not self.done and os.listdir(self.store.folder) == [MANIFEST]

    @property
    def done(self) -> int:
        return self.store.manifest().done

    def next_wave(self, total: int) -> range:
        settings, manifest = self.settings, self.store.manifest()
        size = total if settings.frozen else min(settings.wave, self._until_night(manifest))
        return range(manifest.done, min(manifest.done + size, total))

    def begin(self, engine: Engine, total: int) -> None:
        settings, manifest = self.settings, self._attach(engine)
        nights = settings.night and not settings.frozen and total - manifest.done >= self._until_night(manifest)
        if nights and not self._weaver:
            name = str(self.store.folder / manifest.weaver) if manifest.weaver else settings.weaver
            require_weaver(name, engine.device, engine.scheduler.runner.kv.nbytes)
        if manifest.done < total:
            self.snapshot(engine)  # a weaver that is damaged, or does not fit, is no fault of the first questions

    def snapshot(self, engine: Engine) -> Day:
        manifest = self._attach(engine)
        self._memory.catch_up(manifest)
        if manifest.weaver and manifest.weaver not in self._weaver:
            self._weaver.clear()
            try:
                self._weaver[manifest.weaver] = Weaver.load(self.store.folder / manifest.weaver).to(engine.device)
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
                raise MemoryError(
                    f"the weaver does not fit beside the KV pool on {engine.device}; "
                    "lower kv_tokens or gpu_memory_utilization, and run it again"
                ) from None
        cycle = 1 + manifest.questions // self.settings.period
        day = ShiftDay if self.settings.latent == "shift" else StateDay
        return day(self.settings, self._head, self._memory, self._weaver.get(manifest.weaver or ""), cycle)

    def keep(self, index: int, solution: Solution) -> Solution:
        path = self.store.pending_path(index)
        if isinstance(solution, Lesson) and solution.episode and index >= self.done:
            write_episodes(path, [solution.episode])
        else:
            path.unlink(missing_ok=True)
        manifest = self.store.manifest()
        if index == manifest.done > 0 and not self.frozen:  # the first question after a night bears its cost
            for night in manifest.nights[-1:]:
                if night["questions"] == manifest.questions:
                    solution = replace(solution, compute=solution.compute + Compute(**night.get("compute", {})))
        return Solution(**{field.name: getattr(solution, field.name) for field in fields(Solution)})

    def require_kept(self, index: int, trace: dict[str, Any]) -> None:
        if trace.get("archived"):
            read_episode(self.store.pending_path(index), 0)

    def commit(self, engine: Engine, wave: range) -> None:
        settings, store, old = self.settings, self.store, self._attach(engine)
        if wave.start != old.done:
            raise ValueError(f"{store.folder} is at question {old.done}, not {wave.start}: another run is using it")
        new = replace(old, done=wave.stop)
        if not settings.frozen:
            new = self._archive(replace(new, backbone=old.backbone or self._backbone), wave)
            if settings.night and new.questions % settings.period == 0:
                new = self._night(engine, new)
        store.commit(new)
        store.sweep(new)

    def _until_night(self, manifest: Manifest) -> int:
        return self.settings.period - manifest.questions % self.settings.period

    def _attach(self, engine: Engine) -> Manifest:
        """The manifest as it is now, once it is known to fit the engine."""
        checkpoint, manifest = engine.checkpoint, self.store.manifest()
        if checkpoint is not self._checkpoint:
            self._checkpoint, self._head, self._weaver = checkpoint, LatentHead(checkpoint), {}
            self._backbone = {"name": checkpoint.name, "fingerprint": fingerprint(checkpoint)}
            # A frozen memory is used whole, whatever the capacity that it was made with.
            capacity = max(manifest.archived - manifest.oldest, 1) if self.settings.frozen else self.settings.capacity
            self._memory = Memory(self.store, capacity, checkpoint.decoder.spec.hidden, checkpoint.device)
        if manifest.backbone and manifest.backbone["fingerprint"] != self._backbone["fingerprint"]:
            raise ValueError(
                f"the memory {self.settings.memory or self.store.folder} was made with the backbone "
                f"{manifest.backbone['name']}, and {checkpoint.name} has other weights; use that one, or a new memory"
            )
        return manifest

    def _archive(self, manifest: Manifest, wave: range) -> Manifest:
        store = self.store
        episodes = [read_episode(path, 0) for path in map(store.pending_path, wave) if path.exists()]
        if episodes:
            write_episodes(store.episodes_path(manifest.archived), episodes)
        archived = manifest.archived + len(episodes)
        oldest = max(manifest.oldest, archived - self.settings.capacity)
        files = store.files(manifest.first_file, archived)
        first_file = next((first for first, keys in files if first + len(keys) > oldest), 0)
        questions = manifest.questions + len(wave)
        return replace(manifest, questions=questions, archived=archived, oldest=oldest, first_file=first_file)

    def _night(self, engine: Engine, manifest: Manifest) -> Manifest:
        folder, name = self.store.folder, f"weaver-{manifest.questions:08d}"
        shutil.rmtree(folder / name, ignore_errors=True)  # from a night that was killed
        self._checkpoint, self._weaver = None, {}  # the memory runs ahead of the manifest here: never use it again
        self._memory.catch_up(manifest)
        old = folder / manifest.weaver if manifest.weaver else None
        with engine.pool_released():
            record = consolidate(self.settings, self._memory, old, folder / name, engine.device)
        nights = [*manifest.nights, {"questions": manifest.questions, **record}]
        return replace(manifest, weaver=name if record["kept"] else manifest.weaver, nights=nights)
