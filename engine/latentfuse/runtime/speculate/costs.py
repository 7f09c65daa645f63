"""What a step costs at each count of rows."""

from bisect import bisect_left
from collections.abc import Callable

STALE_STEPS = 200  # a measurement is dropped after this many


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
        self._sizes = sorted(self._measured)
        self._seconds = [self._measured[size][0] for size in self._sizes]
        for index in range(len(self._sizes) - 2, -1, -1):  # fewer rows never cost more
            self._seconds[index] = min(self._seconds[index : index + 2])

    def __call__(self, rows: int) -> float:
        size, sizes, seconds = self._bucket(rows), self._sizes, self._seconds
        above = bisect_left(sizes, size)
        if above in (0, len(sizes)):
            nearest = min(above, len(sizes) - 1)
            return float(seconds[nearest] * (size / sizes[nearest]) ** 0.3)
        share = (size - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return seconds[above - 1] + share * (seconds[above] - seconds[above - 1])


class ModelledCosts:
    """A step's cost in plain steps, with no clock. The figures are an H100's, for Qwen3-8B's shape."""

    drafting = 0.18  # the host's work, during which the device idles

    def __init__(self, bucket: Callable[[int], int]) -> None:
        self._bucket = bucket

    def record(self, rows: int, seconds: float) -> None:
        pass

    def __call__(self, rows: int) -> float:
        return 1 + self._bucket(rows) / 300
