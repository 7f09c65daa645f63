"""A plain model and an accelerated one with the same weights, and a strict comparison of what they return."""

import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Cache

from latentfuse import accelerate, compat

FAMILIES = [*tiny.FAMILIES, "gemma3"]


def model(family="llama", **changes):
    """As `from_pretrained` leaves a model: in eval mode, with parameters that require a gradient."""
    if family != "gemma3":
        return tiny.model(family, **changes).to(tiny.DEVICE).requires_grad_()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    parts = {"text_config": tiny.config("gemma3_text").to_dict(), "vision_config": {**vision, "image_size": 32}}
    config = AutoConfig.for_model("gemma3", **parts, mm_tokens_per_image=4, image_token_index=270)
    return tiny.randomise(AutoModelForCausalLM.from_config(config)).to(tiny.DEVICE).requires_grad_()


def twins(family="llama", memory_gib=None, **changes):
    return model(family, **changes), accelerate(model(family, **changes), memory_gib)


def ids(count, seed=0, rows=1):
    return torch.tensor(tiny.ids(count * rows, seed), device=tiny.DEVICE).view(rows, count)


def embeddings(source, count, seed=0, rows=1):
    return source.get_input_embeddings()(ids(count, seed, rows)).detach()


def assert_same(actual, expected, tolerance=1e-4):
    assert type(actual) is type(expected)
    if isinstance(expected, Cache):
        assert actual.get_seq_length() == expected.get_seq_length()
        assert [*map(type, getattr(actual, "layers", ()))] == [*map(type, getattr(expected, "layers", ()))]
        layers = [[compat.cached_layer(it, index) for index in range(len(it))] for it in (actual, expected)]
        assert_same(*layers, tolerance)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, tuple | list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, tolerance)
    elif isinstance(expected, torch.Tensor):
        for name in ("shape", "dtype", "device", "requires_grad"):
            assert getattr(actual, name) == getattr(expected, name)
        if not torch.equal(actual, expected):
            assert expected.is_floating_point(), (actual, expected)
            assert torch.equal(actual.isfinite(), expected.isfinite())
            assert tiny.error(actual[expected.isfinite()], expected[expected.isfinite()]) < tolerance
    else:
        assert actual == expected


def assert_agree(pair, script, fallback=None, tolerance=1e-4):
    """Run `script` on both from one seed. Its calls must all be accelerated, or fall back for the reason given."""
    usage, results = pair[1].acceleration, []
    calls, fallbacks = usage.calls, usage.fallbacks.copy()
    for each in pair:
        torch.manual_seed(0)
        results.append([script(each), torch.rand(4, device=tiny.DEVICE)])
    assert_same(results[1], results[0], tolerance)
    reasons = list(usage.fallbacks - fallbacks)
    if fallback is None:
        assert usage.calls > calls and not reasons, reasons
    else:
        assert len(reasons) == 1 and fallback in reasons[0], reasons
    return results[1][0]
