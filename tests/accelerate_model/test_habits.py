"""The loops of tests/habits.py give the plain model's results, and none of their calls falls back."""

import habits
import pytest
import tiny
import torch
from twins import FAMILIES, assert_agree, ids, twins


def padded(seed, *paddings, width=7):
    mask = torch.arange(width, device=tiny.DEVICE) >= torch.tensor(paddings, device=tiny.DEVICE)[:, None]
    return ids(width, seed, len(paddings)) * mask, mask.long()


def stop_at_third_token(model):
    tokenizer = tiny.tokenizer()
    free = model.generate(ids(9), max_new_tokens=12, eos_token_id=None)[0, 9:]
    strings = [
        text for token in free[2:] if (text := tokenizer.decode(token)).isascii() and text.isprintable() and text
    ]
    return habits.until_strings(model, tokenizer, ids(9), strings[:1] or ["?"], 12)


HABITS = {
    "own cache": lambda it: habits.own_cache(it, ids(9), 2, 3),
    "padded agents": lambda it: habits.padded_agents(it, [padded(0, 0, 2), padded(1, 3, 1), padded(2, 0, 4)], 2, 3),
    "soft steps": lambda it: habits.soft_steps(it, *padded(0, 1, 0, 3), [2, 5, 3]),
    "steering": lambda it: habits.steering(it, ids(9), 3),
    "slot": lambda it: habits.slot(it, ids(9), 2, 3),
    "latent gradient": lambda it: habits.latent_gradient(it, ids(14), 3, 2),
    "hook gradient": lambda it: habits.hook_gradient(it, ids(14), 3, 2),
    "stop strings": stop_at_third_token,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_habit(family, subtests):
    pair = [each.requires_grad_(False) for each in twins(family)]
    # transformers cannot run the first three on recurrent states, which need a cache that is made from the config.
    for name, habit in list(HABITS.items())[3 if "qwen3_5" in family else 0 :]:
        with subtests.test(name):
            assert_agree(pair, habit)
