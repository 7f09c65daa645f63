"""Gradients at taps' vectors, against transformers' autograd with forward hooks."""

import gc
from contextlib import ExitStack

import pytest
import tiny
import torch
from tiny import error

from latentfuse import Tap, compat
from latentfuse.model.mlp import Mlp
from latentfuse.runtime.execute.gradient import GradientRunner

PROMPT, IDS = tiny.ids(11), torch.tensor([tiny.ids(5, seed) for seed in (1, 2, 3)])


def model(family="llama"):
    kinds = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    changes = {"gemma3_text": kinds, "olmo3": kinds, "smollm3": {"no_rope_layers": [1, 0, 1]}}.get(family, {})
    if "qwen3_5" in family:
        changes = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    return tiny.model(family, hidden_size=64, num_attention_heads=4, num_hidden_layers=3, **changes)


def vectors(*shape, seed=0):
    return (10 * tiny.vectors(*shape, 64, seed=seed)).requires_grad_()


def hooked(reference, candidates, taps, prompt_taps=()):
    """Logits, final states and readings of the candidates' rows, from the whole sequences."""
    decoder, start, seen = compat.decoder(reference), len(PROMPT), {}

    def hook(layer):
        def run(module, arguments, output):
            output = output.clone()
            for tap, rows in [
                *((it, output[:, :start]) for it in prompt_taps),
                *((it, output[:, start:]) for it in taps),
            ]:
                if tap.layer == layer and tap.action != "read":
                    at = tap.positions or slice(None)
                    rows[:, at] = tap.vectors + (rows[:, at] if tap.action == "add" else 0)
            seen[layer] = output[:, start:]
            return output

        return (decoder.norm if layer == "final" else decoder.layers[layer]).register_forward_hook(run)

    with ExitStack() as stack:
        for layer in [*range(len(decoder.layers)), "final"]:
            stack.enter_context(hook(layer))
        inputs = torch.cat([tiny.embed(reference, PROMPT).expand(len(candidates), -1, -1), candidates], 1)
        logits = reference(inputs_embeds=inputs, use_cache=False).logits[:, start:]
    return logits, seen["final"], [seen[it.layer][:, it.positions or slice(None)] for it in taps if it.action == "read"]


def objective(logits, hidden, readings):
    """It ties the candidates together, and uses every field."""
    each = logits.log_softmax(-1).topk(10).values.mean((1, 2)) + hidden[..., 3].sum(1)
    return each * each.softmax(0) + sum(it.sin().mean((1, 2)) for it in readings)


def of_scores(scores):
    return objective(scores.logits, scores.hidden_states, scores.readings)


def every_kind_of_tap():
    edits = [Tap.add(0, vectors()), Tap.add(1, vectors(3, 1, seed=1), slice(1, None))]
    edits += [Tap.replace(1, vectors(2, seed=2), [1, 3]), Tap.add(1, vectors(3, 2, seed=3), [0, 3])]
    edits += [Tap.add(2, vectors(1, 5, seed=4)), Tap.replace("final", vectors(1, seed=5), [2])]
    return edits, [Tap.read(1, [0, 1]), *edits, Tap.read("final"), Tap.read(0, slice(2, None))]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_source_gets_autograds_gradient(family):
    engine, rows, (edits, taps) = tiny.engine(model(family)), vectors(3, 5, seed=6), every_kind_of_tap()
    steer, sources = Tap.add(0, vectors(seed=7).detach(), [2, 9]), [rows, *(tap.vectors for tap in edits)]
    wanted = objective(*hooked(model(family), rows, taps, [steer]))
    expected, context = torch.autograd.grad(wanted.sum(), sources), engine.prefill(PROMPT, taps=steer)

    values, gradients = engine.gradient(context, rows, of_scores, taps=taps, of=["candidates", *edits])
    assert error(values, wanted) < 1e-4 and all(error(*pair) < 1e-4 for pair in zip(gradients, expected, strict=True))
    later = of_scores(engine.score(context, rows, taps=taps)).sum()
    engine.gradient(tiny.ids(30, seed=1), rows)
    for _ in range(2):
        gradients = torch.autograd.grad(later, sources, retain_graph=True)
        assert all(error(*pair) < 1e-4 for pair in zip(gradients, expected, strict=True))


@pytest.mark.parametrize("options", [{}, {"enforce_eager": True}, {"kv_tokens": 16}], ids=str)
@pytest.mark.parametrize(("layer", "layers_back"), [(0, 2), (1, 1), (2, 0), ("final", 0)])
def test_backward_stops_at_the_lowest_tap_that_needs_it(layer, layers_back, options, monkeypatch):
    engine, tap, calls, real = tiny.engine(model(), **options), Tap.add(layer, vectors()), set(), Mlp.backward
    monkeypatch.setattr(Mlp, "backward", lambda *given: calls.add(id(given[0])) or real(*given))
    taps = [Tap.add(0, vectors(seed=1).detach()), tap, Tap.read(0)]
    outputs = hooked(model(), tiny.embed(model(), IDS.tolist()), taps)
    [expected] = torch.autograd.grad(objective(*outputs).sum(), tap.vectors)
    assert error(engine.gradient(PROMPT, IDS, of_scores, taps=taps, of=tap)[1], expected) < 1e-4
    of_scores(engine.score(PROMPT, IDS, taps=taps)).sum().backward()
    assert error(tap.vectors.grad, expected) < 1e-4 and len(calls) == layers_back


def test_a_replace_cuts_the_gradient_below_it():
    below, cut = Tap.add(0, vectors()), Tap.replace(1, vectors(5))
    _, gradients = tiny.engine(model()).gradient(PROMPT, IDS, taps=[below, cut], of=["candidates", below, cut])
    assert [bool(it.any()) for it in gradients] == [False, False, True]


def test_a_tap_given_twice_gets_both_gradients():
    engine, tap = tiny.engine(model()), Tap.add(1, vectors())
    double = Tap.add(1, 2 * tap.vectors)
    twice, once = (
        engine.gradient(PROMPT, IDS, taps=[tap, tap], of=tap),
        engine.gradient(PROMPT, IDS, taps=double, of=double),
    )
    assert error(twice[1], 2 * once[1]) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_requests_with_different_taps_share_a_pass_and_keep_their_bits(dtype, monkeypatch):
    engine, (edits, taps), real = (
        tiny.engine(model().to(dtype), batch_invariant=True),
        every_kind_of_tap(),
        GradientRunner.run,
    )
    jobs = [(tiny.ids(9 * n, n), {"taps": taps, "of": edit}) for n, edit in enumerate(edits)] + [(PROMPT, {})]
    alone, passes = [engine.gradient(prompt, IDS, of_scores, **named) for prompt, named in jobs], []
    monkeypatch.setattr(GradientRunner, "run", lambda *it: passes.append(len(it[1])) or real(*it))

    def together(model):
        gradients = (model.gradient(prompt, IDS, of_scores, **named) for prompt, named in jobs)
        return model.gather([*gradients, model.generate(PROMPT, max_new_tokens=4)])

    *results, output = engine.run(together)
    assert passes == [15 * len(jobs)] and output.token_ids == engine.generate([PROMPT], 4)[0].token_ids
    assert all(all(map(torch.equal, *pair)) for pair in zip(results, alone, strict=True))


def test_a_graph_that_is_kept_holds_no_slots():
    engine = tiny.engine(model())
    scores = engine.score(PROMPT, vectors(2, 3))
    gc.collect()
    assert scores.confidence.requires_grad and engine.kv_tokens_used == 0


@pytest.mark.parametrize(
    "of", ["rows", [], 0, None, Tap.add(0, torch.zeros(64)), [READ := Tap.read(0)], torch.zeros(64)]
)
def test_of_must_name_something_that_has_a_gradient(of):
    with pytest.raises(ValueError, match='of must be "candidates", a tap in `taps` that adds or replaces'):
        tiny.engine().gradient(PROMPT, IDS, taps=[READ, Tap.add(0, torch.zeros(64))], of=of)
