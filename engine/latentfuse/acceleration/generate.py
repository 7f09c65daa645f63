"""The decoding loop of `generate`. transformers prepares the call, so its config and conventions all apply."""

from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from latentfuse import compat
from latentfuse.acceleration.arguments import is_plain_cache, one_batch, present, read_columns, require_no_router_logits
from latentfuse.acceleration.session import Session, visible_rows
from latentfuse.acceleration.support import Unsupported
from latentfuse.runtime.execute.batch import Sampling
from latentfuse.runtime.given_kv import Columns
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.schedule.decoding import Decoding
from latentfuse.runtime.schedule.generate import Generate
from latentfuse.runtime.speculate.drafter import Topic

# These keep no state between steps, so they can be applied to one row at a time, drafts included.
ROW_PROCESSORS = (
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
)
# These run none of the script's code, which could read or edit its cache between two steps.
CACHE_BLIND = (
    *ROW_PROCESSORS,
    *(transformers.TemperatureLogitsWarper, transformers.TopKLogitsWarper, transformers.TopPLogitsWarper),
    *(transformers.MinPLogitsWarper, transformers.MaxLengthCriteria, transformers.EosTokenCriteria),
    transformers.StopStringCriteria,
)
UNUSED = ("use_cache", "logits_to_keep", "output_attentions", "output_hidden_states", "tokenizer")
ROW_PROCESSOR_BATCH = 4  # above this, one call for the whole batch saves more than drafts do


def generate_with_loop(model: Any, loop: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """transformers' `generate`, with `loop` for `_sample`. `custom_generate` would lose the tokenizer and streamer."""
    twin: Any = object.__new__(_twin_class(model.__class__))
    for name, value in {"__dict__": vars(model), "_model": model, "_loop": loop}.items():
        object.__setattr__(twin, name, value)
    return type(model).generate(twin, **arguments)


@cache
def _twin_class(kind: type) -> type:
    """Its instances share a model's attributes, and pass their calls on to it."""
    members = {
        "__slots__": ("_model", "_loop"),
        "__module__": kind.__module__,
        "__call__": lambda twin, *args, **kwargs: twin._model(*args, **kwargs),
        "_sample": lambda twin, *args, **kwargs: twin._loop(*args, **kwargs),
    }
    return type(kind.__name__, (kind,), members)


class Generation:
    """One call, as `generate` hands it to its decoding loop. It raises Unsupported before it has any effect."""

    def __init__(
        self,
        open_session: Callable[[int, bool, int], Session],
        decoder: Any,
        ids: Tensor,
        arguments: dict[str, Any],
        shares_cache: bool,
    ) -> None:
        """If it `shares_cache` with the caller, it goes on from that cache, and extends it in the end."""
        given, table = present(arguments), decoder.embed_tokens.weight
        self._ids, self._cache, self._streamer = ids, compat.cache_among(given), given.pop("streamer", None)
        self._processors, self._criteria = given.pop("logits_processor"), given.pop("stopping_criteria")
        self._config = config = given.pop("generation_config")
        self._fills_cache = shares_cache or bool(config.return_dict_in_generate and config.use_cache)
        self._every_layer = bool(config.return_dict_in_generate and config.output_hidden_states)
        self._pads = any(hasattr(it, "eos_token_id") for it in self._criteria)  # a row that has finished
        self._require_plain_settings(given.pop("synced_gpus", False), shares_cache)
        require_no_router_logits(given, config)
        for name in (*compat.CACHE_NAMES, *UNUSED):
            given.pop(name, None)

        embeddings, past = given.pop("inputs_embeds", None), int(self._cache.get_seq_length()) if shares_cache else 0
        inputs = one_batch(ids if embeddings is None else None, embeddings, table)
        if ids.device != table.device or inputs.shape[1] <= past:
            raise Unsupported("input_ids are not on the model's device, or do not repeat what the cache holds")
        if isinstance(mask := given.get("attention_mask"), Tensor) and mask.ndim == 2:  # as transformers' loop counts
            given.setdefault("position_ids", mask.long().cumsum(1) - 1)
        elif past and getattr(config, "_mask_length", None) != inputs.shape[1]:  # which notes a mask that it dropped
            raise Unsupported("nothing says whether input_ids repeat what the cache holds")
        whole = read_columns(given, inputs, 0, decoder.config)
        self._columns = Columns(whole.visible, whole.positions[:, past:])
        self._most = max(self._criteria.max_length - ids.shape[1], 1)
        positions = len(inputs) * (inputs.shape[1] + self._most + 1)
        self._session = session = open_session(positions, self._every_layer, len(inputs))
        session.require_length(inputs.shape[1] + self._most)
        if not whole.are_sequences or (any(session.windows) and (past or whole.has_holes)):
            raise Unsupported("the rows have positions of their own, or a window meets padding or a cache")
        if past and session.has_states:
            raise Unsupported("the loop goes on from recurrent states that the caller holds")
        if self._every_layer and (past or whole.has_holes):
            raise Unsupported("hidden states were asked for, with a cache or with padding in the middle")
        self._first_state = session.first_state(decoder.embed_tokens(ids) if embeddings is None else embeddings)
        self._past = session.past(self._cache, session.layers, self._columns) if self._fills_cache else []
        self._prompts = visible_rows(self._first_state[:, past:], whole.visible[:, past:])
        if not past:
            session.notice_edits(session.layers)
            self._starts, _ = session.start(self._prompts, session.layers)

    def _require_plain_settings(self, synced: bool, shares_cache: bool) -> None:
        config, hooks = self._config, (*self._processors, *self._criteria)
        # Checkpoints ask for the last two, which change how the cache is stored and not the text.
        if config.cache_implementation not in (None, "dynamic", "static", "hybrid"):
            raise Unsupported("the generation config chooses a cache_implementation")
        if self._fills_cache and (not config.use_cache or not is_plain_cache(self._cache)):
            raise Unsupported("the cache to fill is not a DynamicCache, or is not to be used")
        if shares_cache and (self._streamer or not all(type(it) in CACHE_BLIND for it in hooks)):
            raise Unsupported("the script's own code could see the cache between two steps")
        if config.output_attentions or not isinstance(config.output_hidden_states, bool | None):
            raise Unsupported("attention outputs, or hidden states of chosen layers, were asked for")
        if self._every_layer and not config.use_cache:
            raise Unsupported("hidden states were asked for with use_cache=False, which repeats them at every step")
        if synced or self._criteria.max_length is None:
            raise Unsupported("the loop must keep in step with other processes, or has no length limit")

    def run(self) -> Any:
        if not self._past:
            return self._decode()
        with self._session.prefixes.holding(self._past, self._columns.visible[:, : self._columns.past]) as held:
            self._starts = [Context(it.allocator, rows, it) for it, rows in zip(held, self._prompts, strict=True)]
            return self._decode()

    def _decode(self) -> Any:
        """A token a turn for the whole batch, so that hooks and torch's random generator see what they always do."""
        session, config, ids, streamer = self._session, self._config, self._ids, self._streamer
        records: dict[str, tuple[Any, ...]] = {
            name: ()
            for name in ("scores", "logits", "hidden_states")
            if config.return_dict_in_generate and getattr(config, f"output_{name}")
        }
        replies: list[list[int]] = [[] for _ in self._starts]
        contexts = [Context(it.allocator, reply, it) for it, reply in zip(self._starts, replies, strict=True)]
        running, first = torch.ones(len(ids), dtype=torch.bool, device=ids.device), self._first_state
        with closing(self._drafted(running)) as drafted:
            while True:
                if (tokens := next(drafted, None)) is None:
                    tokens, latest = self._step(ids, contexts, first)
                    records = {name: (*earlier, latest[name]) for name, earlier in records.items()}
                if self._pads:
                    tokens = tokens.where(running, config._pad_token_tensor)
                ids = torch.cat([ids, tokens[:, None]], 1)
                if streamer is not None:
                    streamer.put(tokens.cpu())
                running &= ~self._criteria(ids, records.get("scores"))
                if not running.any():
                    break
                for reply, token in zip(replies, tokens.tolist(), strict=True):
                    reply.append(token)
                if self._every_layer:
                    first = session.first_state(session.decoder.embed_tokens(tokens[:, None]))
        if streamer is not None:
            streamer.end()
        if self._fills_cache:
            slots, end = session.prefixes.compute(contexts), len(replies[0])
            prompts, answers = slots.tensor_split([slots.shape[1] - end], 1)
            slots = torch.cat([self._columns.new_slots(prompts), answers], 1)
            tensors = session.prefixes.keys_and_values(contexts, slots)
            compat.extend_cache(self._cache, session.layers, tensors, slots.shape[1])
            records[compat.CACHE_NAME] = self._cache
        return GenerateDecoderOnlyOutput(sequences=ids, **records) if config.return_dict_in_generate else ids

    def _step(self, ids: Tensor, contexts: list[Context], first: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The next tokens, and what `generate` can record of their step. `first` is the first layer's input there."""
        session = self._session
        slots, whole_prompt = session.prefixes.compute(contexts), self._every_layer and first is self._first_state
        slots = self._columns.new_slots(slots) if whole_prompt else slots[:, -1:]
        states = session.hidden_states(slots, self._every_layer)
        logits = session.engine.checkpoint.ops.project(states[-1][:, -1], session.weights.head)
        scores = self._processors(ids, logits)
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._config.do_sample else scores.argmax(-1)
        return tokens, {"scores": scores, "logits": logits, "hidden_states": (first, *states)}

    def _drafted(self, running: Tensor) -> Generator[Tensor, None, None]:
        """Each turn's tokens, for as long as greedy rows can run ahead as the engine's own requests, with drafts."""
        ids, session, processors = self._ids, self._session, self._processors
        if (
            self._config.do_sample
            or self._config.return_dict_in_generate
            or not all(type(processor) in ROW_PROCESSORS for processor in processors)
            or (processors and len(ids) > ROW_PROCESSOR_BATCH)
        ):
            return
        ends = [it.eos_token_id.tolist() for it in self._criteria if type(it) is transformers.EosTokenCriteria]
        stops, topic = frozenset(token for tokens in ends for token in tokens), Topic()

        def continuation(row: int, words: list[int]) -> Generate:
            def process(tokens: list[int], logits: Tensor) -> None:
                so_far = torch.cat([ids[row], ids.new_tensor(tokens)])
                # In the batch's shape, as a processor may hold a value a row, such as its padding.
                logits.copy_(processors(so_far.repeat(len(ids), 1), logits.repeat(len(ids), 1))[row])

            decoding = Decoding(self._most, stops, Sampling(), process=process if processors else None)
            return Generate(_Worded(self._starts[row], words), decoding, session.engine.checkpoint, topic)

        rows = [continuation(*pair) for pair in enumerate(_likely_tokens(session, self._first_state, self._columns))]
        # Where logits are not finite, `_step` takes over and chooses as torch does.
        with closing(session.prefixes.steps(rows)) as steps, suppress(FloatingPointError, MemoryError):
            for turn in range(self._most):
                for row, wanted in zip(rows, running.tolist(), strict=True):
                    if self._pads and not (wanted or row.done):
                        session.engine.scheduler.cancel(row)
                while not all(row.done or len(row.token_ids) > turn for row in rows):
                    next(steps)
                if any(
                    len(row.token_ids) <= turn for row, wanted in zip(rows, running.tolist(), strict=True) if wanted
                ):
                    return
                yield ids.new_tensor([row.token_ids[turn] if turn < len(row.token_ids) else 0 for row in rows])


class _Worded(Context):
    """A context of vectors that tells the drafter which tokens they are."""

    def __init__(self, context: Context, tokens: list[int]) -> None:
        super().__init__(context.allocator, [], context)
        self._tokens = tokens

    def token_ids(self) -> list[int]:
        return self._tokens


def _likely_tokens(session: Session, embeddings: Tensor, columns: Columns) -> list[list[int]]:
    """The tokens whose embeddings open with the same eight bytes as the prompts' rows. A miss only costs a draft."""
    weights, width = session.weights, 8 // session.dtype.itemsize
    known, order = (weights.embedding.data[:, :width] * weights.embedding.scale).view(torch.int64)[:, 0].sort()
    openings = embeddings[..., :width].clone(memory_format=torch.contiguous_format).view(torch.int64)[..., 0]
    keys = [row[torch.from_numpy(kept)] for row, kept in zip(openings, columns.visible, strict=True)]
    places = [torch.searchsorted(known, key).clamp(max=len(known) - 1) for key in keys]
    return [order[place][known[place] == key].tolist() for place, key in zip(places, keys, strict=True)]
