"""The transformers loops that the engine is compared with."""

from typing import Any

import torch
from torch import Tensor

from latentfuse.compat import CACHE_NAME


@torch.no_grad()
def confidence(model: Any, inputs: Tensor, rows: int, **options: Any) -> Tensor:
    """LTPO's reward on the last `rows` positions of [G, n, hidden] inputs."""
    logits = model(inputs_embeds=inputs, **options).logits[:, -rows:]
    return -logits.float().log_softmax(-1).topk(10).values.mean((1, 2))


@torch.no_grad()
def ltpo(model: Any, head: list[int], start: Tensor, tail: list[int], steps: int) -> Tensor:
    """The papers' way: the whole prompt is run again in every step. Returns the inputs to answer from."""
    before, after = (model.get_input_embeddings()(torch.tensor(ids, device=model.device)) for ids in (head, tail))
    latents, kept, best, sigma = start, start, -torch.inf, 4.0
    for _ in range(steps):
        noise = sigma * torch.randn_like(latents)
        inputs = torch.cat([before, (latents + noise).to(model.dtype), after[:1]])[None]
        reward = float(confidence(model, inputs, len(start) + 1, use_cache=False))
        latents, sigma = latents + 0.04 * reward * noise / sigma**2, 0.9 * sigma
        kept, best = (latents, reward) if reward > best else (kept, best)
    return torch.cat([before, kept.to(model.dtype), after])[None]


class Cached:
    """A careful user's way: the prompt's cache is kept, and cropped back after each call."""

    @torch.no_grad()
    def __init__(self, model: Any, prompt: list[int], batch: int = 1) -> None:
        self.model, self.length = model, len(prompt)
        self.cache = model(torch.tensor([prompt], device=model.device), logits_to_keep=1)[CACHE_NAME]
        self.cache.batch_repeat_interleave(batch)

    def score(self, candidates: Tensor) -> None:
        confidence(
            self.model, candidates.to(self.model.dtype), candidates.shape[1], **{CACHE_NAME: self.cache}
        ).tolist()
        self.cache.crop(-candidates.shape[1])

    @torch.no_grad()
    def decode(self, steps: int) -> None:
        token = torch.ones(1, 1, dtype=torch.long, device=self.model.device)
        for _ in range(steps):
            token = self.model(token, **{CACHE_NAME: self.cache}).logits.argmax(-1)
            token.item()
        self.cache.crop(-steps)
