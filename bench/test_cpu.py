"""The engine beside transformers and llama.cpp on a CPU, on real bf16 weights.

Set LATENTFUSE_GSM8K and LATENTFUSE_MATH to question files, or the data sets are fetched by name.
"""

from functools import cache, partial

import plain_loops
import pytest
import torch
from measure import SMOL, questions, race, random_ids, seconds
from transformers import AutoModelForCausalLM

from latentfuse import Engine
from latentfuse.methods import LTPO, LTPOGroup
from latentfuse.methods.thoughts import Thoughts

CONTEXT = 128
ROUNDS = {"360M": 5, "1.7B": 3}


@cache
def transformers_model(dtype):
    return AutoModelForCausalLM.from_pretrained(SMOL["360M"], dtype=dtype).requires_grad_(False)


def llama_cpp():
    return pytest.importorskip("llama_cpp_peer").LlamaCpp


def lay_out(engine, question):
    async def job(model):
        return Thoughts.lay_out(question, model, 8)

    return engine.run(job)


def test_ltpo_step(figures):
    """transformers' bf16 is very slow on CPUs without bf16 instructions, so its fp32 is timed too."""

    def measure():
        engine, [question] = Engine(SMOL["360M"], device="cpu"), questions("gsm8k", 1, max_new_tokens=1)
        layout = lay_out(engine, question)
        head, rows = layout.head.token_ids(), layout.rows(layout.start[None])
        contenders = {
            "none": partial(engine.solve, [question], LTPO(steps=1)),
            "one": partial(engine.solve, [question], LTPO(steps=11)),
            "group": partial(engine.solve, [question], LTPOGroup(steps=5)),
        }
        for dtype in ("bfloat16", "float32"):
            contenders[dtype] = partial(plain_loops.ltpo, transformers_model(dtype), head, layout.start, layout.tail, 1)
            cached = plain_loops.Cached(model := transformers_model(dtype), head)
            contenders[f"cached {dtype}"] = partial(cached.score, rows.to(model.dtype))
        times = race(contenders, rounds=3)
        # Five group steps score 41 candidates with the start; "none" scores one.
        step, candidate = (times["one"] - times["none"]) / 10, (times["group"] - times["none"]) / 40
        found = {"prompt tokens": len(head), "step ms": 1e3 * step, "candidate of 8 ms": 1e3 * candidate}
        for name in ("bfloat16", "float32", "cached bfloat16", "cached float32"):
            found |= {f"{name} loop / step": times[name] / step, f"{name} loop / candidate": times[name] / candidate}
        return found

    figures(measure)


def test_ltpo_over_64_questions(figures):
    """The one-at-a-time loop answers every 32nd question, and its time is scaled by the count of questions."""

    def measure():
        engine, asked = (
            Engine(SMOL["360M"], device="cpu", batch_invariant=True),
            questions("gsm8k", 64, max_new_tokens=256),
        )
        solutions = []
        found = {"engine s": seconds(lambda: solutions.extend(engine.solve(asked, LTPO(), concurrency=64)))}
        tokens = round(sum(len(solution.token_ids) for solution in solutions) / 64)

        def loop(model, question):
            layout = lay_out(engine, question)
            inputs = plain_loops.ltpo(model, layout.head.token_ids(), layout.start, layout.tail, 10)
            model.generate(inputs_embeds=inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)

        for dtype in ("bfloat16", "float32"):
            theirs = 32 * sum(seconds(partial(loop, transformers_model(dtype), it)) for it in asked[16::32])
            found[f"{dtype} loop / engine"] = theirs / found["engine s"]
        return found | {"tokens an answer": tokens}

    figures(measure)


@pytest.mark.parametrize("size", ["360M", "1.7B"])
@pytest.mark.parametrize("sequences", [1, 64])
def test_decode_step(figures, size, sequences):
    """Plain steps after 128 tokens. Each sequence has its own KV, so no prefix is shared."""

    def measure():
        engine, ids = Engine(SMOL[size], device="cpu", speculate=False), random_ids(CONTEXT)
        contexts, steps = [copy_of(engine, engine.prefill(ids))], 16 if sequences == 1 else 2
        contexts += [copy_of(engine, contexts[0]) for _ in range(sequences - 1)]
        peer = llama_cpp().fastest(lambda it: it.decode_step(ids), SMOL[size], sequences=sequences, context=256)
        step = peer.decode_step(ids)
        contenders = {
            "engine": partial(engine.generate, contexts, steps, stop_ids=[]),
            "llama.cpp": lambda: [step() for _ in range(steps)],
        }
        if (size, sequences) == ("360M", 1):
            for dtype in ("bfloat16", "float32"):
                contenders[f"transformers {dtype}"] = partial(
                    plain_loops.Cached(transformers_model(dtype), ids).decode, steps
                )
        times = race(contenders, ROUNDS[size])
        ours = times.pop("engine")
        rate = engine.checkpoint.decoder.weights.step_bytes * steps / ours / 1e9
        return {"ms": 1e3 * ours / steps, "weights GB/s": rate} | {f"{k} / engine": v / ours for k, v in times.items()}

    figures(measure)


def copy_of(engine, context):
    """The same context in slots of its own, without the time of a prefill."""
    allocator, kv = engine.scheduler.allocator, engine.scheduler.runner.kv
    copy = type(context)(allocator, context.inputs)
    allocator.adopt(copy.allocation, allocator.take(len(context)))
    kv[:, :, :, torch.from_numpy(copy.allocation.slots)] = kv[:, :, :, torch.from_numpy(context.allocation.slots)]
    return copy


@pytest.mark.parametrize("size", ["360M", "1.7B"])
def test_prefill(figures, size):
    def measure():
        engine, ids = Engine(SMOL[size], device="cpu"), random_ids(256)
        peer = llama_cpp().fastest(lambda it: partial(it.prefill, ids[:96]), SMOL[size])
        times = race({"engine": partial(engine.generate, [ids], 1), "peer": partial(peer.prefill, ids)}, ROUNDS[size])
        return {"tokens/s": len(ids) / times["engine"], "llama.cpp / engine": times["peer"] / times["engine"]}

    figures(measure)
