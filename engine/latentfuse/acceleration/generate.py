"""The decoding loop of `generate`. transformers prepares the call, so its config and conventions all apply."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from latentfuse.acceleration.arguments import (
    CACHE_NAME,
    CACHE_NAMES,
    left_padding,
    one_batch,
    present,
    require_no_router_logits,
    require_plain_outputs,
)
from latentfuse.acceleration.session import Session
from latentfuse.acceleration.support import Unsupported
from latentfuse.runtime.kv.context import Context

# These keep no state between steps, so they can be applied to one row at a time, drafts included.
ROW_PROCESSORS = (
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
)
ROW_PROCESSOR_BATCH = 4  # above this, one call for the whole batch saves more than drafts do


class Generation:
    """One call, as `generate` hands it to a decoding loop. It raises Unsupported before it has any effect."""

    def __init__(
        self,
        open_session: Callable[[int, bool], Session],
        input_ids: Tensor,
        processors: Any,
        criteria: Any,
        config: Any,
        arguments: dict[str, Any],
        table: Tensor,
    ) -> None:
        self._ids, self._processors, self._criteria, self._config = input_ids, processors, criteria, config
        if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
            raise Unsupported(f"the generation mode is {mode.replace('_', ' ')}")
        # Checkpoints ask for these two, which change how the cache is stored and not the text.
        allowed = (None, "dynamic") if config.return_dict_in_generate else (None, "dynamic", "static", "hybrid")
        if config.cache_implementation not in allowed or config.token_healing:
            raise Unsupported("the generation config chooses a cache_implementation or token healing")
        require_plain_outputs(config.output_attentions, config.output_hidden_states)
        handled = (*CACHE_NAMES, "use_cache", "logits_to_keep", "output_attentions", "output_hidden_states")
        given = {name: value for name, value in present(arguments).items() if name not in handled}
        require_no_router_logits(given, config)
        self._embeddings = given.pop("inputs_embeds", None)
        if input_ids.device != table.device:
            raise Unsupported("input_ids are not on the model's device")
        inputs = one_batch(input_ids if self._embeddings is None else None, self._embeddings, table)
        self._padding = left_padding(given, inputs).tolist()
        self._every_layer = bool(config.return_dict_in_generate and config.output_hidden_states)
        if self._every_layer and any(self._padding):
            raise Unsupported("hidden states were asked for at padded positions")
        if self._every_layer and not config.use_cache:
            raise Unsupported("hidden states were asked for with use_cache=False, which repeats them at every step")
        if criteria.max_length is None:
            raise Unsupported("generation has no length limit")
        self._most = max(criteria.max_length - input_ids.shape[1], 1)
        self._stops = [criterion.eos_token_id for criterion in criteria if hasattr(criterion, "eos_token_id")]
        self._session = open_session(len(inputs) * (inputs.shape[1] + self._most + 1), self._every_layer)
        self._session.require_length(inputs.shape[1] + self._most)

    def run(self, streamer: Any) -> Any:
        session, config = self._session, self._config
        embeddings = session.decoder.embed_tokens(self._ids) if self._embeddings is None else self._embeddings
        prompts = [row[padding:] for row, padding in zip(embeddings, self._padding, strict=True)]
        contexts, slots = session.start(prompts)
        plain = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)
        if (
            not (config.do_sample or config.return_dict_in_generate or streamer is not None)
            and all(type(criterion) in plain for criterion in self._criteria)
            and all(type(processor) in ROW_PROCESSORS for processor in self._processors)
            and (not self._processors or len(prompts) <= ROW_PROCESSOR_BATCH)
        ):
            return self._with_drafts(contexts, prompts)
        return self._in_lockstep(contexts, slots, embeddings, streamer)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _with_drafts(self, contexts: list[Context], prompts: list[Tensor]) -> Tensor:
        """Greedy rows run as the engine's own requests, each at its own pace."""
        ids, stops = self._ids, [token for tokens in self._stops for token in tokens.tolist()]
        words = _likely_tokens(self._session, prompts)

        def continuation(model: Any, row: int) -> Any:
            def process(tokens: list[int], logits: Tensor) -> None:
                so_far = torch.cat([ids[row], ids.new_tensor(tokens)])
                # In the batch's shape, as a processor may hold a value a row, such as its padding.
                logits.copy_(self._processors(so_far.repeat(len(ids), 1), logits.repeat(len(ids), 1))[row])

            prompt, hook = _Worded(contexts[row], words[row]), process if self._processors else None
            return model.generate(prompt, max_new_tokens=self._most, stop_ids=stops, process=hook)

        try:
            outputs = self._session.engine.run(lambda it: it.gather(continuation(it, row) for row in range(len(ids))))
        except FloatingPointError as error:
            raise Unsupported("the logits are not finite") from error
        longest = max(len(output.token_ids) for output in outputs)
        pad = [int(self._config._pad_token_tensor)] if stops else []
        rows = [output.token_ids + pad * (longest - len(output.token_ids)) for output in outputs]
        return torch.cat([ids, torch.tensor(rows, device=ids.device)], 1)

    def _in_lockstep(self, prompts: list[Context], slots: Tensor, embeddings: Tensor, streamer: Any) -> Any:
        """A token a step for the whole batch, so that hooks and torch's random generator see what they always do."""
        session, config, ids = self._session, self._config, self._ids
        records: dict[str, tuple[Any, ...]] = {
            name: ()
            for name in ("scores", "logits", "hidden_states")
            if config.return_dict_in_generate and getattr(config, f"output_{name}")
        }
        replies: list[list[int]] = [[] for _ in prompts]
        contexts = [Context(prompt.allocator, reply, prompt) for prompt, reply in zip(prompts, replies, strict=True)]
        running = torch.ones(len(ids), dtype=torch.bool, device=ids.device)
        if streamer is not None:
            streamer.put(ids.cpu())
        while True:
            states = session.hidden_states(
                slots[:, -(embeddings.shape[1] if self._every_layer else 1) :], self._every_layer
            )
            logits = session.engine.checkpoint.ops.project(states[-1][:, -1], session.weights.head)
            scores = self._processors(ids, logits)
            latest = {"scores": scores, "logits": logits, "hidden_states": (session.first_state(embeddings), *states)}
            records = {name: (*earlier, latest[name]) for name, earlier in records.items()}
            tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
            if self._stops:
                tokens = tokens.where(running, config._pad_token_tensor)
            ids = torch.cat([ids, tokens[:, None]], 1)
            running &= ~self._criteria(ids, records.get("scores"))
            if streamer is not None:
                streamer.put(tokens.cpu())
            if not running.any():
                break
            for reply, token in zip(replies, tokens.tolist(), strict=True):
                reply.append(token)
            if self._every_layer:
                embeddings = session.decoder.embed_tokens(tokens[:, None])
            slots = session.prefixes.compute(contexts)
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return ids
        if config.use_cache:
            slots = session.prefixes.compute(contexts)
            padding = slots[:, :1].expand(-1, min(self._padding))  # that every row has
            records[CACHE_NAME] = session.cache(session.prefixes.keys_and_values(torch.cat([padding, slots], 1)))
        return GenerateDecoderOnlyOutput(sequences=ids, **records)


class _Worded(Context):
    """A context of vectors that tells the drafter which tokens they are."""

    def __init__(self, context: Context, tokens: list[int]) -> None:
        super().__init__(context.allocator, [], context)
        self._tokens = tokens

    def token_ids(self) -> list[int]:
        return self._tokens


def _likely_tokens(session: Session, prompts: list[Tensor]) -> list[list[int]]:
    """The tokens whose embeddings open with the same eight bytes as the prompts' rows. A miss only costs a draft."""
    weights, width = session.weights, 8 // session.dtype.itemsize
    known, order = (weights.embedding.data[:, :width] * weights.embedding.scale).view(torch.int64)[:, 0].sort()
    keys = [
        prompt[:, :width].clone(memory_format=torch.contiguous_format).view(torch.int64)[:, 0] for prompt in prompts
    ]
    places = [torch.searchsorted(known, key).clamp(max=len(known) - 1) for key in keys]
    return [order[place][known[place] == key].tolist() for place, key in zip(places, keys, strict=True)]
