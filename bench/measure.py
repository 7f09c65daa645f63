"""What the benchmarks share: interleaved timing, random models at true shapes, and inputs for them."""

import json
import os
import statistics
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.initialization import no_init_weights

from latentfuse import Question
from latentfuse.evaluation import load_questions

SMOL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
SHAPES: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_name("shapes.json").read_text())
IDS = range(3, 3000)


def seconds(work: Callable[[], Any]) -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def race(contenders: dict[Any, Callable[[], Any]], rounds: int = 5, warm_up: bool = True) -> dict[Any, float]:
    """Median seconds of each contender. They take turns, so that a drift in the machine's speed hits all alike."""
    if warm_up:
        for work in contenders.values():
            work()
    times = [{name: seconds(work) for name, work in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in contenders}


def random_model(name: str, device: str = "cuda", dtype: torch.dtype = torch.bfloat16, **changes: Any) -> Any:
    """A transformers model of a published shape, made directly on the device."""
    with torch.device(device), no_init_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**{**SHAPES[name], **changes}), dtype=dtype)
    model.tie_weights()
    # Drawing every weight takes a CPU longer than most benchmarks. A prime length keeps the rows different.
    noise = (torch.randn(4_000_037, generator=torch.Generator().manual_seed(0)) / 50).to(device, dtype)
    for key, parameter in model.requires_grad_(False).named_parameters():
        for part in () if "norm" in key else parameter.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
    if "num_experts" in SHAPES[name]:  # or attention's mean would outweigh a row's token, and rows would route alike
        model.get_input_embeddings().weight *= 500
    return model.eval()


def random_head(name: str, folder: Path, layers: int = 5) -> Path:
    """Saves a DFlash head with random weights for a Qwen3 shape, and returns its folder."""
    own = {"block_size": 16, "dflash_config": {"mask_token_id": 3}}
    head = random_model(name, "cpu", num_hidden_layers=layers, **own).model
    weights, hidden = head.state_dict(), head.config.hidden_size
    del weights["embed_tokens.weight"]
    weights["fc.weight"] = (torch.randn(hidden, layers * hidden) / 50).bfloat16()
    head.config.save_pretrained(folder)
    save_file(weights | {"hidden_norm.weight": torch.ones(hidden).bfloat16()}, folder / "model.safetensors")
    return folder


def word_tokenizer() -> Any:
    """A token a word or sign, about as many as a real one gives. The words of `random_text` are its own ids."""
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", "Yes", "No", *map(str, IDS)])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words)


def questions(dataset: str, count: int, **settings: Any) -> list[Question]:
    """The first questions of "gsm8k" or "math"."""
    source = os.environ.get(f"LATENTFUSE_{dataset.upper()}", {"math": "math500"}.get(dataset, dataset))
    return [Question(row.text, **settings) for row in load_questions(source)[:count]]


def random_ids(count: int, seed: int = 0) -> list[int]:
    return torch.randint(IDS.start, IDS.stop, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def random_text(count: int, seed: int = 0) -> str:
    return " ".join(map(str, random_ids(count, seed)))


@cache
def gpu_ceilings(dtype: torch.dtype = torch.bfloat16) -> tuple[float, float]:
    """Bytes a second in a large copy (read plus written), and operations a second in a large product."""
    block = torch.randn(1 << 30, dtype=dtype, device="cuda")
    other, square = torch.empty_like(block), block[: 8192**2].view(8192, 8192)
    times = race({"copy": lambda: [other.copy_(block) for _ in range(10)]})
    times |= race({"product": lambda: [square @ square.T for _ in range(10)]}, rounds=3)
    return 20 * block.nbytes / times["copy"], 20 * 8192**3 / times["product"]
