"""Each op in plain, differentiable torch: the specification that the kernels are tested against."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from latentfuse_kernels import delta, int8, philox
from latentfuse_kernels.arguments import (
    Activation,
    Attention,
    DeltaNet,
    Draws,
    Ints,
    Layout,
    Norm,
    Plan,
    Router,
    Routes,
)
from latentfuse_kernels.matrix import Matrix, PackedMatrix

Result = TypeVar("Result")
WIDENED = 1 << 24  # weights that are held in fp32 at a time
SOFTMAX_FLOOR = -50.0  # lower logits would lead to denormal numbers, which slow a CPU's products down a hundredfold


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    x = x.float()
    x = x if norm.eps is None else x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
    return x * (norm.offset + norm.weight.float())


def product(x: Tensor, weight: Matrix, bias: Tensor | None = None, rows: slice = slice(None)) -> Tensor:
    """`x @ weight[rows].T + bias` in fp32."""
    values, units = weight.stored(rows) if isinstance(weight, PackedMatrix) else (weight.data[rows], None)
    if units is None:
        result = F.linear(x.to(weight.dtype), values.to(weight.dtype), bias).float()
    else:
        result = int8.product(x, values) * units + (0 if bias is None else bias)
    return result if weight.scale == 1 else result * weight.scale


def activated(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


def joined(delta: Tensor, before_add: Norm | None, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    residual = residual + (rms_norm(delta, before_add) if before_add else delta)
    return rms_norm(residual, norm).to(norm.weight.dtype), residual


def _by_expert(
    multiply: Callable[[Tensor, slice], Tensor], x: Tensor, weight: Matrix, routes: Routes, width: int
) -> Tensor:
    """`multiply` gets an expert's inputs, and its rows of `weight`."""
    out, repeat = x.new_zeros(len(routes.order), width, dtype=torch.float32), len(routes.order) // len(x)
    size = len(weight) // routes.expert_count
    for expert, (start, end) in enumerate(pairwise(routes.starts.tolist())):
        if len(pairs := routes.order[start:end].long()):
            out[pairs] = multiply(x[pairs // repeat], slice(expert * size, (expert + 1) * size))
    return out


def split_gates(both: Tensor, layer: Attention) -> tuple[Tensor, Tensor, Tensor]:
    """Views of a gated attention's projection: q and the gates, each [T, heads, D], and the columns of k and v."""
    queries, rest = both.tensor_split([2 * layer.heads * layer.head_dim], 1)
    q, gates = queries.unflatten(1, (layer.heads, 2, -1)).unbind(2)
    return q, gates, rest


def rotated_qkv(projected: Tensor, layer: Attention, lines: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[..., T, heads or kv_heads, D] each, in the KV's dtype. `lines` index the rotation."""
    projected = (projected if layer.bias is None else projected + layer.bias).unflatten(-1, (-1, layer.head_dim))
    q, k, v = projected.split([layer.heads, layer.kv_heads, layer.kv_heads], dim=-2)
    cos, sin = layer.rotation[lines.long()].unsqueeze(-2).chunk(2, dim=-1)
    half = cos.shape[-1]

    def rotate(heads: Tensor, norm: Norm | None) -> Tensor:
        if norm:
            heads = rms_norm(heads.flatten(-2) if layer.norms_whole_projection else heads, norm).view(heads.shape)
        low, high, rest = heads.split([half, half, layer.head_dim - 2 * half], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(layer.dtype)

    return rotate(q, layer.q_norm), rotate(k, layer.k_norm), v.to(layer.dtype)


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

    The KV cache is [2, kv_heads, slots, D], in the model's dtype. The residual stream, logits and latents are fp32.
    Activations (`x`, `q`) are in the model's dtype or fp32, as the backend likes: it only has to accept its own.
    Indices are int32. Only an embedding and a head may have a `Matrix.scale`.
    """

    name = "torch"
    step_rows = 512  # longer prefill is cut into steps of this many rows
    graph_rows = 0  # the most rows in a step worth capturing
    graph_partials = 0  # the most `Plan.partials` in a captured step
    spared_rows = 513  # from this many rows that need no output, it pays to leave them out of the last MLP
    invariant_rows: int | None = None  # in a step of more rows than this, a row's rounding depends on the others

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Uninitialised memory for weights or KV, placed as the kernels read it best."""
        return torch.empty(tuple(shape), dtype=dtype, device=device)

    def store(self, matrix: Tensor, parts: int = 1, quantize: str | None = None) -> Matrix:
        """A matrix in the form that the kernels read best. Unless it is quantised, that may overwrite `matrix`.

        Its rows are `parts` equal matrices that are used apart, such as a gate and an up projection, or experts.
        """
        if not quantize:
            return Matrix(matrix)
        data = matrix.new_empty(len(matrix), -(-matrix.shape[1] // int8.TURN) * int8.TURN, dtype=torch.int8)
        units, rows = matrix.new_empty(len(matrix), 1, dtype=torch.float32), max(WIDENED // matrix.shape[1], 1)
        for block in (slice(first, first + rows) for first in range(0, len(matrix), rows)):
            data[block], units[block] = int8.rounded(int8.rotated(matrix[block]))
        return PackedMatrix.of(Matrix(matrix), data.unflatten(1, (-1, 1, 4)), units[:, 0] / int8.TURN, parts)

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

    def capture_apart(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """As `capture`, for work that calls torch too. It leaves the results of captured steps as they are."""
        return work

    def plan(self, positions: Ints, starts: Ints, shared: Ints, layer: Attention, captured: bool) -> Plan:
        """`Layout.plan` for these rows, in layers of this shape that have no window, or none longer than its own."""
        return Plan()

    def embed(self, tokens: Tensor, table: Matrix, vectors: Tensor, scale: float = 1.0) -> Tensor:
        """[T, H] fp32: row t of `table`, or `vectors[-1 - t]` for a negative t, rounded as the table is, by `scale`."""
        x = table.rows(tokens.clamp(min=0).long())
        if len(vectors):
            x = torch.where(tokens[:, None] < 0, vectors[(-1 - tokens).clamp(min=0).long()], x)
        return x.to(table.dtype).float() * scale

    def pick(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def norm(self, residual: Tensor, norm: Norm) -> Tensor:
        return rms_norm(residual, norm).to(norm.weight.dtype)

    def qkv(self, x: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        """Project, norm and rotate; write k and v to the rows' slots, and return q [T, heads, D]."""
        return self.rotate(self.linear(x, layer.weight), layer, cache, layout)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """`x @ weight.T` in fp32, inside a step."""
        return self.project(x, weight)

    def rotate(self, projected: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        """What `qkv` does after its product, which may be overwritten."""
        q, k, v = rotated_qkv(projected, layer, layout.rotation_lines)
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

    def drop_gates(self, both: Tensor, layer: Attention) -> Tensor:
        """A copy of a gated attention's projection with only q, k and v, as `rotate` takes it."""
        q, _, rest = split_gates(both, layer)
        return torch.cat([q.flatten(1), rest], 1)

    def apply_gates(self, x: Tensor, both: Tensor, layer: Attention) -> Tensor:
        """`x` [T, heads * D] times the sigmoids of the projection's gates, in its own dtype."""
        return (x * split_gates(both, layer)[1].flatten(1).sigmoid()).to(x.dtype)

    def delta(self, projected: Tensor, layer: DeltaNet, snapshots: Tensor, layout: Layout) -> Tensor:
        """[T, heads * V], along `layout.walks`. `snapshots` holds states: it is fp32 [n, *layer.shape.state]."""
        assert layout.walks is not None
        out = projected.new_zeros(len(projected), layer.shape.heads * layer.shape.value_dim)
        for load, save, rows in delta.read_walks(layout.walks.tolist()):
            out[rows], state = delta.walk(projected[rows], layer, delta.loaded(snapshots, load))
            if save >= 0:
                snapshots[save] = state
        return out.to(layer.norm.weight.dtype)

    def gated(self, x: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        """`activation(gate) * up`, where `weight` holds the gate's rows and then the up projection's."""
        return activated(product(x, weight), activation).to(x.dtype)

    def add_norm(
        self, x: Tensor, weight: Matrix, before_add: Norm | None, residual: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """Add the projection of `x` to the residual: (its norm, the new residual). May overwrite `residual`."""
        return self.add_branch(product(x, weight), before_add, residual, norm)

    def add_branch(self, delta: Tensor, before_add: Norm | None, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """What `add_norm` does after its product `delta`, which is fp32 and may be overwritten too."""
        return joined(delta, before_add, residual, norm)

    def route(self, x: Tensor, router: Router, positions: Tensor | None = None) -> Routes:
        """A row at position -1 is padding, and gets no experts. One that holds NaN gets any, with NaN for shares."""
        logits = product(x, router.weight)
        experts = logits.argsort(dim=1, descending=True, stable=True)[:, : router.chosen]
        if router.normalise:
            logits = torch.full_like(logits, -torch.inf).scatter(1, experts, logits.gather(1, experts))
        chances = F.pad(logits, (0, 1)).softmax(1)[:, :-1].contiguous() if router.abstains else logits.softmax(1)
        shares = chances.gather(1, experts)
        experts = experts if positions is None else experts.masked_fill(positions[:, None] < 0, -1)
        ordered, order = (experts.flatten() % (len(router.weight) + 1)).sort(stable=True)  # padding comes last
        starts = torch.searchsorted(ordered, torch.arange(len(router.weight) + 1, device=x.device))
        return Routes(experts.int(), order.int(), starts.int(), shares, chances)

    def routed(self, x: Tensor, weight: Matrix, routes: Routes, activation: Activation | None = None) -> Tensor:
        """Each pair's product with its expert's part of `weight`: in fp32 or, with an `activation`, as `gated` gives.

        `x` has a row for each row, or for each pair. Only the chosen experts are read; padding's pairs are unspecified.
        """
        width = len(weight) // routes.expert_count
        out = _by_expert(lambda x, rows: product(x, weight, rows=rows), x, weight, routes, width)
        return activated(out, activation).to(x.dtype) if activation else out

    def back_routed(self, x: Tensor, weight: Matrix, routes: Routes) -> Tensor:
        """As `routed`, with the product of `back_project`."""
        return _by_expert(lambda x, rows: x.float() @ weight.rows(rows), x, weight, routes, weight.inputs)

    def mix(self, x: Tensor, routes: Routes, onto: Tensor | None = None) -> Tensor:
        """[T, H] fp32: `onto`, plus each row's pairs of `x` [T * chosen, H] by their shares. Padding has no pairs."""
        terms = x.unflatten(0, routes.shares.shape) * routes.shares[..., None]
        return terms.where(routes.experts[..., None] >= 0, 0.0).sum(1) + (0 if onto is None else onto)

    def back_route(self, gradient: Tensor, x: Tensor, routes: Routes) -> Tensor:
        """[T, E]: the gradient at the router's logits, from that at `mix(x, routes)`."""
        at_shares = (x.unflatten(0, routes.shares.shape) * gradient[:, None]).sum(2).where(routes.experts >= 0, 0.0)
        at_chances = torch.zeros_like(routes.chances).scatter(1, routes.experts.clamp(min=0).long(), at_shares)
        return routes.chances * (at_chances - (at_shares * routes.shares).sum(1, keepdim=True))

    def tap(
        self, stream: Tensor, codes: Tensor, vectors: Tensor, read: bool, norm: Norm | None, x: Tensor
    ) -> Tensor | None:
        """Edit rows of `stream` [T, H] in place, and with `read`, return an fp32 copy of all of it.

        A row with the code c > 0 gains `vectors[c - 1]`, and one with c < 0 becomes `vectors[-c - 1]`. With a `norm`,
        those rows of `x` become their norms.
        """
        edited = codes != 0
        rows = vectors[codes[edited].abs().long() - 1] + stream[edited].float().where(codes[edited, None] > 0, 0.0)
        stream[edited] = rows.to(stream.dtype)
        if norm:
            x[edited] = rms_norm(rows, norm).to(x.dtype)
        return stream.to(torch.float32, copy=True) if read else None

    def logits(self, x: Tensor, rows: Tensor, weight: Matrix) -> Tensor:
        """[R, vocabulary] fp32 for `x[rows]`. R may be 0."""
        return product(x[rows.long()], weight)

    def project(self, x: Tensor, weight: Matrix) -> Tensor:
        """`x @ weight.T` in fp32, outside a step, for [rows, inputs] `x` of any dtype."""
        return product(x, weight)

    def back_project(self, x: Tensor, weight: Matrix) -> Tensor:
        """`x @ weight` in fp32, which carries a gradient back through a product with `weight`."""
        rows, total = max(WIDENED // weight.inputs, 1), x.new_zeros(len(x), weight.inputs, dtype=torch.float32)
        for first in range(0, len(weight), rows):
            total.addmm_(x[:, first : first + rows].float(), weight.rows(slice(first, first + rows)))
        return total

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k likeliest tokens' log-probabilities [R, k] and ids, best first; of equals, the lowest id first.

        A row that holds NaN or +inf gets NaN and the id -1 throughout.
        """
        values, ids = logits.sort(dim=-1, descending=True, stable=True)
        normaliser = logits.logsumexp(-1, keepdim=True)
        broken = ~normaliser.isfinite()
        return (values[:, :k] - normaliser).masked_fill(broken, torch.nan), ids[:, :k].int().masked_fill(broken, -1)

    def softmax(self, logits: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """The probabilities [R, vocabulary] and their entropy [R] in nats; NaN where `top_k` gives it.

        A token whose logit lies further below the best than `SOFTMAX_FLOOR`, at this temperature, gets 0.
        """
        scaled = logits / temperature
        shares = scaled.masked_fill(scaled - scaled.amax(-1, keepdim=True) < SOFTMAX_FLOOR, -torch.inf).softmax(-1)
        return shares, torch.special.entr(shares).sum(-1)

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
