"""`quantize="int8"` keeps every promise of the engine, and stays close to transformers in fp32."""

import json
import re
from copy import deepcopy

import pytest
import tiny
import torch
from tiny import error

from latentfuse import Engine, Question, Tap
from latentfuse.cli import main
from latentfuse.methods import METHODS, LatentEvolve

DIRECTION = tiny.vectors(3, tiny.VOCABULARY, seed=1)
SMALL = {"steps": 2, "rounds": 2, "rollouts": 2, "samples": 2, "latents": 3, "night": False, "critique_tokens": 4}
QUESTIONS = [Question(text, instruction="", max_new_tokens=8) for text in ("Why?", "What is 6 times 7?")]


def in_int8(source=None, **options):
    return tiny.engine(source, quantize="int8", **options)


def exact(model, inputs):
    """transformers' last three rows of logits, and the gradient along DIRECTION at their inputs."""
    logits = tiny.forward(model, inputs := inputs.detach().requires_grad_())[0][-3:]
    return logits, torch.autograd.grad((logits * DIRECTION).sum(), inputs)[0][-3:]


def allowed(model, inputs):
    """Twice the errors that those get from noise of int8's size in each product.

    A unit is about 3 RMS / 127, and rounding to it errs by unit / sqrt(12), in both factors: 1% in all.
    """
    errors, generator = [], torch.Generator().manual_seed(0)
    for noisy in (deepcopy(model) for _ in range(4)):
        for weight in (it for it in noisy.parameters() if it.ndim > 1):
            weight += 0.01 * weight.std() * torch.randn(weight.shape, generator=generator)
        errors.append(list(map(error, exact(noisy, inputs), exact(model, inputs))))
    return 2 * torch.tensor(errors).mean(0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_scores_and_gradients_are_close_to_transformers(family):
    # Every expert is chosen, since a rounding can swap two that score alike.
    model = tiny.model(family, **({"num_experts_per_tok": tiny.config(family).num_experts} if "moe" in family else {}))
    before = deepcopy(model.state_dict())
    engine, prompt, rows = in_int8(model), tiny.ids(20), tiny.vectors(1, 3, model.config.hidden_size)
    inputs = torch.cat([tiny.embed(model, prompt), rows[0]])
    _, gradient = engine.gradient(prompt, rows, lambda scores: (scores.logits.cpu() * DIRECTION).sum((1, 2)))
    found = engine.score(prompt, rows, logits=True).logits[0], gradient[0]
    for ours, theirs, limit in zip(found, exact(model, inputs), allowed(model, inputs), strict=True):
        assert 1e-3 < error(ours, theirs) < limit
    assert all(torch.equal(it, before[name]) for name, it in model.state_dict().items())


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_drafts_and_neighbours_change_no_methods_answer(family):
    busy = tiny.draft_freely(in_int8(tiny.model(family), batch_invariant=True))
    alone = in_int8(tiny.model(family), batch_invariant=True, speculate=False)
    for name, kind in METHODS.items():
        method = kind(**{key: value for key, value in SMALL.items() if key in kind.__dataclass_fields__})
        together, apart = busy.solve(QUESTIONS, method), alone.solve(QUESTIONS, method, concurrency=1)
        assert [(it.token_ids, it.trace) for it in together] == [(it.token_ids, it.trace) for it in apart], name


def test_tokens_and_their_vectors_are_the_same_input():
    engine, prompt = in_int8(tiny.model("gemma3_text").bfloat16()), tiny.ids(9)
    states = [engine.prefill(it, hidden_states=True).hidden_states for it in (prompt, engine.embed(prompt))]
    assert torch.equal(*states)


def test_a_tap_edits_what_the_next_product_reads():
    model, prompt, rows, shift = tiny.model(), tiny.ids(6), tiny.vectors(1, 2, 64), 10 * tiny.vectors(64, seed=1)
    found = in_int8(model).score(prompt, rows, logits=True, taps=[Tap.add(0, shift)]).logits[0]
    inputs = torch.cat([tiny.embed(model, prompt), rows[0]])
    plain, limit = tiny.forward(model, inputs)[0][-2:], allowed(model, inputs)[0]
    model.model.layers[1].register_forward_pre_hook(
        lambda _, given: (given[0] + shift * (torch.arange(8) >= 6)[:, None], *given[1:])
    )
    assert error(found, tiny.forward(model, inputs)[0][-2:]) < limit < error(found, plain)


def test_files_and_a_loaded_model_give_the_same_bits_in_about_half_the_memory(tmp_path):
    model = tiny.model(hidden_size=256, intermediate_size=512).bfloat16()
    model.save_pretrained(tmp_path)
    engines = in_int8(tmp_path), in_int8(model), tiny.engine(tmp_path)
    first, second, _ = (it.prefill(tiny.ids(9), hidden_states=True).hidden_states for it in engines)
    assert torch.equal(first, second) and engines[0].describe()["quantize"] == "int8"
    small, _, large = (it.checkpoint.decoder.weights for it in engines)
    assert small.step_bytes + small.embedding.nbytes < 0.51 * (large.step_bytes + large.embedding.nbytes)


def test_a_memory_made_in_bf16_opens_in_int8(tmp_path):
    settings = {"rounds": 1, "rollouts": 2, "latents": 3, "night": False, "judge": lambda *_: 1.0}
    tiny.engine(tiny.model().bfloat16()).solve(QUESTIONS, LatentEvolve(**settings).learning(tmp_path))
    method = LatentEvolve(**settings, memory=str(tmp_path), frozen=True)
    assert all(it.trace["neighbours"] for it in in_int8(tiny.model().bfloat16()).solve(QUESTIONS, method))
    with pytest.raises(ValueError, match="has other weights"):
        in_int8(tiny.model(seed=1).bfloat16()).solve(QUESTIONS, method)


@pytest.mark.parametrize("wrong", ["int4", "INT8", True, 8, "", torch.int8])
def test_other_formats_are_refused_before_anything_is_read(wrong):
    with pytest.raises(ValueError, match='must be "int8", or None'):
        Engine("no/such-model", quantize=wrong)


def test_a_run_records_the_format_and_does_not_mix_two(tiny_checkpoint, tmp_path, capsys):
    words = ["run", "--model", tiny_checkpoint, "--method", "cot", "--limit", "1", "--max-new-tokens", "3"]
    words += ["--output-dir", str(tmp_path), "--kv-tokens", "1024"]
    assert main([*words, "--quantize", "int8"]) == 0
    assert json.loads((tmp_path / "cot" / "results.json").read_text())["settings"]["quantize"] == "int8"
    capsys.readouterr()
    assert main(words) != 0
    assert "quantize was 'int8' and is now None" in " ".join(capsys.readouterr().err.split())


def test_check_reports_the_divergence_and_fails_on_a_large_one(tiny_checkpoint, capsys, monkeypatch):
    words = ["check", "--model", tiny_checkpoint, "--quantize", "int8"]
    assert main(words) == 0
    assert float(re.search(r"ok +int8: mean KL divergence from fp32: (\S+)", capsys.readouterr().out)[1]) > 1e-5
    monkeypatch.setattr("latentfuse.evaluation.check.exact_model", lambda *_: tiny.model(seed=1))
    assert main(words) == 1
