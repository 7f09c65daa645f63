"""What is particular to models with routed experts. The tests of every family cover the rest."""

import re

import alterations
import pytest
import tiny
import torch
from transformers.integrations import moe
from transformers.models.qwen3_moe import modeling_qwen3_moe as stock

from latentfuse import accelerate
from latentfuse.methods.latentevolve.evolution import fingerprint
from latentfuse.model.experts import Experts

PROMPT = tiny.ids(12)


def model(**changes):
    return tiny.model("qwen3_moe", **changes).to(tiny.DEVICE)


def block(source):
    return source.model.layers[1].mlp


def assert_equals_transformers(engine, source):
    assert tiny.error(engine.prefill(PROMPT, hidden_states=True).hidden_states, tiny.forward(source, PROMPT)[1]) < 2e-5


@pytest.mark.parametrize(
    ("changes", "sparse"),
    [
        ({"mlp_only_layers": [], "norm_topk_prob": False, "use_sliding_window": False}, [0, 1]),
        ({"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}, [1, 5]),
        ({"num_experts_per_tok": 6}, [1]),
        ({"num_experts": 0}, []),
    ],
)
def test_configs(changes, sparse):
    engine = tiny.engine(model(**changes))
    assert [i for i, it in enumerate(engine.checkpoint.decoder.weights.layers) if type(it.mlp) is Experts] == sparse
    assert_equals_transformers(engine, model(**changes))


def test_more_experts_a_token_than_there_are():
    with pytest.raises(ValueError, match="num_experts_per_tok=7 must be from 1 to the 6 experts"):
        tiny.engine(model(num_experts_per_tok=7))


def test_a_saved_checkpoint(tmp_path):
    model().save_pretrained(tmp_path)
    assert_equals_transformers(tiny.engine(str(tmp_path)), model())


def test_a_live_models_experts_are_shared():
    ours = tiny.engine(source := model()).checkpoint.decoder.weights.layers[1].mlp
    theirs = block(source).gate.weight, block(source).experts.gate_up_proj, block(source).experts.down_proj
    assert [it.data.data_ptr() for it in (ours.router.weight, ours.gate_up, ours.down)] == [
        it.data_ptr() for it in theirs
    ]


@pytest.mark.parametrize("name", ["eager", *moe.ALL_EXPERTS_FUNCTIONS])
def test_each_of_transformers_implementations_is_accepted(name):
    source, ids = model(), torch.tensor([PROMPT], device=tiny.DEVICE)
    expected = source(ids).logits
    source.config._experts_implementation = name
    assert_equals_transformers(tiny.engine(source), model())
    assert tiny.error(accelerate(source)(ids).logits, expected) < 2e-5 and not source.acceleration.fallbacks


ALTERATIONS = {
    "gate.top_k is not 3": lambda it, patch: patch.setattr(block(it).gate, "top_k", 2),
    "gate.norm_topk_prob is not True": lambda it, patch: patch.setattr(block(it).gate, "norm_topk_prob", False),
    "gate has a forward hook": lambda it, patch: block(it).gate.register_forward_hook(lambda *_: None),
    "Router.forward is patched": lambda it, patch: alterations.halve(stock.Qwen3MoeTopKRouter, "forward")(patch),
    "_apply_gate is patched": lambda it, patch: alterations.halve(stock.Qwen3MoeExperts, "_apply_gate")(patch),
    "experts._apply_gate was replaced": lambda it, patch: setattr(block(it).experts, "_apply_gate", abs),
    "_grouped_linear is patched": lambda it, patch: alterations.halve(moe, "_grouped_linear")(patch),
    "grouped_mm is patched": lambda it, patch: patch.setitem(
        moe.ExpertsInterface._global_mapping, "grouped_mm", alterations.halved(moe.grouped_mm_experts_forward)
    ),
}


@pytest.mark.parametrize("name", ALTERATIONS)
def test_altered_experts_are_refused(name, monkeypatch):
    engine = tiny.engine(source := model(experts_implementation="grouped_mm"))
    ALTERATIONS[name](source, monkeypatch)
    for call in (lambda: tiny.engine(source), lambda: engine.prefill(PROMPT)):
        with pytest.raises(ValueError, match=re.escape(name)):
            call()


@pytest.mark.parametrize("in_config", [False, True])
def test_accelerate_leaves_router_logits_to_transformers(in_config):
    plain, fast = model(output_router_logits=in_config), accelerate(model(output_router_logits=in_config))
    ids, asking = torch.tensor([PROMPT], device=tiny.DEVICE), {} if in_config else {"output_router_logits": True}
    fast(ids, output_router_logits=False), fast.generate(ids, max_new_tokens=2)
    assert fast.acceleration.calls == 2
    assert torch.equal(fast(ids, **asking).router_logits[0], plain(ids, **asking).router_logits[0])
    assert fast.acceleration.fallbacks == {"router logits were asked for": 1}


def test_a_memory_knows_its_backbone_by_its_experts_too():
    tuned = model()
    block(tuned).experts.down_proj[-1].neg_()
    first, cast, other = (fingerprint(tiny.engine(it).checkpoint) for it in (model(), model().bfloat16(), tuned))
    assert first == cast != other
