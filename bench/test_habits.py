"""The loops of tests/habits.py on SmolLM2-360M: accelerated in bf16, against the faster of transformers' fp32 and bf16.

Each round has its own questions, and begins with nothing cached and no drafts.
"""

import copy
import os
import statistics
from functools import partial

import habits
import pytest
from measure import SMOL, questions, seconds
from transformers import AutoModelForCausalLM, AutoTokenizer

from latentfuse import accelerate
from latentfuse.text.chat import Chat

ROUNDS, BATCH, ANSWER, STEPS = int(os.environ.get("LATENTFUSE_ROUNDS", "3")), 4, 64, 5
ROLES = ["Now check that plan for mistakes.", "Now improve the plan, and keep it short.", "Now give the final answer."]


class Prompts:
    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(SMOL["360M"], padding_side="left")
        self.asked = [Chat(self.tokenizer).ask(it) for it in questions("gsm8k", BATCH * (ROUNDS + 1))]

    def batch(self, turn, size=BATCH):
        padded = self.tokenizer.pad({"input_ids": self.asked[BATCH * turn :][:size]}, return_tensors="pt")
        return padded.input_ids, padded.attention_mask

    def one(self, turn):
        return self.batch(turn, 1)[0]

    def turns(self, turn):
        """The question, and two more turns whose rows differ in length."""
        texts = [[ROLES[(row + agent) % len(ROLES)] for row in range(BATCH)] for agent in range(2)]
        later = (self.tokenizer(it, padding=True, return_tensors="pt") for it in texts)
        return [self.batch(turn), *((it.input_ids, it.attention_mask) for it in later)]


HABITS = {
    "own cache": lambda model, given, turn: habits.own_cache(model, given.one(turn), 6, ANSWER),
    "padded agents": lambda model, given, turn: habits.padded_agents(model, given.turns(turn), 10, ANSWER // 2),
    "soft steps": lambda model, given, turn: habits.soft_steps(model, *given.batch(turn), [16, 32, 48, ANSWER]),
    "steering": lambda model, given, turn: habits.steering(model, given.one(turn), ANSWER),
    "slot": lambda model, given, turn: habits.slot(model, given.one(turn), STEPS, ANSWER),
    "latent gradient": lambda model, given, turn: habits.latent_gradient(model, given.one(turn), 8, 2 * STEPS),
    "hook gradient": lambda model, given, turn: habits.hook_gradient(model, given.one(turn), 8, 2 * STEPS),
    "stop strings": lambda model, given, turn: habits.until_strings(
        model, given.tokenizer, given.one(turn), ["Question:", "####"], ANSWER
    ),
}


@pytest.fixture(scope="module")
def models():
    found = {
        name: AutoModelForCausalLM.from_pretrained(SMOL["360M"], dtype=dtype).requires_grad_(False)
        for name, dtype in (("fp32", "float32"), ("bf16", "bfloat16"))
    }
    for model in found.values():
        model.generation_config.eos_token_id = None  # so that all do the same work, though near ties part their texts
    return found | {"accelerated": accelerate(copy.deepcopy(found["bf16"]))}


def habit_figures(models, run):
    given, fast, rounds = Prompts(), models["accelerated"], []
    run(fast, given, ROUNDS)
    for name in ("fp32", "bf16"):
        habits.until_strings(models[name], given.tokenizer, given.one(ROUNDS)[:, :4], ["Question:", "####"], 2)
    for turn in range(ROUNDS):
        fast.acceleration._session.prefixes.forget()
        fast.acceleration._session.engine.forget_drafts()
        rounds.append({name: seconds(partial(run, model, given, turn)) for name, model in models.items()})
    assert not fast.acceleration.fallbacks
    times = {f"{name}, s": statistics.median(it[name] for it in rounds) for name in models}
    ratios = [min(it["fp32"], it["bf16"]) / it["accelerated"] for it in rounds]
    return times | {"speed-up": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}


@pytest.mark.parametrize("habit", HABITS)
def test_cpu_habit(habit, models, figures):
    figures(partial(habit_figures, models, HABITS[habit]))
