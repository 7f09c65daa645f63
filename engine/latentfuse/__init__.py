"""A fast engine for latent test-time scaling."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from latentfuse.question import Output, Question, Solution

if TYPE_CHECKING:
    from latentfuse.acceleration import accelerate
    from latentfuse.runtime.engine import Engine
    from latentfuse.runtime.model import Model

__all__ = ["Engine", "Model", "Output", "Question", "Solution", "accelerate"]

# These need torch, which takes seconds to import.
_LAZY = {
    "Engine": "latentfuse.runtime.engine",
    "Model": "latentfuse.runtime.model",
    "accelerate": "latentfuse.acceleration",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'latentfuse' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
