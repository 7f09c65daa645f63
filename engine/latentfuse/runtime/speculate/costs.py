"""What a step costs at each count of rows, and the account of what drafting has saved and wasted."""

from bisect import bisect_left
from collections.abc import Callable

from latentfuse_kernels import Ops

STALE_STEPS = 200  # a measurement is dropped after this many
ALLOWANCE = 0.01  # the share of each step that drafting may waste


class StepCosts:
    """The seconds that a step takes, by its count of rows. Unmeasured sizes are guessed low, so that they get tried."""

    def __init__(self, bucket: Callable[[int], int]) -> None:
        self._bucket = bucket
        self._measured: dict[int, tuple[float, int]] = {}  # by size: the seconds, and the step that measured them
        self._sizes: list[int] = []
        self._seconds: list[float] = []
        self._clock = 0

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def record(self, rows: int, seconds: float) -> None:
        size = self._bucket(rows)
        self._clock += 1
        known = self._measured.get(size, (seconds, 0))[0]
        # Noise only ever slows a step down, so believe a faster one sooner.
        self._measured[size] = (
            known + (min(seconds, 2 * known) - known) * (0.7 if seconds < known else 0.2),
            self._clock,
        )
        self._measured = {size: it for size, it in self._measured.items() if self._clock - it[1] < STALE_STEPS}
        # A step is bound by memory or by arithmetic, so its cost is convex in its rows. What lies above is noise.
        hull: list[tuple[int, float]] = []
        for size, (cost, _) in sorted(self._measured.items()):
            while len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], (size, cost)):
                hull.pop()
            hull.append((size, cost))
        self._sizes, self._seconds = [size for size, _ in hull], [cost for _, cost in hull]
        for index in range(len(hull) - 2, -1, -1):  # fewer rows never cost more
            self._seconds[index] = min(self._seconds[index : index + 2])

    def __call__(self, rows: int) -> float:
        size, sizes, seconds = self._bucket(rows), self._sizes, self._seconds
        above = bisect_left(sizes, size)
        if above in (0, len(sizes)):
            nearest = min(above, len(sizes) - 1)
            return float(seconds[nearest] * (size / sizes[nearest]) ** 0.3)
        share = (size - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return seconds[above - 1] + share * (seconds[above] - seconds[above - 1])


def _slope(a: tuple[int, float], b: tuple[int, float]) -> float:
    return (b[1] - a[1]) / (b[0] - a[0])


class ModelledCosts:
    """A step's cost in plain steps, with no clock. The figures are an H100's, for Qwen3-8B's shape."""

    drafting = 0.18  # the host's work, during which the device idles
    drafting_ahead = 0.02  # the device's search, in its place. This one is an estimate

    def __init__(self, bucket: Callable[[int], int], share: float = 1.0) -> None:
        """`share` is the cost of one row, for a model that is not the engine's own."""
        self._bucket, self._share = bucket, share

    def record(self, rows: int, seconds: float) -> None:
        pass

    def __call__(self, rows: int) -> float:
        return self._share * (1 + self._bucket(rows) / 300)


def costs_for(ops: Ops, share: float = 1.0) -> StepCosts | ModelledCosts:
    """Where a row's rounding depends on the size of its step, no clock may decide that size."""

    def bucket(rows: int) -> int:
        return ops.bucket(rows, rows)[0]

    return StepCosts(bucket) if ops.invariant_rows is None else ModelledCosts(bucket, share)


class RunningRatio:
    """The ratio of two sums, in which old terms fade. It starts at 1."""

    def __init__(self) -> None:
        self._above = self._below = 4.0

    def add(self, above: float, below: float) -> None:
        self._above, self._below = 0.97 * self._above + above, 0.97 * self._below + below

    def __float__(self) -> float:
        return self._above / self._below


class Account:
    """Drafting runs on credit, counted in plain steps: what it saves is paid in, and what it wastes is paid out.

    While in debt it rests, and each step then pays a little in. That bounds the loss on any text.
    """

    def __init__(self, first: float = 1.0, most: float = 8.0, most_debt: float = 1.0) -> None:
        self._balance, self._first, self._most = first, first, most
        self._most_debt = most_debt  # one stall, such as a garbage collection, must not end drafting for good

    @property
    def in_debt(self) -> bool:
        return self._balance < 0

    def rest(self) -> None:
        self._balance = min(self._balance + ALLOWANCE, max(self._balance, self._first))

    def pay(self, saved: float, allowance: float = ALLOWANCE) -> None:
        self._balance = min(max(self._balance + allowance + saved, -self._most_debt), self._most)
