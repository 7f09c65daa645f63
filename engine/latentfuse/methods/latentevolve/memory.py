"""The episodic memory as a wave reads it: keys on the device, and everything else on disk until it is retrieved."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentfuse.methods.latentevolve.store import Episode, Manifest, Store, read_episode
from latentfuse.methods.shared.lm_head import reproducible
from latentfuse.runtime.execute.step import to_device


class Memory:
    """Episode n's unit key is row `n % capacity`, so a resumed run computes on the same layout as an unbroken one."""

    def __init__(self, store: Store, capacity: int, hidden: int, device: torch.device) -> None:
        self._store, self._capacity, self._device = store, capacity, device
        self._keys = torch.zeros(0, hidden, dtype=torch.float32, device=device)
        self._firsts: list[int] = []  # of the files that were read
        self.episodes = range(0)

    @torch.inference_mode(False)  # or the keys could never be added to outside it
    def catch_up(self, manifest: Manifest) -> None:
        """Read the keys that are new since the last call."""
        used = min(manifest.archived, self._capacity)
        if used > len(self._keys):
            self._keys = F.pad(self._keys, (0, 0, 0, min(2 * used, self._capacity) - len(self._keys)))
        oldest = max(manifest.oldest, manifest.archived - self._capacity)
        for first, keys in self._store.files(max(self.episodes.stop, manifest.first_file), manifest.archived):
            self._firsts.append(first)
            numbers = np.arange(max(first, oldest), first + len(keys))
            rows = to_device(numbers % self._capacity, self._device)
            self._keys[rows] = to_device(_unit(keys[numbers - first]), self._device)
        self.episodes = range(oldest, manifest.archived)

    def nearest(self, key: Tensor, count: int) -> dict[int, float]:
        """The cosines of the `count` nearest episodes, by number, nearest first. Of equals, the newest wins."""
        episodes, capacity = self.episodes, self._capacity
        if not episodes:
            return {}
        with reproducible(self._device):
            cosines = self._keys[: min(episodes.stop, capacity)] @ F.normalize(key, dim=0)
            newest_first = cosines.roll(-(episodes.stop % capacity)).flip(0)[: len(episodes)]
            best, ages = newest_first.sort(descending=True, stable=True)
        return dict(zip((episodes[-1] - ages[:count]).tolist(), best[:count].tolist(), strict=True))

    def episode(self, number: int) -> Episode:
        first = self._firsts[bisect_right(self._firsts, number) - 1]
        return read_episode(self._store.episodes_path(first), number - first)


def stack(episodes: Sequence[Episode], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Their base and refined latents [n, L, hidden], and a mask [n, L, 1] of the positions that they have."""
    base, refined = np.stack([it.base for it in episodes]), np.stack([it.refined for it in episodes])
    mask = np.arange(base.shape[1]) < np.array([[it.note["length"]] for it in episodes])
    return to_device(base, device), to_device(refined, device), to_device(mask[..., None], device)


def _unit(keys: np.ndarray) -> np.ndarray:
    return keys / np.linalg.norm(keys, axis=1, keepdims=True).clip(min=1e-12)
