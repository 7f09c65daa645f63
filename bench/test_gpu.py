"""The engine on a GPU, on random bf16 weights at published shapes. Needs no network."""

import gc
from functools import partial
from statistics import median

import plain_loops
import pytest
import tiny
import torch
from measure import gpu_ceilings, race, random_head, random_ids, random_model, seconds

from latentfuse import Engine, Question
from latentfuse.methods import LTPO, LTPOGroup
from latentfuse.methods.thoughts import Thoughts
from latentfuse.runtime.speculate.ngrams import SOURCES

pytestmark = pytest.mark.gpu
PROMPT, TOKENS = 64, 1024
BACKBONES = ["Llama-3.2-3B-Instruct", "Qwen2.5-7B-Instruct", "Qwen3-4B-Instruct-2507", "gemma-3-12b-it"]


@pytest.fixture(scope="module")
def model():
    return random_model("Qwen3-8B")


@pytest.fixture(autouse=True)
def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def engine_for(model, **options):
    """Random weights loop, and would accept every draft, so speculation is off unless asked for."""
    return Engine(model, tokenizer=tiny.tokenizer(), **{"kv_tokens": 16_384, "speculate": False, **options})


def step_ms(engine, sequences, tokens=TOKENS, **decoding):
    """Through `generate`, prefill included."""
    generate = partial(
        engine.generate, [random_ids(PROMPT, seed) for seed in range(sequences)], stop_ids=[], **decoding
    )
    generate(4)
    return 1e3 * seconds(lambda: generate(tokens)) / tokens


def floor_ms(engine, sequences, context=PROMPT + TOKENS / 2):
    """The roofline of a mean step: each matrix at the slower of its bytes and its arithmetic, plus the KV's bytes."""
    (bandwidth, rate), decoder = gpu_ceilings(), engine.checkpoint.decoder
    spec, weights = decoder.spec, decoder.weights.step_bytes
    keys = sum(min(context, layer.window or context) for layer in spec.layers)
    kv = sequences * keys * 4 * spec.kv_heads * spec.head_dim
    return 1e3 * (max(weights / bandwidth, sequences * weights / rate) + kv / bandwidth)


def test_start_up(figures, model):
    """The first engine of the process; `compile` is short once Triton's cache on disk is warm."""

    def measure():
        engine = engine_for(model, batch_invariant=True)
        engine.warm_up()
        bandwidth, rate = gpu_ceilings()
        return {f"{name} s": value for name, value in engine.startup.items()} | {
            "copy TB/s": bandwidth / 1e12,
            "product TFLOP/s": rate / 1e12,
        }

    figures(measure)


@pytest.mark.parametrize("sequences", [1, 8, 256])
def test_decode(figures, model, sequences):
    def measure():
        found = {}
        for name, invariant in {"": False, "invariant ": True}.items():
            if sequences > 8 or not invariant:  # the modes launch the same kernels for few rows
                engine = engine_for(model, batch_invariant=invariant, kv_tokens=sequences * (PROMPT + TOKENS + 32))
                found[f"{name}ms"], found["floor ms"] = step_ms(engine, sequences), floor_ms(engine, sequences)
                del engine
                torch.cuda.empty_cache()
        return found | {"share of the roofline": found["floor ms"] / found["ms"]}

    figures(measure)


def test_int8(figures, model):
    """A step, and a prefill of 4,096 tokens in each mode, beside bf16's."""

    def measure():
        found, ids = {}, random_ids(4096)
        for invariant in (False, True):
            engines = {name: engine_for(model, quantize=name, batch_invariant=invariant) for name in (None, "int8")}
            times = race({name: partial(engine.generate, [ids], 1) for name, engine in engines.items()})
            found[f"prefill, bf16 / int8, batch_invariant={invariant}"] = times[None] / times["int8"]
        return found | {"step ms": step_ms(engines["int8"], 1), "bf16 step ms": step_ms(engines[None], 1)}

    figures(measure)


@pytest.mark.parametrize("name", BACKBONES)
def test_backbone(figures, name):
    def measure():
        engine = engine_for(random_model(name), kv_tokens=2048)
        ms, floor = step_ms(engine, 1), floor_ms(engine, 1)
        return {"ms": ms, "floor ms": floor, "share of the bandwidth": floor / ms}

    figures(measure)


@pytest.mark.parametrize(
    ("name", "layers", "sequences"),
    [("Qwen3-8B", 36, 1), ("Qwen3-8B", 36, 16), ("gemma-3-12b-it", 48, 1), ("gemma-3-12b-it", 24, 16)],
)
def test_long_context(figures, name, layers, sequences, context=16_000, tokens=128):
    """Sixteen such sequences of Gemma's whole KV would not fit 80 GB, so that row has half of its layers."""

    def measure():
        engine = engine_for(random_model(name, num_hidden_layers=layers), kv_tokens=sequences * (context + 2 * tokens))
        prompts = [engine.prefill(random_ids(context, seed)) for seed in range(sequences)]
        engine.generate(prompts, 4, stop_ids=[])
        ms = 1e3 * seconds(lambda: engine.generate(prompts, tokens, stop_ids=[])) / tokens
        floor = floor_ms(engine, sequences, context + tokens / 2)
        return {"ms": ms, "floor ms": floor, "share of the floor": floor / ms}

    figures(measure)


HOT = {"tokens": 384, "temperature": 100.0}  # text that does not repeat, so that every draft is in vain


def full_trees(engine, rows):
    """A step's time in all and on the device, where the device drafts a tree that fills `rows` rows in every step."""
    speculator, steps = tiny.draft_freely(engine).scheduler.speculator, []
    changes, vocabulary = (
        getattr(speculator.drafter, "ngrams", speculator.drafter).changes,
        len(engine.checkpoint.decoder.weights.head),
    )
    # The last source is the run's 1-grams. With these, every node has children.
    changes.update({(len(SOURCES) - 1, (token,)): (1.0, {5: 6.0, 6: 2.0, 7: 1.0}) for token in range(vocabulary)})
    settle = speculator.settle
    speculator.settle = lambda step, parts: [
        steps.append((step.rows, step.ended.since(step.began))),
        settle(step, parts),
    ]
    ms = step_ms(engine, 1, **HOT)
    on_device = [1e3 * took for count, took in steps if count == rows]
    assert len(on_device) > 0.9 * HOT["tokens"]
    return ms, median(on_device)


def test_speculation_overheads(figures, model):
    """Against a plain step: text that does not repeat, and a step that drafts from n-grams and verifies 16 rows."""

    def measure():
        plain, engine = step_ms(engine_for(model), 1, **HOT), engine_for(model, speculate=True)
        engine.warm_up()
        times = {"no repeats": step_ms(engine, 1, **HOT)}
        engine.forget_drafts()
        times["16 verified rows"], times["the model's share of them"] = full_trees(engine, 16)
        return {"sampled ms": plain} | {f"{name} / plain": ms / plain for name, ms in times.items()}

    figures(measure)


def test_draft_head(figures, model, tmp_path):
    """Against a plain step: one with a head of DFlash's shape, on random weights, and a tree of 64 rows."""

    def measure():
        plain = step_ms(engine_for(model), 1, **HOT)
        engine = engine_for(model, speculate=True, drafter=random_head("Qwen3-8B", tmp_path))
        engine.warm_up()
        ms, verifying = full_trees(engine, 64)
        return {
            "sampled ms": plain,
            "with the head / plain": ms / plain,
            "the model's share / plain": verifying / plain,
        }

    figures(measure)


def test_ltpo_step(figures, model):
    def measure():
        engine, question, steps = engine_for(model), Question("Why?", max_new_tokens=1), 40
        layout = engine.run(lambda it: _lay_out(question, it))
        head, cached = layout.head.token_ids(), plain_loops.Cached(model, layout.head.token_ids())
        times = race(
            {
                "decode": lambda: engine.generate([layout.head], steps, stop_ids=[]),
                "none": lambda: engine.solve([question], LTPO(steps=1)),
                "1 candidate": lambda: engine.solve([question], LTPO(steps=steps + 1)),
                "8 candidates": lambda: engine.solve([question], LTPOGroup(steps=steps + 1)),
            },
            rounds=3,
        )
        ours = {name: (times[name] - times["none"]) / steps for name in ("1 candidate", "8 candidates")}
        theirs = race(
            {
                "plain loop": lambda: plain_loops.ltpo(model, head, layout.start, layout.tail, 5),
                "cached loop": lambda: [cached.score(layout.rows(layout.start[None])) for _ in range(5)],
                "decode": lambda: cached.decode(5),
            },
            rounds=3,
        )
        return (
            {"prompt tokens": len(head), "decode ms": 1e3 * times["decode"] / steps}
            | {f"{name} / decode": value * steps / times["decode"] for name, value in ours.items()}
            | {f"transformers' {name} ms": 200 * value for name, value in theirs.items()}
        )

    figures(measure)


async def _lay_out(question, model):
    return Thoughts.lay_out(question, model, 8)


@pytest.mark.parametrize(("prompts", "length"), [(64, 128), (1, 8000)])
def test_prefill(figures, model, prompts, length):
    def measure():
        ids = [random_ids(length, seed) for seed in range(prompts)]
        engines = {"engine": engine_for(model), "invariant": engine_for(model, batch_invariant=True)}
        contenders = {name: partial(engine.generate, ids, 1) for name, engine in engines.items()}
        contenders["transformers"] = partial(model, torch.tensor(ids, device="cuda"), logits_to_keep=1)
        return {f"{name} tokens/s": prompts * length / value for name, value in race(contenders, rounds=3).items()}

    figures(measure)


def test_memory(figures, model):
    def measure():
        before = torch.cuda.memory_allocated()
        engine = engine_for(model, kv_tokens=1000 + 8 * 9)
        beyond = torch.cuda.memory_allocated() - before - engine.scheduler.runner.kv.nbytes
        engine.score(random_ids(1000), torch.randn(8, 9, 4096))  # in a pool with no room for a copy of the prompt
        return {"MB beyond the shared weights and the pool": beyond / 1e6}

    figures(measure)
