"""Drafts on the device: accept a step's tree, search for the next one, and write the next step's rows.

The host has not read that step yet, so it does not know where a sequence stands. It stages each row as far on as it
could be, after the slots that it does know (the trunk), and these kernels fill in the rest of the row's table.

G is the count of sequences. A tree is [3, NODES] int32: tokens, parents and depths, with parents before their
children. The root is -1, and a depth of 0 marks a node that does not exist.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.arguments import Layout
from latentfuse_kernels.gpu.top_k import rank, unrank

NODES = tl.constexpr(64)  # in a tree, with its root
SPAN = tl.constexpr(16)  # tokens in a history, rows on a path with the root, and kinds of n-gram
FOLLOWERS = tl.constexpr(8)  # of an n-gram, of a head's row, and of a node
NUMBER, NOTHING = tl.constexpr(-1), tl.constexpr(-2)  # in a history: a run of digits, and no token
LINES = tl.constexpr(1 << 20)
# The n-gram table has a line for each hash: a check word, the followers' ids, and their votes as fp32 bits.
LINE = tl.constexpr(1 + 2 * FOLLOWERS.value)
_MULTIPLIERS = np.random.default_rng(0).integers(-(2**63), 2**63, SPAN.value + 1) | 1


class Accepted(NamedTuple):
    """Where the sequences stand after a step. All int32."""

    counts: Tensor  # [G]: drafts accepted
    roots: Tensor  # [G]: the token after them
    slots: Tensor  # [G, SPAN]: theirs
    histories: Tensor  # [G, 2, SPAN]: the latest tokens, newest first; plain, and with numbers masked
    trunks: Tensor  # [G]: the positions before those drafts


class Ngrams:
    """A hash table of n-grams. One that shares a line with a newer one is lost."""

    def __init__(self, orders: list[int], masked: list[bool], is_digit: Tensor) -> None:
        """Each kind of n-gram has an order, and reads one half of a history. `is_digit` is int32, by token."""
        self.is_digit, device = is_digit, is_digit.device
        kinds = np.pad(np.array([orders, masked], np.int32), ((0, 0), (0, SPAN.value - len(orders))))
        self.kinds, self.multipliers = torch.from_numpy(kinds).to(device), torch.from_numpy(_MULTIPLIERS).to(device)
        self.table = torch.zeros(LINES.value, LINE.value, dtype=torch.int32, device=device)

    @staticmethod
    def lines(marks: np.ndarray, ngrams: np.ndarray, tokens: np.ndarray, votes: np.ndarray) -> np.ndarray:
        """[n, 1 + LINE] for `write`. A mark stands for a kind of n-gram and its owner. N-grams are newest first."""
        keys = (ngrams - NOTHING.value) @ _MULTIPLIERS[: ngrams.shape[1]] + marks * _MULTIPLIERS[-1]
        columns = (keys >> 40) % LINES.value, keys >> 8, tokens, votes.astype(np.float32).view(np.int32)
        lines = np.column_stack(columns).astype(np.int32)
        return lines[np.unique(lines[:, 0], return_index=True)[1]]

    def write(self, lines: Tensor) -> None:
        self.table[lines[:, 0]] = lines[:, 1:]


@triton.jit
def _at(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit
def _pushed(history: tl.tensor, token: tl.tensor) -> tl.tensor:
    i = tl.arange(0, SPAN)
    return tl.where(i == 0, token, tl.sum(tl.where(i[:, None] == i[None, :] + 1, history[None, :], 0), 1))


@triton.jit
def _extend(plain: tl.tensor, masked: tl.tensor, token: tl.tensor, is_digit_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    mark = tl.where(tl.load(is_digit_ptr + tl.maximum(token, 0)) != 0, NUMBER, token)
    repeats = (mark == NUMBER) & (_at(masked, 0) == NUMBER)
    return _pushed(plain, token), tl.where(repeats, masked, _pushed(masked, mark))


@triton.jit
def _accept(
    trees_ptr: tl.tensor,
    places_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    picked_ptr: tl.tensor,
    is_digit_ptr: tl.tensor,
    histories_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    roots_ptr: tl.tensor,
    path_ptr: tl.tensor,
) -> None:
    g, n, i = tl.program_id(0), tl.arange(0, NODES), tl.arange(0, SPAN)
    tree_ptr, picks_ptr = (
        trees_ptr + tl.load(places_ptr + 2 * g) * 3 * NODES,
        picked_ptr + tl.load(places_ptr + 2 * g + 1),
    )
    tokens, parents, exists = (
        tl.load(tree_ptr + n),
        tl.load(tree_ptr + NODES + n),
        tl.load(tree_ptr + 2 * NODES + n) > 0,
    )
    history_ptr = histories_ptr + 2 * g * SPAN + i
    plain, masked = tl.load(history_ptr), tl.load(history_ptr + SPAN)
    node, count, token = tl.full((), -1, tl.int32), tl.full((), -1, tl.int32), tl.zeros((), tl.int32)
    while node < NODES:
        if node >= 0:
            tl.store(path_ptr + g * SPAN + count, tl.load(slots_ptr + g * NODES + node))
        token, count = tl.load(picks_ptr + 1 + node), count + 1
        plain, masked = _extend(plain, masked, token, is_digit_ptr)
        node = tl.min(tl.where(exists & (parents == node) & (tokens == token), n, NODES))
    tl.store(counts_ptr + g, count)
    tl.store(roots_ptr + g, token)
    tl.store(history_ptr, plain)
    tl.store(history_ptr + SPAN, masked)


def accept(
    trees: Tensor, places: Tensor, slots: Tensor, picked: Tensor, histories: Tensor, trunks: Tensor, ngrams: Ngrams
) -> Accepted:
    """Follow each tree for as long as it has the tokens that were `picked`. `histories` are extended in place.

    `places` [G, 2] has each sequence's tree and its root's entry in `picked`; `slots` [G, NODES] are its nodes'.
    """
    count = len(places)
    counts, roots, path = (places.new_empty(size) for size in (count, count, (count, SPAN.value)))
    found = Accepted(counts, roots, path, histories, trunks)
    _accept[(count,)](trees, places, slots, picked, ngrams.is_digit, histories, *found[:3], num_warps=1)
    return found


@triton.jit
def _merged(tokens: tl.tensor, seen: tl.tensor, guesses: tl.tensor, GUESSED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The FOLLOWERS tokens with the largest single shares, and each one's sums of `seen` and of `guesses`."""
    f = tl.arange(0, FOLLOWERS)
    chosen, sums = tl.zeros((FOLLOWERS,), tl.int32), tl.zeros((FOLLOWERS,), tl.float32)
    guessed_sums = tl.zeros((FOLLOWERS,), tl.float32)
    place = tl.zeros((), tl.int32)
    largest, token = unrank(tl.max(rank(seen + guesses, tl.maximum(tokens, 0))))
    while (largest > 0) & (place < FOLLOWERS):
        same = tokens == token
        chosen, sums = (
            tl.where(f == place, token, chosen),
            tl.where(f == place, tl.sum(tl.where(same, seen, 0.0)), sums),
        )
        if GUESSED:
            guessed_sums = tl.where(f == place, tl.sum(tl.where(same, guesses, 0.0)), guessed_sums)
        seen, guesses = tl.where(same, 0.0, seen), tl.where(same, 0.0, guesses)
        largest, token = unrank(tl.max(rank(seen + guesses, tl.maximum(tokens, 0))))
        place += 1
    return chosen, sums, guessed_sums


@triton.jit(do_not_specialize=["nodes", "searched", "guessed"])
def _search(
    table_ptr: tl.tensor,
    kinds_ptr: tl.tensor,
    multipliers_ptr: tl.tensor,
    is_digit_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    histories_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    trees_ptr: tl.tensor,
    chances_ptr: tl.tensor,
    nodes: tl.tensor,
    searched: tl.tensor,
    guessed: tl.tensor,
    unseen: tl.tensor,
    unguessed: tl.tensor,
    other: tl.tensor,
) -> None:
    g, n, i, f = tl.program_id(0), tl.arange(0, NODES), tl.arange(0, SPAN), tl.arange(0, FOLLOWERS)
    order, reads_masked = tl.load(kinds_ptr + i), tl.load(kinds_ptr + SPAN + i) != 0
    multipliers = tl.load(multipliers_ptr + i)
    seeds = tl.load(marks_ptr + g * SPAN + i).to(tl.int64) * tl.load(multipliers_ptr + SPAN)
    plain, masked = tl.load(histories_ptr + 2 * g * SPAN + i), tl.load(histories_ptr + (2 * g + 1) * SPAN + i)
    # A line for the root and for each node: its histories, its depth, and its children that are not in the tree yet.
    plains, maskeds = tl.zeros((NODES, SPAN), tl.int32), tl.zeros((NODES, SPAN), tl.int32)
    depths = tl.zeros((NODES,), tl.int32)
    children, waiting = tl.zeros((NODES, FOLLOWERS), tl.int32), tl.zeros((NODES, FOLLOWERS), tl.float32)
    cells = n[:, None] * FOLLOWERS + f[None, :]
    chance, depth = tl.full((), 1.0, tl.float32), tl.zeros((), tl.int32)
    for line in range(searched):
        history = (tl.where(reads_masked[:, None], masked[None, :], plain[None, :]) - NOTHING).to(tl.int64)
        keys = tl.sum(tl.where(i[None, :] < order[:, None], history * multipliers[None, :], 0), 1) + seeds
        # [SPAN, FOLLOWERS] candidates: each kind of n-gram's, and in the place of the last kind, a head's guesses.
        entry = (table_ptr + ((keys >> 40) & (LINES - 1)) * LINE)[:, None]
        found = (order > 0)[:, None] & (tl.load(entry) == (keys >> 8).to(tl.int32)[:, None])
        tokens, bits = tl.load(entry + 1 + f[None, :]), tl.load(entry + 1 + FOLLOWERS + f[None, :])
        votes = tl.where(found, bits.to(tl.float32, bitcast=True), 0.0)
        seen, guesses = votes / (1 + tl.sum(votes)), tl.zeros((SPAN, FOLLOWERS), tl.float32)
        if ids_ptr is not None:
            row = (g * guessed + tl.minimum(depth, guessed - 1)) * FOLLOWERS + f[None, :]
            ids, asked = tl.load(ids_ptr + row), tl.where(depth < guessed, (i == SPAN - 1)[:, None], False)
            tokens = tl.where(asked, ids, tokens)
            guesses = tl.where(asked & (ids >= 0), tl.exp(tl.load(logprobs_ptr + row)), 0.0)
        chosen, shares, guessed_shares = _merged(tokens, seen, guesses, ids_ptr is not None)
        if ids_ptr is not None:
            blended = tl.where(shares + guessed_shares > 0, (shares + unseen) * (guessed_shares + unguessed), 0.0)
            rest = other + unseen * (tl.sum(guesses) - tl.sum(guessed_shares))
            shares = tl.where(depth < guessed, blended / (rest + tl.sum(blended)), shares)
        here = (n == line)[:, None]
        waiting = tl.where(here, tl.where(depth < SPAN - 1, chance, 0.0) * shares[None, :], waiting)
        children = tl.where(here, chosen[None, :], children)
        plains, maskeds = tl.where(here, plain[None, :], plains), tl.where(here, masked[None, :], maskeds)
        depths = tl.where(n == line, depth, depths)

        chance = tl.max(waiting)
        cell = tl.min(tl.where(waiting == chance, cells, NODES * FOLLOWERS))
        token, above = tl.sum(tl.where((cells == cell) & (waiting > 0), children, 0)), cell // FOLLOWERS
        waiting, depth = tl.where(cells == cell, 0.0, waiting), _at(depths, above) + 1
        plain = tl.sum(tl.where((n == above)[:, None], plains, 0), 0)
        plain, masked = _extend(plain, tl.sum(tl.where((n == above)[:, None], maskeds, 0), 0), token, is_digit_ptr)
        node_ptr = trees_ptr + 3 * g * NODES + line
        tl.store(node_ptr, token)
        tl.store(node_ptr + NODES, above - 1)
        tl.store(node_ptr + 2 * NODES, tl.where((chance > 0) & (line < nodes), depth, 0))
        tl.store(chances_ptr + g * searched + line, chance)


def search(
    ngrams: Ngrams,
    marks: Tensor,
    histories: Tensor,
    nodes: int,
    searched: int,
    guesses: tuple[Tensor, Tensor] | None,
    blend: tuple[float, float, float],
) -> tuple[Tensor, Tensor]:
    """The trees of the likeliest `nodes`, in that order, and the chances of `searched`. `marks` are [G, SPAN].

    `guesses` are `top_k`'s results for a head's rows, by sequence and depth. With them, a token counts for
    `(n-grams' chance + blend[0]) * (head's chance + blend[1])`, and all other tokens together for `blend[2]`.
    """
    count, (logprobs, ids) = len(marks), guesses or (None, None)
    trees, chances = marks.new_zeros(count, 3, NODES.value), marks.new_empty(count, searched, dtype=torch.float32)
    tables = ngrams.table, ngrams.kinds, ngrams.multipliers, ngrams.is_digit
    guessed = 0 if ids is None else len(ids) // count
    _search[(count,)](
        *tables, marks, histories, ids, logprobs, trees, chances, nodes, searched, guessed, *blend, num_warps=2
    )
    return trees, chances


_STEP_FIELDS = ["tokens_ptr", "positions_ptr", "slots_ptr", "starts_ptr"]


@triton.jit(do_not_specialize=["tail"], do_not_specialize_on_alignment=_STEP_FIELDS)
def _lay_out_trees(
    trees_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    roots_ptr: tl.tensor,
    path_ptr: tl.tensor,
    trunks_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    table_ptr: tl.tensor,
    tail: tl.tensor,
) -> None:
    g, node, i = tl.program_id(0), tl.program_id(1) - 1, tl.arange(0, 2 * SPAN)
    tree_ptr, root = trees_ptr + 3 * g * NODES, g * tl.num_programs(1)
    row, count, trunk = root + 1 + node, tl.load(counts_ptr + g), tl.load(trunks_ptr + g)
    depth = tl.load(tree_ptr + 2 * NODES + node, node >= 0, 0)
    slots = tl.where(i == count, tl.load(slots_ptr + root), tl.load(path_ptr + g * SPAN + i, i < count, -1))
    above = node
    for level in range(depth):
        slots = tl.where(i == count + depth - level, tl.load(slots_ptr + root + 1 + above), slots)
        above = tl.load(tree_ptr + NODES + above)
    tl.store(table_ptr + tl.load(starts_ptr + row) + trunk + i, slots, i < tail)
    tl.store(tokens_ptr + row, tl.where(node < 0, tl.load(roots_ptr + g), tl.load(tree_ptr + node, node >= 0, 0)))
    is_padding = (node >= 0) & (depth == 0)
    tl.store(positions_ptr + row, tl.where(is_padding, -1, trunk + count + depth))
    tl.store(slots_ptr + row, -1, is_padding)


def lay_out_trees(trees: Tensor, accepted: Accepted, nodes: int, tail: int, tokens: Tensor, layout: Layout) -> None:
    """Complete a step whose rows are each sequence's root and `nodes` nodes, with `tail` entries after a trunk."""
    step = tokens, layout.positions, layout.slots, layout.starts, layout.table
    _lay_out_trees[len(trees), 1 + nodes](trees, *accepted[:3], accepted.trunks, *step, tail, num_warps=1)


@triton.jit(do_not_specialize=["size", "tail"], do_not_specialize_on_alignment=_STEP_FIELDS)
def _lay_out_blocks(
    counts_ptr: tl.tensor,
    roots_ptr: tl.tensor,
    path_ptr: tl.tensor,
    trunks_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    table_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    size: tl.tensor,
    tail: tl.tensor,
) -> None:
    g, i = tl.program_id(0), tl.arange(0, 2 * NODES)
    root, count, trunk = g * size, tl.load(counts_ptr + g), tl.load(trunks_ptr + g)
    block = tl.load(slots_ptr + root + i - count, (i >= count) & (i < count + size), -1)
    slots = tl.where(i < count, tl.load(path_ptr + g * SPAN + i, i < count, -1), block)
    tl.store(table_ptr + tl.load(starts_ptr + root) + trunk + i, slots, i < tail)
    tl.store(tokens_ptr + root, tl.load(roots_ptr + g))
    tl.store(positions_ptr + root + i, trunk + count + i, i < size)
    tl.store(ends_ptr + root + i, trunk + count + size - 1, i < size)


def lay_out_blocks(accepted: Accepted, size: int, tail: int, ends: Tensor, tokens: Tensor, layout: Layout) -> None:
    """Complete a head's pass, with a block of `size` rows for each sequence. `ends` gets each block's last position."""
    step = tokens, layout.positions, layout.slots, layout.starts, layout.table
    _lay_out_blocks[(len(accepted.counts),)](*accepted[:3], accepted.trunks, *step, ends, size, tail, num_warps=1)


def rehearse(ngrams: Ngrams) -> None:
    """Launch each kernel once, on one sequence with no tree, so that it is compiled before it is needed."""

    def zeros(*size: int) -> Tensor:
        return ngrams.kinds.new_zeros(size or (2 * NODES.value,))

    trees, histories = zeros(1, 3, NODES.value), zeros(1, 2, SPAN.value)
    accepted = accept(trees, zeros(1, 2), zeros(), zeros(), histories, zeros(1), ngrams)
    for guesses in None, (zeros(1, FOLLOWERS.value).float(), zeros(1, FOLLOWERS.value)):
        search(ngrams, zeros(1, SPAN.value), histories, 1, 1, guesses, (1.0, 1.0, 1.0))
    layout = Layout(zeros(), zeros(), zeros(), zeros(), zeros())
    lay_out_trees(trees, accepted, 1, 2, zeros(), layout)
    lay_out_blocks(accepted, 2, 2, zeros(), zeros(), layout)
