"""LatentMAS, SwiReasoning and SLOT on 32 GSM8K questions, beside the plain transformers loops of the tests.

A loop answers the first few questions, with transformers' cache, in fp32 and in bf16. Its time for a token is
scaled to the tokens of the engine's 32 answers, and the faster dtype counts.
"""

import sys
from pathlib import Path

import pytest
import torch
from floors import beside_floor
from measure import SMOL, questions, seconds
from transformers import AutoModelForCausalLM

from latentfuse import Engine
from latentfuse.methods import METHODS
from latentfuse.methods.swireasoning import CONCLUDE

sys.path.append(str(Path(__file__).parents[1] / "tests" / "methods"))
import naive_latents

NAME, COUNT, LOOPED, CAP = SMOL["135M"], 32, 2, 128
DTYPES = (torch.float32, torch.bfloat16)


@pytest.fixture(scope="module")
def models():
    return [AutoModelForCausalLM.from_pretrained(NAME).to(it).requires_grad_(False) for it in DTYPES]


def loop(name, model, engine, question):
    """The tokens of its answer."""
    chat, method, table = engine.chat, METHODS[name](), model.get_input_embeddings().weight
    limits = CAP, engine.checkpoint.stop_ids
    if name == "latentmas":
        prompts = chat.pieces(method.turns(question, chat))
        return naive_latents.latentmas(model, prompts, *limits, method.steps, table.norm(dim=1).mean())[0]
    if name == "slot":
        return naive_latents.slot(model, chat.ask(question), *limits)[0]
    rest = method, table, chat.thought_tokens, chat.encode(CONCLUDE)
    return naive_latents.swireasoning(model, chat.ask(question), *limits, *rest)[0]


@pytest.mark.parametrize("name", ["latentmas", "swireasoning", "slot"])
def test_32_questions(figures, models, name):
    *asked, spare = questions("gsm8k", COUNT + 1, max_new_tokens=CAP)
    engine, method, solutions = Engine(NAME, device="cpu"), METHODS[name](), []
    engine.solve([spare], method)

    def looped(model):
        tokens = []
        took = seconds(lambda: [tokens.extend(loop(name, model, engine, it)) for it in asked[:LOOPED]])
        return took / len(tokens)

    def measure():
        ours = beside_floor(lambda: solutions.extend(engine.solve(asked, method)), "cpu")
        tokens = sum(len(it.token_ids) for it in solutions)
        theirs = {f"loop s, {model.dtype}": tokens * looped(model) for model in models}
        found = {"s": ours["ms"] / 1e3, "tokens": tokens, "over its floor": ours["gap"], **theirs}
        return found | {"ratio": min(theirs.values()) / found["s"]}

    figures(measure)
