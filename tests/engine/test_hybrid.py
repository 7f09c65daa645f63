"""Qwen3.5, whose recurrent states must keep every promise that KV does."""

import copy

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from test_families import assert_equals_transformers
from tiny import DEVICE, error
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from latentfuse import Engine, Feedback, Tap

pytest.importorskip("transformers.models.qwen3_5")
LAYERS = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 2 + ["full_attention", "linear_attention"]}
STATE = 66  # slots, for one snapshot of that model
VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}


@pytest.fixture(scope="module")
def reference():
    return tiny.model("qwen3_5_text", **LAYERS)


def engine_for(reference, snapshots=64, **options):
    engine = tiny.engine(copy.deepcopy(reference), kv_tokens=snapshots * STATE, **options)
    assert engine.scheduler.runner.snapshots.fill_(torch.nan).shape[1] == snapshots
    return engine


def rows_of(engine, monkeypatch):
    """A list that gains each step's count of rows."""
    run, rows = engine.scheduler.runner.run, []
    monkeypatch.setattr(engine.scheduler.runner, "run", lambda batch, last: rows.append(len(batch)) or run(batch, last))
    return rows


@pytest.mark.parametrize("snapshots", [1, 64])
def test_a_cut_at_every_position(reference, snapshots):
    engine, prompt = engine_for(reference, snapshots), tiny.ids(14)
    context = engine.prefill(prompt[9:], after=engine.prefill(prompt[:9]))
    logits, vectors = tiny.forward(reference, prompt)[0], engine.embed(prompt)
    for length in [13, 2, 0, 9, 1, 10, 3, 8, 12, 4, 11, 5, 7, 6]:
        scores = engine.score(context.cut(length), vectors[None, length:], logits=True)
        assert error(scores.logits[0], logits[length:]) < 2e-5
    outputs = engine.generate([context.cut(length) for length in (14, 5, 1)], 5)
    assert [it.token_ids for it in outputs] == [tiny.greedy(reference, prompt[:length], 5) for length in (14, 5, 1)]
    del context
    assert engine.kv_tokens_used == 0 and not engine.scheduler.allocator.snapshots.by_slot


def test_only_the_rows_after_the_nearest_snapshot_are_computed(reference, monkeypatch):
    engine, prompt = engine_for(reference, speculate=False), tiny.ids(600)
    context, rows, candidates = engine.prefill(prompt), rows_of(engine, monkeypatch), tiny.vectors(8, 3, 64)
    kept = dict(engine.scheduler.allocator.snapshots.by_slot)
    engine.score(context, candidates)
    assert engine.scheduler.allocator.snapshots.by_slot == kept  # candidates store no state
    engine.generate([context] * 2, 2, stop_ids=[])
    for _ in range(2):
        engine.score(context.cut(520), candidates)
    assert rows == [24, 2, 2, 8 + 24, 24]


@pytest.mark.parametrize("snapshots", [1, 2, 64])
def test_candidates_longer_than_a_step(reference, snapshots):
    engine, prompt, candidates = engine_for(reference, snapshots), tiny.ids(17), tiny.vectors(3, 10, 64)
    engine.scheduler.max_rows = 7
    for candidate, logits in zip(candidates, engine.score(prompt, candidates, logits=True).logits, strict=True):
        inputs = torch.cat([tiny.embed(reference, prompt), candidate])
        assert error(logits, tiny.forward(reference, inputs)[0][-10:]) < 2e-5


@pytest.mark.parametrize("read_late", [False, True])
def test_preemption_with_drafts_and_kept_contexts(reference, read_late, monkeypatch):
    monkeypatch.setattr("latentfuse.runtime.schedule.generate.GROWTH", 0)
    prompts, options = [tiny.ids(30, 1), tiny.vectors(30, 64), tiny.ids(30, 2)], {"stop_ids": [], "temperature": 0.8}
    engine = tiny.draft_freely(engine_for(reference, 3, batch_invariant=True))
    engine.scheduler.read_late, preempt, preempted = read_late, engine.scheduler._preempt, []
    monkeypatch.setattr(engine.scheduler, "_preempt", lambda: preempted.append(preempt()))
    plain = engine_for(reference, speculate=False, batch_invariant=True)
    expected = plain.generate(prompts, 60, hidden_states=60, **options)
    for _ in range(2):  # the second time, the drafts know the answers
        outputs = engine.generate(prompts, 60, hidden_states=60, keep_context=True, **options)
        assert all(torch.equal(a.hidden_states, b.hidden_states) for a, b in zip(outputs, expected, strict=True))
    assert preempted and outputs[0].steps < 40
    whole = prompts[0] + outputs[0].token_ids
    assert engine.generate([outputs[0].context], 3)[0].token_ids == tiny.greedy(reference, whole, 3)


def test_rows_that_are_computed_again_keep_their_edits_and_vectors(reference):
    engine, prompt, steer = engine_for(reference), tiny.ids(12), Tap.add(0, tiny.vectors(64) * 9)
    [output] = engine.generate([prompt], 6, stop_ids=[], taps=steer, feedback=Feedback("soft", 3), keep_context=True)
    [shorter] = engine.generate([prompt], 4, stop_ids=[], taps=steer, feedback=Feedback("soft", 3), keep_context=True)
    candidates = tiny.vectors(1, 2, 64)
    cut, whole = (
        engine.score(it, candidates, logits=True).logits for it in (output.context.cut(14), shorter.context.cut(14))
    )
    engine.scheduler.drop_kv()  # so that every row is computed for the first time
    assert error(cut, engine.score(output.context.cut(14), candidates, logits=True).logits) < 1e-5
    assert error(cut, whole) < 1e-5


def test_a_gradient_after_a_cut_outlasts_its_snapshot(reference):
    engine, prompt = engine_for(reference, 1), tiny.ids(12)
    context, candidates = engine.prefill(prompt).cut(7), tiny.vectors(2, 6, 64).requires_grad_()
    inputs = [torch.cat([tiny.embed(reference, prompt[:7]), it]) for it in candidates]
    tops = [tiny.forward(reference, it)[0][7:].log_softmax(-1).topk(10).values for it in inputs]
    [expected] = torch.autograd.grad(-sum(it.mean() for it in tops), candidates)
    assert error(engine.gradient(context, candidates.detach())[1], expected) < 1e-4
    engine.generate([tiny.ids(5, 1)], 3)
    confidence = engine.score(context, candidates).confidence
    engine.generate([tiny.ids(5, 1)], 3)
    assert error(torch.autograd.grad(confidence.sum(), candidates)[0], expected) < 1e-4


def test_a_step_that_runs_while_it_is_captured_advances_states_once(reference, monkeypatch):
    engine = engine_for(reference)
    capture = engine.checkpoint.ops.capture
    monkeypatch.setattr(engine.checkpoint.ops, "capture", lambda step: (step(), capture(step))[1])
    engine.warm_up()
    prompts = [tiny.ids(3), tiny.ids(5)]
    assert [it.token_ids for it in engine.generate(prompts, 9)] == [tiny.greedy(reference, it, 9) for it in prompts]


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests run the kernels themselves")
def test_through_tritons_interpreter(monkeypatch):
    gpu = pytest.importorskip("latentfuse_kernels.gpu")
    ops = gpu.GpuOps(torch.device("cpu"), target=gpu.Target(80, 2, 1 << 17))
    monkeypatch.setattr("latentfuse.model.checkpoint.ops_for", lambda *_: ops)
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny.model("qwen3_5_moe_text", **heads, num_experts=2, num_experts_per_tok=1)
    prompt, candidates = tiny.ids(1), tiny.vectors(1, 2, 64).requires_grad_()
    logits = tiny.forward(model, torch.cat([tiny.embed(model, prompt), candidates[0]]))[0][1:]
    found = tiny.engine(model, enforce_eager=True).score(prompt, candidates, logits=True).logits[0]
    assert error(found, logits) < 2e-5
    assert error(*(torch.autograd.grad(it.square().sum(), candidates)[0] for it in (found, logits))) < 1e-4


@pytest.mark.parametrize(("family", "tied"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_the_text_part_of_a_multimodal_checkpoint(family, tied, tmp_path, capsys):
    text = tiny.config(f"{family}_text", tie_word_embeddings=tied).to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=VISION, tie_word_embeddings=tied)
    model = tiny.randomise(AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.zeros(64, 128)}, file, {"format": "pt"})
    capsys.readouterr()
    assert_equals_transformers(Engine(tmp_path, kv_tokens=256), model)
    assert "does not use" not in "".join(capsys.readouterr())
    assert_equals_transformers(tiny.engine(copy.deepcopy(model)), model)


def test_a_pool_too_small_for_one_contexts_states_names_the_size_needed(reference, monkeypatch):
    with pytest.raises(ValueError, match=rf"kv_tokens=65 is too small.* {STATE} slots \(0.06 MiB\)"):
        tiny.engine(reference, kv_tokens=STATE - 1)
    monkeypatch.setattr("latentfuse.runtime.kv.budget.free_bytes", lambda _: 1 << 16)
    with pytest.raises(MemoryError, match=f"{STATE} slots"):
        tiny.engine(reference, kv_tokens=None, device="cpu")


def test_snapshots_count_in_the_pools_budget(reference, monkeypatch):
    monkeypatch.setattr("latentfuse.runtime.kv.budget.free_bytes", lambda _: 1 << 24)
    runner = tiny.engine(reference, kv_tokens=None, device="cpu").scheduler.runner
    assert 0.99 * 2**23 < runner.kv.nbytes + runner.snapshots.nbytes <= 2**23


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim=3"),
        ({"linear_value_head_dim": 24}, "not 16 and 24"),
        ({"linear_num_value_heads": 3}, "3 value heads"),
        ({"layer_types": ["linear_attention"] * 2}, "at least one layer"),
    ],
)
def test_refused_by_name_before_any_weights_are_read(changes, named, tmp_path):
    tiny.config("qwen3_5_text", **changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=named):
        Engine(tmp_path)


def test_a_small_model_drafts_for_it_but_it_drafts_for_none(reference, tiny_checkpoint, tmp_path):
    engine, prompt = tiny.draft_freely(engine_for(reference, drafter=tiny_checkpoint)), tiny.ids(9)
    assert engine.generate([prompt], 12)[0].token_ids == tiny.greedy(reference, prompt, 12)
    reference.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="recurrent states, which a drafter cannot have"):
        tiny.engine(drafter=tmp_path)


def test_an_adapter_on_every_linear_layer(tmp_path):
    peft = pytest.importorskip("peft")
    tiny.model("qwen3_5_text").save_pretrained(tmp_path / "base")
    options = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), options).eval()
    model.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        for source in (tmp_path / "adapter", model):
            assert_equals_transformers(tiny.engine(source), model, new_tokens=2)
