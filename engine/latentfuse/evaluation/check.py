"""Compares the engine with transformers, on the user's own model and hardware."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from latentfuse import compat
from latentfuse.evaluation import load_questions
from latentfuse.model.blocks import HEAD
from latentfuse.model.checkpoint import load_transformers
from latentfuse.model.pretrained import Pretrained
from latentfuse.question import Question
from latentfuse.runtime.engine import Engine
from latentfuse.runtime.execute.step import Mark

QUESTION = Question("A shelf holds 14 jars with 6 plums in each. Then 19 plums are eaten. How many are left?")
NEW_TOKENS = 24
FP32_ERROR = 1e-4
ANSWERS, ANSWER_TOKENS = 4, 96  # on which int8 is compared
MOST_DIVERGENCE = 0.02  # about ten times what int8 gives on real models, and a tenth of what four bits give
ROUNDINGS = 10  # the error allowed, in units of a 16-bit dtype's precision, where transformers overflows in it
Text = tuple[list[int], list[int]]  # a prompt and its answer


@dataclass(frozen=True)
class Finding:
    name: str
    measured: str
    passed: bool


@torch.no_grad()
def compare(model: str, dtype: str = "auto", device: str = "auto", **options: Any) -> list[Finding]:
    """Errors are against transformers in fp32. In half precision they may be twice those of transformers' own.

    Where its own results are not finite, as Gemma 3's are not in float16, the limit is a fixed one.
    """
    files = Pretrained(model)
    engine = Engine(files, dtype, device, **{**options, "kv_tokens": 1024})
    if engine.checkpoint.quantize:
        texts = answered(engine, [Question(it.text) for it in load_questions(None)[:ANSWERS]], ANSWER_TOKENS)
        logits, place, precision = answer_logits(engine, texts), engine.device, engine.dtype
        del engine  # the weights are held once at a time
        mean = float(divergence(exact_logits(exact_model(files, precision, place), texts, place), logits).mean())
        measured = f"{mean:.4f} over {len(logits)} tokens of {len(texts)} answers, limit {MOST_DIVERGENCE}"
        return [Finding("int8: mean KL divergence from fp32", measured, mean <= MOST_DIVERGENCE)]
    has_text = engine.chat.tokenizer is not None
    prompt = engine.chat.ask(QUESTION) if has_text else list(range(3, 67))
    engine.generate([prompt], 2)
    began = Mark(engine.device)
    [output] = engine.generate([prompt], NEW_TOKENS, stop_ids=[], hidden_states=NEW_TOKENS)
    seconds = Mark(engine.device).since(began)
    inputs = engine.embed(prompt + output.token_ids[:-1])
    noise = engine.checkpoint.ops.perturb(inputs[-4:].float(), engine.checkpoint.embedding_rms, 0, 0, 1)
    candidate = noise.to(engine.dtype)
    context = engine.prefill(prompt, hidden_states=True)
    ours = context.hidden_states, output.hidden_states, engine.score(context, candidate, logits=True).logits
    place, precision = engine.device, engine.dtype
    del engine, context  # the weights are held once at a time

    reference = _reference(files, precision, precision).to(place)
    theirs = _results(reference, inputs, len(prompt), candidate)
    their_time = f"{_seconds(reference, inputs[: len(prompt)]):.2f} s" if theirs[-1].isfinite().all() else "overflows"
    del reference
    reference = exact_model(files, precision, place)
    exact = _results(reference, inputs.float(), len(prompt), candidate.float())

    names = "prefill: hidden states", "decoding: hidden states", "scoring: logits"
    findings = list(_errors(names, ours, theirs, exact, precision))
    findings.append(_greedy(output.token_ids, theirs[-1], exact[-1], precision))
    return [*findings, Finding(f"prefill and {NEW_TOKENS} tokens", f"{seconds:.2f} s, transformers {their_time}", True)]


def answered(engine: Engine, questions: list[Question], tokens: int) -> list[Text]:
    """The engine's own greedy answers. With no tokenizer, the prompts are runs of ids."""
    ask = engine.chat.ask if engine.chat.tokenizer is not None else lambda it: list(range(3, 3 + len(it.text) // 4))
    prompts = list(map(ask, questions))
    return list(zip(prompts, (it.token_ids for it in engine.generate(prompts, tokens)), strict=True))


def answer_logits(engine: Engine, texts: list[Text]) -> Tensor:
    """The logits before each token of each answer."""
    rows = ((prompt[:-1], engine.embed(prompt[-1:] + answer[:-1])[None]) for prompt, answer in texts)
    scores: Any = (engine.score(*it, logits=True) for it in rows)
    return torch.cat([it.logits[0].cpu() for it in scores])


def exact_model(files: Pretrained, merged_dtype: torch.dtype, device: torch.device) -> Any:
    """transformers' model, computing in fp32 with the weights as they are stored."""
    return _widen_layer_by_layer(_reference(files, "auto", merged_dtype), device)


def exact_logits(model: Any, texts: list[Text], device: torch.device) -> Tensor:
    """As `answer_logits`, from an `exact_model`."""
    embedded = (model.get_input_embeddings()(torch.tensor([prompt + answer[:-1]])) for prompt, answer in texts)
    calls = zip((it.to(device, torch.float32) for it in embedded), (len(answer) for _, answer in texts), strict=True)
    return torch.cat([model(inputs_embeds=x, logits_to_keep=n, use_cache=False).logits[0].cpu() for x, n in calls])


def divergence(exact: Tensor, logits: Tensor) -> Tensor:
    """Each row's KL divergence of the distribution of `logits` from the exact one, in nats."""
    exact, logits = exact.log_softmax(-1), logits.float().log_softmax(-1)
    return (exact.exp() * (exact - logits)).sum(-1)


def _reference(files: Pretrained, dtype: torch.dtype | str, merged_dtype: torch.dtype) -> Any:
    """transformers' model. With an adapter it gets the engine's merged weights, so that peft is not needed."""
    base = files.files.base
    model = load_transformers(base.name, dtype, revision=base.revision)
    if base is not files.files:
        model.resize_token_embeddings(files.config.get_text_config().vocab_size, mean_resizing=False)
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.data)  # an adapter can untie it
        for name, parameter in [*compat.decoder(model).named_parameters(), (HEAD, head.weight)]:
            parameter.data = files.read({name: parameter.shape}, torch.empty(parameter.shape, dtype=merged_dtype))
    return model


def _seconds(model: Any, prompt: Tensor) -> float:
    began = Mark(prompt.device)
    fixed = {"do_sample": False, "repetition_penalty": 1.0, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(inputs_embeds=prompt[None], **fixed)
    return Mark(prompt.device).since(began)


def _results(model: Any, inputs: Tensor, prompt: int, candidate: Tensor) -> tuple[Tensor, ...]:
    """The hidden states of the prompt and of decoding, and the logits of the candidate and of decoding."""
    body, head = compat.decoder(model), model.get_output_embeddings()
    hidden = body(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0]
    scored = body(inputs_embeds=torch.cat([inputs[None, :prompt], candidate], 1), use_cache=False).last_hidden_state
    return hidden[:prompt], hidden[prompt - 1 :], head(scored[:, prompt:]), head(hidden[prompt - 1 :])


def _widen_layer_by_layer(model: Any, device: torch.device) -> Any:
    """Makes a model on the host compute in fp32 on `device`, which holds one layer of it at a time."""
    body, stored = compat.decoder(model), {}

    def widen(module: Any, _: Any) -> None:
        for parameter in module.parameters():
            stored[parameter], parameter.data = parameter.data, parameter.data.to(device, torch.float32)

    def restore(module: Any, *_: Any) -> None:
        for parameter in module.parameters():
            parameter.data = stored.pop(parameter)

    body.rotary_emb.to(device)
    for module in [*body.layers, body.norm, model.get_output_embeddings()]:
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(restore)
    return model


def _fixed_limit(dtype: torch.dtype) -> float:
    return FP32_ERROR if dtype == torch.float32 else ROUNDINGS * torch.finfo(dtype).eps


def _errors(names: tuple[str, ...], ours: Any, theirs: Any, exact: Any, dtype: torch.dtype) -> Iterator[Finding]:
    limit = _fixed_limit(dtype)
    for name, mine, other, truth in zip(names, ours, theirs, exact, strict=False):
        error, their_error = (float((it.float() - truth).norm() / truth.norm()) for it in (mine, other))
        if dtype == torch.float32:
            yield Finding(name, f"error {error:.1e}, limit {limit:.0e}", error <= limit)
        elif math.isfinite(their_error):
            yield Finding(name, f"error {error:.1e}, transformers {their_error:.1e}", error <= 2 * their_error)
        else:
            yield Finding(name, f"error {error:.1e}, limit {limit:.1e}, as transformers overflows", error <= limit)


def _greedy(tokens: list[int], their_logits: Tensor, exact: Tensor, dtype: torch.dtype) -> Finding:
    """A token may differ from fp32's only where the two lie closer than transformers' rounding, or the fixed limit."""
    shortfall = exact.max(-1).values - exact[range(len(tokens)), tokens]
    rounding = (their_logits.float() - exact).abs().max(-1).values.clamp(min=FP32_ERROR)
    rounding = rounding.where(rounding.isfinite(), _fixed_limit(dtype) * exact.square().mean(-1).sqrt())
    measured = f"{int((shortfall == 0).sum())} of {len(tokens)} equal to fp32's"
    return Finding("decoding: greedy tokens", measured, bool((shortfall <= 2 * rounding).all()))
