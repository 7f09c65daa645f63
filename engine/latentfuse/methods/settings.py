"""Declares settings, with their help and bounds, and checks them."""

import math
import operator
from collections.abc import Iterable
from dataclasses import MISSING, field, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

_HOLDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}


def setting(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
    choices: tuple[str, ...] = (),
    metavar: str | None = None,
    added: bool = False,
    former: Any = MISSING,
) -> Any:
    """Declare a field of a `Settings` dataclass, with its help and the values that it may take.

    Args:
        default: Its value unless another is given.
        help: What it means. One `--set key=value` goes to several methods only if they give the key the same help.
        least: The smallest value allowed.
        above: A value that it must exceed.
        most: The largest value allowed.
        below: A value that it must stay under.
        choices: The only values allowed.
        metavar: The word that stands for its value in the command line's help.
        added: Leave it out of a run's record while it has its default, so that runs from before it existed resume.
        former: The value that those earlier runs had, if it is not today's default. They keep it when they resume.
    """
    bounds = {words: it for words, it in zip(_HOLDS, (least, above, most, below), strict=True) if it is not None}
    metadata = {"help": help, "bounds": bounds, "choices": choices, "metavar": metavar, "added": added}
    return field(default=default, metadata=metadata | ({} if former is MISSING else {"former": former}))


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest name, or all of them."""
    known = list(known)
    nearest = get_close_matches(name.lower(), known, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(known)}"


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


class Settings:
    """The base of a method's frozen dataclass. It checks each field against the bounds that `setting` gave it."""

    def __post_init__(self) -> None:
        for declared in fields(self):  # type: ignore[arg-type]
            value, bounds = getattr(self, declared.name), declared.metadata.get("bounds", {})
            if value is None and (declared.default is None or "None" in str(declared.type)):
                continue
            if (choices := declared.metadata.get("choices")) and value not in choices:
                raise self._refusal(declared.name, f"one of {', '.join(choices)}")
            whole = declared.type in (int, "int", int | None, "int | None")
            if bounds and not (isinstance(value, Integral) or (not whole and _is_finite(value))):
                raise self._refusal(declared.name, "an integer" if whole else "a finite number")
            for words, bound in bounds.items():
                if not _HOLDS[words](value, bound):
                    raise self._refusal(declared.name, f"{words} {bound:,}")

    def _refusal(self, name: str, wanted: str) -> ValueError:
        return ValueError(f"{type(self).__name__}'s {name} must be {wanted}, not {getattr(self, name)!r}")
