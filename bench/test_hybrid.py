"""Qwen3.5 at true shapes, on random weights. A CPU runs four layers, three of them DeltaNets, and that share of the
vocabulary. A GPU runs the whole model.
"""

from functools import partial

import plain_loops
import pytest
import torch
from floors import beside_floor
from measure import SHAPES, race, random_ids, random_model, random_text, word_tokenizer

from latentfuse import Engine, Question
from latentfuse.methods import LTPOGroup

MODEL, PROMPT = "Qwen3.5-9B", 125


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pair(request, tmp_path_factory):
    """A transformers model, and an engine on its saved weights, which a CPU can then pack."""
    device, folder = request.param, tmp_path_factory.mktemp("model")
    layers, vocabulary = SHAPES[MODEL]["num_hidden_layers"], SHAPES[MODEL]["vocab_size"]
    cut = {"num_hidden_layers": 4, "vocab_size": vocabulary * 4 // layers} if device == "cpu" else {}
    (model := random_model(MODEL, device, eos_token_id=None, **cut)).save_pretrained(folder)
    options = {"tokenizer": word_tokenizer(), "kv_tokens": 330_000, "speculate": False}  # room for 200 snapshots
    return model, Engine(folder, device=device, **options)


@pytest.mark.parametrize("sequences", [1, 64])
def test_decoding(figures, pair, sequences):
    """Every sequence has a state of its own, after a prompt that is already computed."""
    engine = pair[1]
    prompts = [engine.prefill(random_ids(64 if sequences == 1 else 16, seed)) for seed in range(sequences)]
    work = partial(engine.generate, prompts, 16 if engine.device.type == "cpu" else 256)
    work()  # so that the snapshots' pages are in memory
    figures(partial(beside_floor, work, engine.device.type))


def test_prefill(figures, pair):
    model, engine = pair
    ids = random_ids(2000)

    def measure():
        ours = partial(engine.generate, [ids], 1)
        theirs = torch.no_grad()(partial(model, torch.tensor([ids], device=model.device), logits_to_keep=1))
        times = race({"ours": ours, "theirs": theirs}, rounds=3, warm_up=engine.device.type == "cuda")
        return beside_floor(ours, engine.device.type) | {"transformers / ours": times["theirs"] / times["ours"]}

    figures(measure)


def test_an_ltpo_step_of_8_candidates(figures, pair):
    """A candidate has 8 thoughts and one more row. The plain loop runs the whole prompt again for each."""
    model, engine = pair
    question, head = Question(random_text(PROMPT), instruction="", max_new_tokens=1), random_ids(PROMPT)

    def measure():
        contenders = {steps: partial(engine.solve, [question], LTPOGroup(steps=steps, group=8)) for steps in (1, 6)}
        contenders["plain"] = partial(plain_loops.ltpo, model, head, engine.embed(head[:8]).float(), head[:1], 1)
        times = race(contenders, rounds=3)
        step = (times[6] - times[1]) / 5
        return {"step ms": 1e3 * step, "plain loop ms": 1e3 * times["plain"], "ratio": 8 * times["plain"] / step}

    figures(measure)
