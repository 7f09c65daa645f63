"""Final hidden states as latents: the tokens that the LM head makes of them, and the policy gradient back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from latentfuse.model.checkpoint import Checkpoint
from latentfuse.runtime.account import Account
from latentfuse.runtime.execute.step import to_device
from latentfuse_kernels.arguments import Draws

DRAWN_ROWS = 512  # copies of a row of logits that are held at a time
BLOCK_ROWS, KEPT_BLOCKS = 64, 16  # of a loss's logits: those worked on at a time, and those not computed again


@contextmanager
def reproducible(device: torch.device) -> Iterator[None]:
    """Runs torch's CPU ops on one thread. Their rounding depends on the count of threads, which workers change."""
    threads = torch.get_num_threads()
    if device.type != "cpu" or threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class LatentHead:
    """Latents are [n, hidden] fp32. Each position picks its token independently of the others."""

    def __init__(self, checkpoint: Checkpoint, account: Account | None = None) -> None:
        """Its products count towards a question's `account`."""
        self._account = account or Account(checkpoint.decoder.weights)
        self.weight, self.ops, self._device = checkpoint.decoder.weights.head, checkpoint.ops, checkpoint.device

    @cached_property
    def gain(self) -> float:
        """How far a typical token's logit rises above the rest when its row of the head is added to a latent."""
        with reproducible(self._device):
            return float(self.weight.spread_rows(1024).var(0).sum())

    def logits(self, latents: Tensor) -> Tensor:
        self._account.head(len(latents))
        return self.ops.project(latents, self.weight)

    def back_project(self, at_logits: Tensor) -> Tensor:
        """A gradient at the logits, carried back to the latents."""
        self._account.head(len(at_logits))
        return self.ops.back_project(at_logits, self.weight)

    def likeliest(self, logits: Tensor) -> Tensor:
        """[1, n] tokens."""
        return self.ops.top_k(logits, 1)[1].view(1, -1)

    def sample(self, logits: Tensor, keys: Sequence[int]) -> Tensor:
        """[len(keys), n] tokens, each of which depends on its key and its position alone."""
        group = max(DRAWN_ROWS // len(logits), 1)
        return torch.cat([self._draw(logits, keys[first : first + group]) for first in range(0, len(keys), group)])

    def _draw(self, logits: Tensor, keys: Sequence[int]) -> Tensor:
        samples, positions = len(keys), len(logits)
        ones = logits.new_ones(samples * positions)
        counters = torch.arange(positions, dtype=torch.int32, device=self._device).repeat(samples)
        draws = Draws(
            to_device(np.repeat(np.array(keys, np.int64), positions), self._device),
            counters,
            temperature=ones,
            top_k=torch.zeros_like(counters),
            top_p=ones,
        )
        return self.ops.sample(logits.repeat(samples, 1), draws).view(samples, positions)

    def gradient(self, tokens: Tensor, weights: Sequence[float], logits: Tensor | None) -> Tensor:
        """The gradient of `mean_m(weights_m * log p(tokens_m))`, which is `mean_m(weights_m * (onehot_m - p)) @ W`.

        Weights that add up to zero need no `logits`: p cancels, and only the tokens' own rows are read.
        """
        shares = to_device(np.array(weights, np.float32) / len(weights), self._device)
        with reproducible(self._device):
            if logits is None:
                return (shares[:, None, None] * self.weight.rows(tokens)).sum(0)
            mix = logits.softmax(-1).mul_(-shares.sum())
            for share, row in zip(shares, tokens.long(), strict=True):  # one by one, in a fixed order on a GPU too
                mix.scatter_add_(1, row[:, None], share.expand(len(row), 1))
            # Denormal probabilities would slow a CPU's product down a hundredfold.
            return self.back_project(mix.masked_fill_(mix.abs() < 1e-30, 0.0))


class NextTokenLoss:
    """The mean cross-entropy of `targets` after [n, hidden] final states, as a function of one shift of them all."""

    def __init__(self, head: LatentHead, states: Tensor, targets: Sequence[int]) -> None:
        self._head, self._count = head, len(states)
        self._blocks = states.split(BLOCK_ROWS)
        self._targets = to_device(np.array(targets, np.int64), states.device)
        self._kept: dict[int, Tensor] = {}  # the first blocks' logits with no shift

    def with_shift(self, shift: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient `mean(p - onehot) @ W`.

        The head is linear, so the shift adds one row to all the logits, and the gradient needs one row's product.
        """
        head, offset = self._head, self._head.logits(shift[None])
        loss, total = shift.new_zeros(()), torch.zeros_like(offset)
        for number, targets in enumerate(self._targets.split(BLOCK_ROWS)):
            logits = self._logits(number) + offset
            shares = head.ops.softmax(logits)[0]
            with reproducible(shift.device):
                # Read off the likeliest token, since a target's own share may be too small for fp32.
                normalisers = logits.amax(1) - shares.amax(1).log()
                loss += (normalisers - logits.gather(1, targets[:, None])[:, 0]).sum()
                total += shares.sum(0).index_add_(0, targets, loss.new_full(targets.shape, -1))
        return loss / self._count, head.back_project(total / self._count)[0]

    def _logits(self, number: int) -> Tensor:
        if number in self._kept:
            return self._kept[number]
        logits = self._head.logits(self._blocks[number])
        if number < KEPT_BLOCKS:
            self._kept[number] = logits
        return logits
