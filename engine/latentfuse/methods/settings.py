"""Declares a method's settings, with their help and bounds, and checks them."""

import math
from dataclasses import field, fields
from numbers import Integral, Real
from typing import Any


def setting(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    choices: tuple[str, ...] = (),
) -> Any:
    return field(default=default, metadata={"help": help, "bounds": (least, above, most), "choices": choices})


class Settings:
    """Base of frozen dataclasses whose fields are `setting`s."""

    def __post_init__(self) -> None:
        for declared in fields(self):  # type: ignore[arg-type]
            value, name = getattr(self, declared.name), f"{type(self).__name__}'s {declared.name}"
            if value is None and declared.default is None:
                continue
            if (choices := declared.metadata.get("choices")) and value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
            least, above, most = declared.metadata.get("bounds", (None,) * 3)
            if least is None and above is None and most is None:
                continue
            kind, noun = (Integral, "an integer") if type(declared.default) is int else (Real, "a finite number")
            if not isinstance(value, kind) or not math.isfinite(value):
                raise ValueError(f"{name} must be {noun}, not {value!r}")
            for words, bound, broken in (
                ("at least", least, least is not None and value < least),
                ("above", above, above is not None and value <= above),
                ("at most", most, most is not None and value > most),
            ):
                if broken:
                    raise ValueError(f"{name} must be {words} {bound}, not {value!r}")
