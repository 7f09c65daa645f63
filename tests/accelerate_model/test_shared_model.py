"""One accelerated model, called from several threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from twins import assert_same, embeddings, ids, twins


def call(model, number):
    batch, kind = torch.cat([ids(6), ids(3 + number % 5, number % 7)], 1), number % 5
    if kind == 0:
        return model.generate(batch, max_new_tokens=6)
    if kind == 1:
        with torch.inference_mode():
            return model(batch, output_hidden_states=number % 2 == 0, use_cache=False)
    if kind == 2:
        return model(batch, is_causal=True).logits  # left to transformers
    if kind == 3:
        return model(batch).logits
    x = embeddings(model, 8, number).requires_grad_()
    return torch.autograd.grad(model(inputs_embeds=x).logits.square().mean(), [x, model.model.norm.weight])


def test_threads_get_the_plain_models_results_and_leave_it_whole():
    (plain, fast), usual = twins(), sys.getswitchinterval()
    parameters = list(map(id, fast.parameters()))
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            together = list(pool.map(lambda number: call(fast, number), range(100)))
    finally:
        sys.setswitchinterval(usual)
    assert_same(together, [call(plain, number) for number in range(100)])
    assert list(map(id, fast.parameters())) == parameters
    usage = fast.acceleration
    assert usage.calls + usage.fallbacks.total() == 100
    assert [reason for reason in usage.fallbacks if "is_causal" not in reason and "backward" not in reason] == []
