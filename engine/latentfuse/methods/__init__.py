"""The methods. Each is a frozen dataclass of its settings with an async `solve` for one question.

Nothing here imports torch until a method runs, so that settings are checked before a model loads.
"""

import os
import sys
from pkgutil import resolve_name
from typing import Any

from latentfuse.methods.controls import Placeholders, RandomLatents
from latentfuse.methods.cot import CoT
from latentfuse.methods.latentevolve import LatentEvolve, PaperLatentEvolve
from latentfuse.methods.latentmas import LatentMAS
from latentfuse.methods.latentseek import LatentSeek
from latentfuse.methods.ltpo import LTPO, LTPOGroup
from latentfuse.methods.ltpo_gradient import LTPOGradient
from latentfuse.methods.self_consistency import SelfConsistency
from latentfuse.methods.self_refine import SelfRefine
from latentfuse.methods.settings import suggestion
from latentfuse.methods.slot import SLOT
from latentfuse.methods.soft_thinking import SoftThinking
from latentfuse.methods.swireasoning import SwiReasoning

__all__ = [
    "LTPO",
    "METHODS",
    "SLOT",
    "CoT",
    "LTPOGradient",
    "LTPOGroup",
    "LatentEvolve",
    "LatentMAS",
    "LatentSeek",
    "PaperLatentEvolve",
    "Placeholders",
    "RandomLatents",
    "SelfConsistency",
    "SelfRefine",
    "SoftThinking",
    "SwiReasoning",
    "method_class",
]

METHODS: dict[str, type] = {
    "cot": CoT,
    "self-consistency": SelfConsistency,
    "self-refine": SelfRefine,
    "latentseek": LatentSeek,
    "latentevolve": LatentEvolve,
    "latentevolve-paper": PaperLatentEvolve,
    "ltpo": LTPO,
    "ltpo-group": LTPOGroup,
    "ltpo-gradient": LTPOGradient,
    "soft-thinking": SoftThinking,
    "swireasoning": SwiReasoning,
    "latentmas": LatentMAS,
    "slot": SLOT,
    "placeholders": Placeholders,
    "random-latents": RandomLatents,
}


def import_object(name: str) -> Any:
    """The object named `their.module:name`, with the working directory importable."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {name!r}: {error}") from error


def method_class(name: str) -> type:
    """Return a method's class, given its name on the command line or `your.module:Class`."""
    if name in METHODS:
        return METHODS[name]
    if ":" not in name:
        raise ValueError(f"unknown method {name!r} (your own is written module:Class); {suggestion(name, METHODS)}")
    found = import_object(name)
    if not isinstance(found, type) or not (hasattr(found, "solve") or hasattr(found, "learning")):
        raise ValueError(f"{name} is not a method: it must be a class with an async solve(question, model)")
    return found
