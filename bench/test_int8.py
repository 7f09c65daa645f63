"""int8 on real weights: how far it is from fp32, and its speed beside bf16, llama.cpp and CTranslate2."""

from functools import partial

import numpy as np
import pytest
import torch
from floors import ceilings
from measure import SMOL, questions, race, random_ids, seconds
from test_cpu import CONTEXT, copy_of, lay_out, llama_cpp

from latentfuse import Engine
from latentfuse.evaluation.check import answer_logits, answered, divergence, exact_logits, exact_model
from latentfuse.methods import LTPO
from latentfuse.model.pretrained import Pretrained

MODELS = SMOL | {"3B": "HuggingFaceTB/SmolLM3-3B"}
FORMATS = {"bf16": None, "int8": "int8"}
CPU = torch.device("cpu")


def load(size, quantize, **options):
    return Engine(MODELS[size], device="cpu", quantize=quantize, **{"kv_tokens": 4096} | options)


def ctranslate2():
    return pytest.importorskip("ctranslate2_peer").CTranslate2(MODELS["1.7B"])


@pytest.mark.parametrize(("size", "count"), [("360M", 16), ("1.7B", 6), ("3B", 6)])
@torch.no_grad()
def test_divergence_on_answers(figures, size, count):
    """On the first 128 tokens of int8's own answers to GSM8K questions."""

    def measure():
        texts = answered(engine := load(size, "int8"), questions("gsm8k", count), 128)
        logits = {"int8": answer_logits(engine, texts)}
        del engine
        logits["bf16"] = answer_logits(load(size, None), texts)
        for kind in ("Q8_0", "Q4_0") if size == "1.7B" else ():
            peer = llama_cpp()(MODELS[size], kind, context=512)
            logits[kind] = torch.cat([peer.logits(prompt + answer[:-1], len(answer)) for prompt, answer in texts])
        exact = exact_logits(exact_model(Pretrained(MODELS[size]), torch.bfloat16, CPU), texts, CPU)
        return {"tokens": len(exact)} | {f"{k} KL": float(divergence(exact, it).mean()) for k, it in logits.items()}

    figures(measure)


def test_divergence_on_latents(figures):
    """LTPO's first candidates, 16 for each of 6 questions, against the engine in fp32, which equals transformers."""

    def results(engine, head, rows):
        scores = engine.score(head, rows, logits=True)
        return scores.logits, scores.confidence, engine.gradient(head, rows[:2])[1].flatten(1)

    def measure():
        exact, found = load("360M", None, dtype="float32"), {}
        engines = {name: load("360M", quantize) for name, quantize in FORMATS.items()}
        for seed, question in enumerate(questions("gsm8k", 6)):
            layout = lay_out(exact, question)
            noise = torch.randn(16, *layout.start.shape, generator=torch.Generator().manual_seed(seed))
            given = layout.head.token_ids(), layout.rows(layout.start + LTPO().sigma * noise)
            logits, rewards, gradients = results(exact, *given)
            for name, engine in engines.items():
                own = results(engine, *given)
                ranks = torch.stack([rewards, own[1]]).argsort().argsort().float()
                found.setdefault(f"{name} KL", []).append(divergence(logits, own[0]).mean())
                found.setdefault(f"{name} rank correlation", []).append(ranks.corrcoef()[0, 1])
                found.setdefault(f"{name} cosine", []).append(torch.cosine_similarity(gradients, own[2]).mean())
        return {name: float(np.mean(values)) for name, values in found.items()}

    figures(measure)


def test_loading(figures):
    """With the files in the page cache."""

    def measure():
        found, engines = {}, []
        for name in ("bf16", "int8", "bf16"):
            engines.clear()
            found[f"{name} s"] = seconds(lambda name=name: engines.append(load("3B", FORMATS[name])))
            found[f"{name} GB"] = engines[0].checkpoint.decoder.weights.step_bytes / 1e9
        return found

    figures(measure)


@pytest.mark.parametrize(("sequences", "context"), [(1, CONTEXT), (64, CONTEXT), (1, 2000)])
def test_decode_step(figures, sequences, context):
    """SmolLM2-1.7B. Each sequence has its own KV. A peer's time is given over int8's."""

    def measure():
        ids, steps, contenders = random_ids(context), 12 if sequences == 1 else 2, {}
        for name, quantize in FORMATS.items():
            engine = load("1.7B", quantize, speculate=False, kv_tokens=sequences * (context + 32) + 4096)
            first = engine.prefill(ids)
            contexts = [copy_of(engine, first) for _ in range(sequences)]
            contenders[name] = partial(engine.generate, contexts, steps, stop_ids=[])
        if context == CONTEXT:
            sizes = {"kind": "Q8_0", "sequences": sequences, "context": 256}
            step = llama_cpp().fastest(lambda it: it.decode_step(ids), MODELS["1.7B"], **sizes).decode_step(ids)
            contenders["Q8_0"] = lambda: [step() for _ in range(steps)]
        times = {name: took / steps for name, took in race(contenders, rounds=3).items()}
        del contenders
        if context == CONTEXT:
            times["CTranslate2"] = ctranslate2().step_seconds(ids, sequences, 5)
        return _beside_int8(times) | {"GB/s": ceilings("cpu", torch.int8)[0] / 1e9}

    figures(measure)


@pytest.mark.parametrize("length", [CONTEXT, 2000])
def test_prefill(figures, length):
    """SmolLM2-1.7B."""

    def measure():
        ids = random_ids(length)
        contenders = {name: partial(load("1.7B", quantize).generate, [ids], 1) for name, quantize in FORMATS.items()}
        peer = llama_cpp().fastest(lambda it: partial(it.prefill, ids[:32]), MODELS["1.7B"], kind="Q8_0")
        contenders |= {"Q8_0": partial(peer.prefill, ids), "CTranslate2": partial(ctranslate2().prefill, ids)}
        times = race(contenders, rounds=3) if length == CONTEXT else race(contenders, rounds=1, warm_up=False)
        return _beside_int8(times) | {"tokens/s": length / times["int8"], "GOP/s": ceilings("cpu", torch.int8)[1] / 1e9}

    figures(measure)


def _beside_int8(times):
    ours = times["int8"]
    return {"int8 ms": 1e3 * ours} | {f"{name} / int8": took / ours for name, took in times.items() if name != "int8"}
