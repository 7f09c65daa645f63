"""llama.cpp as a peer, on token ids. `pip install llama-cpp-python` builds it natively for this machine."""

import weakref
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from llama_cpp._logger import set_verbose
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from measure import race
from transformers import AutoModelForCausalLM

CACHE = Path.home() / ".cache" / "latentfuse" / "gguf"
BATCH = 2048


def write_gguf(name: str, kind: str = "bf16") -> Path:
    """A GGUF of a Llama-architecture checkpoint, without its tokenizer, in bf16, Q8_0 or Q4_0. It is written once."""
    path = CACHE / f"{name.strip('/').replace('/', '--')}-{kind}.gguf"
    if path.exists():
        return path
    if kind != "bf16":
        settings, unfinished = llama_cpp.llama_model_quantize_default_params(), path.with_suffix(".part")
        settings.ftype = getattr(gguf.LlamaFileType, f"MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(write_gguf(name)), bytes(unfinished), settings):
            raise RuntimeError(f"llama.cpp could not quantise {name} to {kind}")
        return unfinished.rename(path)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError(f"{name} is {config.model_type} with {config.rope_parameters}; use llama with default rope")
    CACHE.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(unfinished := path.with_suffix(".part"), "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        tensor, target = parameter.detach(), names.get_name(key, try_suffixes=[".weight", ".bias"])
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates adjacent pairs, and transformers a head's halves
            tensor = tensor.unflatten(0, [-1, 2, config.head_dim // 2]).transpose(1, 2).flatten(0, 2)
        if tensor.ndim == 1:
            writer.add_tensor(target, tensor.float().numpy())
        else:
            writer.add_tensor(target, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return unfinished.rename(path)


class LlamaCpp:
    """One model with room for `sequences` of `context` tokens, on torch's count of threads.

    `flash_attention` is fixed for the object's life. `fastest` tries both settings on the work to be timed.
    """

    def __init__(
        self, name: str, kind: str = "bf16", sequences: int = 1, context: int = 2048, flash_attention: bool = True
    ) -> None:
        set_verbose(False)
        llama_cpp.llama_backend_init()
        self.sequences, path = sequences, write_gguf(name, kind)
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_seq_max = sequences * context, BATCH, sequences
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int(flash_attention)
        self._context = model and llama_cpp.llama_init_from_model(model, settings)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not load {path} for {sequences} x {context} tokens")
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._read: list[int] = []  # as a draft model: the tokens whose KV it has
        self._batch = llama_cpp.llama_batch_init(BATCH, 0, 1)
        weakref.finalize(self, _free, self._batch, self._context, model)

    @classmethod
    def fastest(cls, work: Callable[["LlamaCpp"], Callable[[], object]], name: str, **sizes: Any) -> "LlamaCpp":
        """The peer, with flash attention on or off, on which the function that `work(peer)` returns runs sooner."""
        peers = {flash: cls(name, flash_attention=flash, **sizes) for flash in (True, False)}
        times = race({flash: work(peer) for flash, peer in peers.items()}, rounds=3, warm_up=False)
        return peers[min(times, key=times.get)]

    def _decode(self, rows: Sequence[tuple[int, int, int]], outputs: int) -> list[int]:
        return self._run(rows, outputs).argmax(1).tolist()

    def _run(self, rows: Sequence[tuple[int, int, int]], outputs: int) -> np.ndarray:
        """Run rows of (sequence, position, token), and return the logits of the last `outputs`."""
        batch = self._batch
        for first in range(0, len(rows), BATCH):
            batch.n_tokens = min(BATCH, len(rows) - first)
            for i, (sequence, position, token) in enumerate(rows[first : first + BATCH]):
                batch.seq_id[i][0], batch.n_seq_id[i], batch.pos[i], batch.token[i] = sequence, 1, position, token
                batch.logits[i] = first + i >= len(rows) - outputs
            if status := llama_cpp.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}; 1 means that `context` is too small")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (outputs, self._vocabulary))

    def logits(self, ids: Sequence[int], outputs: int) -> torch.Tensor:
        """Start sequence 0 afresh with `ids`, and return the last rows' logits."""
        llama_cpp.llama_memory_clear(self._memory, False)
        return torch.tensor(self._run([(0, position, token) for position, token in enumerate(ids)], outputs))

    def prefill(self, ids: Sequence[int]) -> int:
        """Start sequence 0 afresh with `ids`, and return the next token."""
        return int(self.logits(ids, 1).argmax())

    def decode_step(self, ids: Sequence[int]) -> Callable[[], list[int]]:
        """A function that runs one step: a token for every sequence, each after its own copy of `ids`' KV."""
        token, length = self.prefill(ids), len(ids)
        for sequence in range(1, self.sequences):
            llama_cpp.llama_memory_seq_cp(self._memory, 0, sequence, -1, -1)
        batch = [(sequence, length, token) for sequence in range(self.sequences)]

        def step() -> list[int]:
            llama_cpp.llama_memory_seq_rm(self._memory, -1, length, -1)
            return self._decode(batch, len(batch))

        return step

    def draft(self, text: Sequence[int], count: int) -> list[int]:
        """As the draft model of another: `count` greedy tokens after `text`, on the KV of what it has read of that."""
        kept = sum(1 for _ in takewhile(bool, map(eq, self._read, text[:-1])))
        llama_cpp.llama_memory_seq_rm(self._memory, 0, kept, -1)
        tokens = list(text)
        for _ in range(count):
            tokens += self._decode([(0, position, tokens[position]) for position in range(kept, len(tokens))], 1)
            kept = len(tokens) - 1
        self._read = tokens[:kept]
        return tokens[len(text) :]

    def generate(
        self,
        ids: Sequence[int],
        stop_ids: Collection[int],
        cap: int,
        drafts: int = 0,
        drafter: "LlamaCpp | None" = None,
    ) -> list[int]:
        """Greedy tokens, with the stop id. Each step has `drafts`, from `drafter` or else from an n-gram lookup."""
        lookup = LlamaPromptLookupDecoding(max_ngram_size=3, num_pred_tokens=drafts)
        propose = drafter.draft if drafter else lambda text, _: lookup(np.array(text, np.intc)).tolist()
        text, end = [*ids, self.prefill(ids)], len(ids) + cap
        while text[-1] not in stop_ids and len(text) < end:
            draft = propose(text, drafts)[: end - len(text) - 1] if drafts else []
            rows = [(0, len(text) - 1 + i, token) for i, token in enumerate([text[-1], *draft])]
            for token, drafted in zip(self._decode(rows, len(rows)), [*draft, None], strict=True):
                text.append(token)
                if token != drafted or token in stop_ids:
                    break
            llama_cpp.llama_memory_seq_rm(self._memory, 0, len(text) - 1, -1)
        return text[len(ids) :]


def _free(batch: object, context: object, model: object) -> None:
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
