"""Vectors as tokens: the LM head, the logit lens and the nearest embeddings."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor

from latentfuse.model.checkpoint import Checkpoint
from latentfuse.runtime.inputs import require_int
from latentfuse.runtime.kv.context import Context

Tokens = list[list[tuple[str, float]]]  # for each vector, tokens with their values, best first
ROWS = 128  # whose logits are held at a time
TABLE_ROWS = 8192  # of the embedding, that are widened to fp32 at a time


def head_logits(checkpoint: Checkpoint, states: Tensor) -> Tensor:
    """[..., hidden] final hidden states to [..., vocabulary] fp32."""
    rows = _rows(checkpoint, states)
    return checkpoint.ops.project(rows, checkpoint.decoder.weights.head).view(*states.shape[:-1], -1)


def token_logprobs(checkpoint: Checkpoint, states: Tensor, tokens: list[int]) -> list[float]:
    """Each token's, from the final hidden state that predicts it."""
    if not tokens:
        return []
    parts = zip(states.split(ROWS), torch.tensor(tokens, device=states.device)[:, None].split(ROWS), strict=True)
    return [
        it for rows, at in parts for it in head_logits(checkpoint, rows).log_softmax(1).gather(1, at)[:, 0].tolist()
    ]


def logit_lens(checkpoint: Checkpoint, vectors: Tensor, k: int, norm: bool) -> Tokens:
    rows, found = _rows(checkpoint, vectors), []
    k = require_int("k", k, 1, checkpoint.decoder.spec.vocabulary)
    for part in rows.split(ROWS):
        part = checkpoint.ops.norm(part, checkpoint.decoder.weights.final_norm) if norm else part
        found += _named(checkpoint, *head_logits(checkpoint, part).softmax(1).topk(k))
    return found


def nearest_tokens(checkpoint: Checkpoint, vectors: Tensor, k: int) -> Tokens:
    rows, table, found = F.normalize(_rows(checkpoint, vectors)), checkpoint.decoder.weights.embedding, []
    tokenizer = checkpoint.chat.tokenizer
    count = len(table) if tokenizer is None else min(len(tokenizer), len(table))  # the rest are padding
    k, blocks = require_int("k", k, 1, count), range(0, count, TABLE_ROWS)
    for part in rows.split(ROWS):
        cosines = [part @ F.normalize(table.rows(slice(at, min(at + TABLE_ROWS, count)))).T for at in blocks]
        found += _named(checkpoint, *torch.cat(cosines, 1).clamp_(-1, 1).topk(k))
    return found


def latents_in(context: Context, layers: int) -> dict[str, Tensor]:
    """The vectors among its inputs, and those of its taps, by where they enter the model."""
    links = context.lineage()
    parts = {"inputs": [link.inputs[:used] for link, used in links if isinstance(link.inputs, Tensor)]}
    for edit in {id(edit.vectors): edit for link, _ in links for edit in link.edits}.values():
        parts.setdefault("final_tap" if edit.point == layers else f"layer_{edit.point}_tap", []).append(edit.vectors)
    return {name: torch.cat(rows) for name, rows in parts.items() if rows}


def is_final(name: str) -> bool:
    """Whether the latents of this name stand after the last norm, as final hidden states do."""
    return bool(re.match("final(_|$)", name))


def _rows(checkpoint: Checkpoint, vectors: Tensor) -> Tensor:
    hidden = checkpoint.decoder.spec.hidden
    if not isinstance(vectors, Tensor) or vectors.shape[-1:] != (hidden,) or not vectors.numel():
        given = list(vectors.shape) if isinstance(vectors, Tensor) else type(vectors).__name__
        raise ValueError(f"expected a tensor of one or more vectors, [..., {hidden}], not {given}")
    return vectors.detach().to(checkpoint.device, torch.float32).reshape(-1, hidden).contiguous()


def _named(checkpoint: Checkpoint, values: Tensor, ids: Tensor) -> Tokens:
    rows = zip(ids.tolist(), values.tolist(), strict=True)
    return [[(checkpoint.chat.token_text(it), value) for it, value in zip(*row, strict=True)] for row in rows]
