"""What a gradient is taken with respect to: a call's candidates, and the vectors of its taps."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from latentfuse.runtime.taps import Tap

Of = Literal["candidates"] | Tap | Sequence[Literal["candidates"] | Tap]


@dataclass(frozen=True)
class Source:
    tensor: Tensor  # the caller's own
    edits: tuple[int, ...]  # its places among the call's taps that edit; none for the candidates


def tracked_sources(candidates: Tensor, taps: list[Tap]) -> list[Source]:
    """Those that require a gradient."""
    vectors = [tap.vectors for tap in taps if tap.vectors is not None]
    sources = Source(candidates, ()), *(Source(it, (index,)) for index, it in enumerate(vectors))
    return [source for source in sources if source.tensor.requires_grad]


def named_sources(of: Of, candidates: Tensor, taps: list[Tap]) -> list[Source]:
    editing = [tap for tap in taps if tap.vectors is not None]

    def source(name: object) -> Source:
        if isinstance(name, str) and name == "candidates":
            return Source(candidates, ())
        if isinstance(name, Tap) and name.vectors is not None and name in editing:
            return Source(name.vectors, tuple(index for index, tap in enumerate(editing) if tap is name))
        given = f"a Tap.{name.action} that is no such tap" if isinstance(name, Tap) else reprlib.repr(name)
        raise ValueError(
            f'of must be "candidates", a tap in `taps` that adds or replaces, or a list of them, not {given}'
        )

    return [source(name) for name in (of if isinstance(of, list | tuple) and of else [of])]
