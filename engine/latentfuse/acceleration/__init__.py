"""`accelerate(model)`: a transformers model whose calls run on the engine wherever that gives the same result."""

from latentfuse.acceleration.patch import Acceleration, accelerate

__all__ = ["Acceleration", "accelerate"]
