"""From a final hidden state to an input vector, as in LatentMAS."""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from latentfuse.methods.shared.lm_head import reproducible
from latentfuse.model.checkpoint import Checkpoint
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Norm
from latentfuse_kernels.matrix import Matrix

RIDGE = 1e-5
BLOCK = 4096  # rows of the vocabulary that are held in fp32 at a time


@dataclass(frozen=True, eq=False)
class Alignment:
    ridge_map: Matrix | None
    norm: Norm  # gives a vector the mean length of the embeddings

    def __call__(self, hidden: Tensor, ops: Ops) -> Tensor:
        return ops.norm(hidden if self.ridge_map is None else ops.project(hidden, self.ridge_map), self.norm)


_KNOWN: WeakKeyDictionary[Matrix, dict[bool, Alignment]] = WeakKeyDictionary()  # by a model's LM head


def alignment(checkpoint: Checkpoint, realign: bool) -> Alignment:
    """It is computed once for a model."""
    head, table = checkpoint.decoder.weights.head, checkpoint.decoder.weights.embedding
    known = _KNOWN.setdefault(head, {})
    if realign not in known:
        with reproducible(checkpoint.device):
            length = sum(rows.norm(dim=1).double().sum() for rows in _blocks(table)) / len(table)
            scale = torch.as_tensor(length / table.inputs**0.5).float().repeat(table.inputs)
            known[realign] = Alignment(_ridge_map(head, table) if realign else None, Norm(scale, 1e-12))
    return known[realign]


def _ridge_map(head: Matrix, table: Matrix) -> Matrix:
    """`(Wout' Wout + ridge I)^-1 Wout' Win`, transposed as a weight is."""
    gram = RIDGE * torch.eye(head.inputs, dtype=torch.float64, device=head.device)
    cross = torch.zeros_like(gram)
    for outputs, inputs in zip(_blocks(head), _blocks(table), strict=True):
        gram += outputs.T @ outputs
        cross += outputs.T @ inputs
    return Matrix(torch.linalg.solve(gram, cross).T.float().contiguous())


def _blocks(matrix: Matrix) -> Iterator[Tensor]:
    return (matrix.rows(slice(first, first + BLOCK)) for first in range(0, len(matrix), BLOCK))
