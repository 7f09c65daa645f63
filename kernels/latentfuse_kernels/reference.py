"""Each op in plain, differentiable torch: the specification, and the path for devices without kernels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from latentfuse_kernels import philox
from latentfuse_kernels.arguments import Activation, Attention, Draws, Ints, Layout, Norm, Plan

Result = TypeVar("Result")


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * (norm.offset + norm.weight.float())


def rotated_qkv(x: Tensor, layer: Attention, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[..., T, heads or kv_heads, D] each, in the weights' dtype."""
    dtype = layer.weight.dtype
    projected = F.linear(x.to(dtype), layer.weight, layer.bias).unflatten(-1, (-1, layer.head_dim))
    q, k, v = projected.split([layer.heads, layer.kv_heads, layer.kv_heads], dim=-2)
    cos, sin = layer.rotation[positions.long()].unsqueeze(-2).chunk(2, dim=-1)

    def rotate(heads: Tensor, norm: Norm | None) -> Tensor:
        low, high = (rms_norm(heads, norm) if norm else heads.float()).chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(dtype)

    return rotate(q, layer.q_norm), rotate(k, layer.k_norm), v


def causal_attention(q: Tensor, k: Tensor, v: Tensor, layer: Attention) -> Tensor:
    """The last n of m positions attend: q [..., n, heads, D], k and v [..., m, kv_heads, D] to [..., n, heads * D]."""
    keys = torch.arange(k.shape[-3], device=q.device)
    distance = keys[-q.shape[-3] :, None] - keys
    visible = (distance >= 0) & (distance < (layer.window or len(keys)))
    queries, k, v = (t.transpose(-2, -3).float() for t in (q, k, v))
    mixed = F.scaled_dot_product_attention(queries, k, v, attn_mask=visible, scale=layer.scale, enable_gqa=True)
    return mixed.transpose(-2, -3).flatten(-2).to(q.dtype)


class Ops:
    """The ops of a step. A backend overrides them with kernels that compute the same.

    Weights are row-major [out, in], and share one dtype with the KV cache [2, kv_heads, slots, D]. The residual
    stream, logits and latents are fp32. Activations (`x`, `q`) are in the weights' dtype or fp32, as the backend
    likes: it only has to accept its own. Indices are int32.
    """

    name = "torch"
    step_rows = 512  # longer prefill is cut into steps of this many rows
    graph_rows = 0  # the most rows in a step worth capturing
    graph_partials = 0  # the most `Plan.partials` in a captured step
    invariant_rows: int | None = None  # in a step of more rows than this, a row's rounding depends on the others

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Uninitialised memory for weights or KV, placed as the kernels read it best."""
        return torch.empty(tuple(shape), dtype=dtype, device=device)

    def compiling(self) -> AbstractContextManager[list[float]]:
        """Collects the seconds that each kernel takes to compile, or to load from a cache, while it is open."""
        return nullcontext([])

    def bucket(self, rows: int, outputs: int) -> tuple[int, int]:
        """The counts of rows, and of rows with logits, to which a captured step is padded."""
        return rows, outputs

    def capture(self, step: Callable[[], Result]) -> Callable[[], Result]:
        """A function that repeats the ops from `embed` to `logits` that `step` calls, on the same buffers.

        `step` calls nothing else that touches a tensor's data. A result lasts until any captured step next runs.
        """
        return step

    def plan(self, positions: Ints, starts: Ints, shared: Ints, layer: Attention, captured: bool) -> Plan:
        """`Layout.plan` for these rows, in layers of this shape."""
        return Plan()

    def embed(self, tokens: Tensor, table: Tensor, scale: float, vectors: Tensor) -> Tensor:
        """[T, H] fp32: `table[t] * scale`, or `vectors[-1 - t]` for a negative t, rounded to the table's dtype."""
        x = (table[tokens.clamp(min=0).long()].float() * scale).to(table.dtype)
        if len(vectors):
            x = torch.where(tokens[:, None] < 0, vectors[(-1 - tokens).clamp(min=0).long()].to(table.dtype), x)
        return x.float()

    def norm(self, residual: Tensor, norm: Norm) -> Tensor:
        return rms_norm(residual, norm).to(norm.weight.dtype)

    def qkv(self, x: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        """Project, norm and rotate; write k and v to the rows' slots, and return q [T, heads, D]."""
        q, k, v = rotated_qkv(x, layer, layout.positions)
        live = layout.slots >= 0
        cache[:, :, layout.slots[live].long()] = torch.stack([k[live], v[live]]).transpose(1, 2)
        return q

    def attention(self, q: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        """[T, heads * D]. Slots outside a row's part of the table may hold anything, NaN included."""
        mixed = q.new_zeros(len(q), layer.heads * layer.head_dim)
        starts, positions = layout.starts.tolist(), layout.positions.tolist()
        first = 0
        for row, (start, position) in enumerate(zip(starts, positions, strict=True)):
            if position >= 0 and row + 1 < len(q) and (starts[row + 1], positions[row + 1]) == (start, position + 1):
                continue
            if position >= 0:
                k, v = cache[:, :, layout.table[start : start + position + 1].long()].transpose(1, 2)
                mixed[first : row + 1] = causal_attention(q[first : row + 1], k, v, layer)
            first = row + 1
        return mixed

    def gated(self, x: Tensor, weight: Tensor, activation: Activation) -> Tensor:
        """`activation(gate) * up`, where `weight` holds the gate's rows and then the up projection's."""
        gate, up = F.linear(x.to(weight.dtype), weight).float().chunk(2, dim=-1)
        return ((F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up).to(weight.dtype)

    def add_norm(
        self, x: Tensor, weight: Tensor, before_add: Norm | None, residual: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """Add the projection of `x` to the residual: (its norm, the new residual). May overwrite `residual`."""
        delta = F.linear(x.to(weight.dtype), weight).float()
        residual = residual + (rms_norm(delta, before_add) if before_add else delta)
        return rms_norm(residual, norm).to(weight.dtype), residual

    def logits(self, x: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
        """[R, vocabulary] fp32 for `x[rows]`. R may be 0."""
        return F.linear(x[rows.long()].to(weight.dtype), weight).float()

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k likeliest tokens' log-probabilities [R, k] and ids, best first; of equals, the lowest id first.

        A row that holds NaN or +inf gets NaN and the id -1 throughout.
        """
        values, ids = logits.sort(dim=-1, descending=True, stable=True)
        normaliser = logits.logsumexp(-1, keepdim=True)
        broken = ~normaliser.isfinite()
        return (values[:, :k] - normaliser).masked_fill(broken, torch.nan), ids[:, :k].int().masked_fill(broken, -1)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """[R] tokens: the kept token with the largest `logit / temperature + gumbel`; -1 where `top_k` gives it.

        A token is kept if fewer than top_k have a larger logit, and if those larger ones hold less than top_p
        of the probability that top_k kept.
        """
        tokens = []
        for row, scaled in enumerate(logits.cpu() / draws.temperature.cpu()[:, None]):
            ordered = scaled.sort(descending=True).values
            if 0 < draws.top_k[row] < len(ordered):
                ordered = ordered[ordered >= ordered[int(draws.top_k[row]) - 1]]
            if draws.top_p[row] < 1:
                probabilities = ordered.double().softmax(0)
                ordered = ordered[probabilities.cumsum(0) - probabilities < float(draws.top_p[row])]
            if not scaled.logsumexp(0).isfinite():
                tokens.append(-1)
                continue
            noisy = scaled + philox.gumbel(int(draws.keys[row]), len(scaled), int(draws.counters[row]))
            tokens.append(int(noisy.masked_fill(scaled < ordered[-1], -torch.inf).argmax()))
        return torch.tensor(tokens, dtype=torch.int32, device=logits.device)

    def perturb(self, latents: Tensor, sigma: float, key: int, step: int, samples: int) -> Tensor:
        """[samples, *latents.shape]: `latents + sigma * e_g`, where e_g is `philox.normal(key, size, step, g)`."""
        noise = torch.stack([philox.normal(key, latents.numel(), step, sample) for sample in range(samples)])
        return latents + sigma * noise.to(latents.device).view(samples, *latents.shape)

    def update(self, latents: Tensor, weights: Tensor, key: int, step: int) -> Tensor:
        """`latents + sum(weights[g] * e_g)`, with the noise of `perturb` drawn again."""
        noise = self.perturb(torch.zeros_like(latents), 1.0, key, step, len(weights))
        return latents + (weights.view(-1, *[1] * latents.ndim) * noise).sum(0)
