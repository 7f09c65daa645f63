"""CTranslate2 in int8 as a peer, on token ids."""

import time
from collections.abc import Sequence
from pathlib import Path

import ctranslate2
import numpy as np
import torch
from transformers import AutoTokenizer

CACHE = Path.home() / ".cache" / "latentfuse" / "ctranslate2"


class CTranslate2:
    """One model, converted once, on torch's count of threads."""

    def __init__(self, name: str) -> None:
        folder = CACHE / name.strip("/").replace("/", "--")
        if not folder.exists():
            converter = ctranslate2.converters.TransformersConverter(name)
            Path(converter.convert(f"{folder}.part", quantization="int8", force=True)).rename(folder)
        self._model = ctranslate2.Generator(str(folder), compute_type="int8", intra_threads=torch.get_num_threads())
        self._words = AutoTokenizer.from_pretrained(name).convert_ids_to_tokens

    def prefill(self, ids: Sequence[int]) -> int:
        """The token that follows `ids`."""
        [result] = self._model.generate_batch([self._words(ids)], max_length=1, include_prompt_in_result=False)
        return result.sequences_ids[0][0]

    def step_seconds(self, ids: Sequence[int], sequences: int, steps: int) -> float:
        """The median step of sequences that each follow their own copy of the KV of `ids`, which is computed once."""
        ends: dict[int, float] = {}
        self._model.generate_batch(
            [self._words(ids[-1:])] * sequences,
            static_prompt=self._words(ids[:-1]),
            max_length=steps + 1,
            min_length=steps + 1,
            include_prompt_in_result=False,
            callback=lambda result: bool(ends.update({result.step: time.perf_counter()})),
        )
        return float(np.median(np.diff(list(ends.values()))))
