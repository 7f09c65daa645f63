"""A fast engine for latent test-time scaling."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from latentfuse.question import Compute, Output, Question, Solution

if TYPE_CHECKING:
    from latentfuse.acceleration import accelerate
    from latentfuse.runtime.engine import Engine
    from latentfuse.runtime.handle import Model
    from latentfuse.runtime.schedule.decoding import Feedback
    from latentfuse.runtime.schedule.score import Scores
    from latentfuse.runtime.taps import Tap

__all__ = ["Compute", "Engine", "Feedback", "Model", "Output", "Question", "Scores", "Solution", "Tap", "accelerate"]

# These need torch, which takes seconds to import.
_LAZY = {
    "Engine": "latentfuse.runtime.engine",
    "Feedback": "latentfuse.runtime.schedule.decoding",
    "Model": "latentfuse.runtime.handle",
    "Scores": "latentfuse.runtime.schedule.score",
    "Tap": "latentfuse.runtime.taps",
    "accelerate": "latentfuse.acceleration",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'latentfuse' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
