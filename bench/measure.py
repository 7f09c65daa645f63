"""What the benchmarks share: interleaved timing, random models at true shapes, and the machine's ceilings."""

import json
import os
import statistics
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from latentfuse import Question
from latentfuse.evaluation import load_questions

SMOL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
SHAPES: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_name("shapes.json").read_text())


def seconds(work: Callable[[], Any]) -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def race(contenders: dict[str, Callable[[], Any]], rounds: int = 5, warm_up: bool = True) -> dict[str, float]:
    """Median seconds of each contender. They take turns, so that a drift in the machine's speed hits all alike."""
    if warm_up:
        for work in contenders.values():
            work()
    times = [{name: seconds(work) for name, work in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in contenders}


def random_model(name: str, **changes: Any) -> Any:
    """A bf16 transformers model of a published shape, made directly on the GPU."""
    with torch.device("cuda"):
        config = AutoConfig.for_model(**{**SHAPES[name], **changes})
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def questions(dataset: str, count: int, **settings: Any) -> list[Question]:
    """The first questions of "gsm8k" or "math"."""
    source = os.environ.get(f"LATENTFUSE_{dataset.upper()}", {"math": "math500"}.get(dataset, dataset))
    return [Question(row.text, **settings) for row in load_questions(source)[:count]]


def random_ids(count: int, seed: int = 0) -> list[int]:
    return torch.randint(1000, 30_000, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@cache
def gpu_ceilings() -> tuple[float, float]:
    """Bytes a second in a large copy (read plus written), and operations a second in a large bf16 product."""
    block = torch.randn(1 << 30, dtype=torch.bfloat16, device="cuda")
    other, square = torch.empty_like(block), block[: 8192**2].view(8192, 8192)
    times = race({"copy": lambda: [other.copy_(block) for _ in range(10)]})
    times |= race({"product": lambda: [square @ square.T for _ in range(10)]}, rounds=3)
    return 20 * block.nbytes / times["copy"], 20 * 8192**3 / times["product"]
