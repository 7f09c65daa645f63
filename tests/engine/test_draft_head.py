"""A DFlash head as the drafter: its logits are those of the dflash package, and the output is that of no drafts."""

import json

import pytest
import tiny
import torch

from latentfuse import Engine, Tap
from latentfuse.model.pretrained import Pretrained

dflash = pytest.importorskip("dflash.model")
HEADS = {
    "plain": {},
    "the last layer, and block_size inside": {
        "block_size": None,
        "dflash_config": {"target_layer_ids": [1, 3], "mask_token_id": 3, "block_size": 4},
    },
    "default layers and scales": {
        "dflash_config": {"mask_token_id": 3, "output_multiplier": 0.5, "input_embedding_scale": 2.0}
    },
    "a causal sliding layer": {
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": 8,
    },
}


def saved_head(folder, **changes):
    head = tiny.randomise(dflash.DFlashDraftModel(tiny.head_config(**changes)), seed=2)
    head.save_pretrained(folder)
    return head


def expected_logits(head, model, inputs):
    """For the block that starts with the last of the [n, hidden] inputs, which must be a token's."""
    states = model(inputs_embeds=inputs[None, :-1], output_hidden_states=True).hidden_states
    masks = tiny.embed(model, [head.mask_token_id] * (head.block_size - 1))
    block = torch.cat([inputs[-1:], masks]) * head.config.dflash_config.get("input_embedding_scale", 1)
    hidden = head(
        position_ids=torch.arange(len(inputs) + head.block_size - 1)[None],
        noise_embedding=block[None],
        target_hidden=dflash.extract_context_feature(states, head.target_layer_ids),
    )
    return head.compute_logits(hidden[0, 1:], model.lm_head)


def watch_passes(engine):
    """Returns a list that gains each generation's tokens and logits whenever the head runs, which is at every step."""
    drafter, seen = tiny.draft_freely(engine).scheduler.speculator.drafter, []
    run, prepare = drafter.model.run, drafter.prepare

    def watched(wanted):
        step, owners = run(wanted), {it.forecast: generation for generation, it in drafter._outlooks.items()}
        for forecast, logits in zip(wanted, step.logits.chunk(len(wanted)), strict=True):
            seen.append((owners[forecast].prompt, list(owners[forecast].token_ids), logits.clone()))
        return step

    drafter.model.run, drafter.prepare = watched, lambda *given: [drafter.forget(), prepare(*given)][1]
    return seen


@pytest.mark.parametrize("kind", HEADS)
def test_logits_are_the_packages_after_vectors_forks_and_preemption(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("latentfuse.runtime.schedule.generate.GROWTH", 0)  # so that answers are preempted
    model, head = tiny.model("qwen3", num_hidden_layers=4), saved_head(tmp_path, **HEADS[kind])
    engine = tiny.engine(model, drafter=tmp_path, kv_tokens=48)
    seen, trunk = watch_passes(engine), engine.prefill(tiny.ids(14))
    prompts = [engine.prefill(tiny.vectors(3, 64), after=trunk), trunk.cut(5), trunk]
    outputs = engine.generate(prompts, 14, stop_ids=[])
    assert len(seen) > 15
    for prompt, tokens, logits in seen[::3]:
        parts = [*(node.inputs[:used] for node, used in prompt.lineage()), tokens]
        inputs = torch.cat([it.cpu() if torch.is_tensor(it) else tiny.embed(model, it) for it in parts])
        assert tiny.error(logits, expected_logits(head, model, inputs)) < 1e-4
    assert outputs[2].token_ids == tiny.greedy(model, tiny.ids(14), 14, stop_ids=())


def test_it_sees_an_edit_inside_the_model(tmp_path):
    model, head, prompt = tiny.model("qwen3", num_hidden_layers=4), saved_head(tmp_path), tiny.ids(9)
    engine, vector = tiny.engine(model, drafter=tmp_path), tiny.vectors(64) * 20
    seen = watch_passes(engine)
    engine.generate([engine.prefill(prompt, taps=Tap.add(1, vector))], 4, stop_ids=[])
    model = tiny.model("qwen3", num_hidden_layers=4)
    model.model.layers[1].register_forward_hook(lambda module, given, stream: stream + vector)
    _, tokens, logits = seen[0]
    assert tiny.error(logits, expected_logits(head, model, tiny.embed(model, prompt + tokens))) < 1e-4


@pytest.mark.parametrize("decoding", [{}, {"temperature": 0.8}], ids=["greedy", "sampled"])
def test_a_tree_is_built_from_the_blocks_chances(tmp_path, decoding):
    """No trained head is at hand, so this one's logits are overwritten: the right token is first or second."""
    model, prompt = tiny.model("qwen3", num_hidden_layers=4), tiny.ids(9)
    saved_head(tmp_path)
    [plain] = tiny.engine(model, speculate=False).generate([prompt], 43, stop_ids=[], **decoding)
    engine = tiny.draft_freely(tiny.engine(model, drafter=tmp_path))
    runner, trees = engine.scheduler.speculator.drafter.model.runner, []
    run, step_run = runner.run, engine.scheduler.runner.run

    def knowing(batch):
        step = run(batch)
        for depth, token in enumerate(plain.token_ids[batch.positions[0] - len(prompt) + 1 :][:5]):
            step.logits[depth] = -20.0
            step.logits[depth, token], step.logits[depth, (token + 1) % 260] = 0.0, 0.3 if depth == 2 else -2.0
        return step

    runner.run = knowing
    engine.scheduler.runner.run = lambda batch, last: trees.extend(batch.drafts.values()) or step_run(batch, last)
    [drafted] = engine.generate([prompt], 43, stop_ids=[], **decoding)
    assert drafted.token_ids == plain.token_ids
    assert drafted.steps <= 10 and max(map(len, trees)) > 15


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_size": 96}, "its hidden_size is 96 and the model's is 64"),
        ({"num_target_layers": 36}, "its num_target_layers is 36 and the model's is 2"),
        ({"vocab_size": 300}, "its vocab_size is 300 and the model's is 272"),
        ({}, r"it reads the layers \[0, 2\], and the model has 2"),
        ({"dflash_config": {"target_layer_ids": [0], "mask_token_id": 999}}, "its mask_token_id is 999"),
        ({"dflash_config": {}}, "its mask_token_id is None"),
        ({"block_size": 1}, "its block_size is 1"),
        ({"dflash_config": {"mask_token_id": 3, "conv_kernel_size": 2}}, "conv_kernel_size=2 is not supported"),
    ],
)
def test_one_that_does_not_fit_is_refused_before_weights_are_read(
    tiny_checkpoint, tmp_path, monkeypatch, changes, reason
):
    (tmp_path / "config.json").write_text(json.dumps(tiny.head_config(num_target_layers=2).to_dict() | changes))
    monkeypatch.setattr(Pretrained, "read", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(ValueError, match=reason):
        Engine(tiny_checkpoint, drafter=tmp_path)
