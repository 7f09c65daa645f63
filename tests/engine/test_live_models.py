"""A loaded model is refused, by name, if it no longer computes what its weights and config describe."""

import copy
import gc
import re
import weakref

import alterations
import pytest
import tiny
import torch
from alterations import halved, layer
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm

from latentfuse import Engine, accelerate
from latentfuse.methods import CoT

PROMPT = tiny.ids(9)
EDITS = {
    **alterations.EDITS,
    "lm_head has a forward hook": lambda it: it.lm_head.register_forward_hook(lambda *given: -given[2]),
    "LlamaForCausalLM has a forward pre-hook": lambda it: it.register_forward_pre_hook(lambda *_: None),
    "model.norm has a backward hook": lambda it: it.model.norm.register_full_backward_hook(lambda *_: None),
    "model's forward was replaced": lambda it: setattr(it.model, "forward", halved(accelerate(it).model.forward)),
    "model.rotary_emb.inv_freq": lambda it: it.model.rotary_emb.inv_freq.data[-1:].mul_(1.001),
}


def assert_works(engine, model):
    assert engine.generate([PROMPT], 4)[0].token_ids == tiny.greedy(model, PROMPT, 4)


def assert_refused(engine, model, name):
    for call in (lambda: tiny.engine(model), lambda: engine.prefill(PROMPT)):
        with pytest.raises(ValueError, match=re.escape(name) + ".*undo the change"):
            call()


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_module(name):
    engine = tiny.engine(model := tiny.model())
    EDITS[name](model)
    assert_refused(engine, model, name)


@pytest.mark.parametrize("name", alterations.PATCHES)
def test_a_patched_function(name, monkeypatch):
    engine = tiny.engine(model := tiny.model())
    with monkeypatch.context() as patch:
        alterations.PATCHES[name](patch)
        assert_refused(engine, model, name)
    assert_works(engine, model)


@pytest.mark.parametrize(("owner", "name"), [(Gemma3RMSNorm, "_norm"), (torch.nn.functional, "embedding")])
def test_a_patch_that_forward_reaches_through_another_method(owner, name, monkeypatch):
    engine = tiny.engine(model := tiny.model("gemma3_text"))
    alterations.halve(owner, name)(monkeypatch)
    assert_refused(engine, model, f"{name} is patched")


def test_a_patched_constructor(monkeypatch):
    kind = alterations.llama.LlamaAttention
    construct = kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda it, **given: construct(it, **given) or setattr(it, "scaling", 1.0))
    with pytest.raises(ValueError, match=r"LlamaAttention\.__init__ is patched"):
        tiny.engine()


def test_every_blocking_call_refuses_a_hook_until_it_is_removed():
    engine = tiny.engine(model := tiny.model())
    context, candidates = engine.prefill(PROMPT), tiny.vectors(2, 3, 64)
    with layer(model).register_forward_hook(lambda *given: given[2] + 1):
        for call in (
            lambda: engine.generate([PROMPT], 2),
            lambda: engine.score(context, candidates),
            lambda: engine.gradient(context, candidates),
            lambda: engine.solve(["Why?"], CoT(), max_new_tokens=2),
        ):
            with pytest.raises(ValueError, match=r"model\.layers\.1 has a forward hook"):
                call()
    assert_works(engine, model)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        (
            "model.layers.1.mlp was replaced",
            lambda it: setattr(layer(it), "mlp", copy.deepcopy(it.model.layers[0].mlp)),
        ),
        ("lm_head.weight was given new memory", lambda it: setattr(it.lm_head.weight, "data", -it.lm_head.weight.data)),
        ("weight was given new memory", lambda it: it.load_state_dict(tiny.model(seed=1).state_dict(), assign=True)),
        ("sliding_window was edited", lambda it: setattr(it.config, "sliding_window", 3)),
    ],
)
def test_a_change_that_needs_a_new_engine(name, edit):
    engine = tiny.engine(model := tiny.model("mistral"), device="cpu")
    edit(model)
    with pytest.raises(ValueError, match=name):
        engine.prefill(PROMPT)
    assert_works(tiny.engine(model), model)


def test_a_config_that_the_modules_were_not_built_from():
    model = tiny.model()
    model.config.rope_parameters["rope_theta"] *= 2
    with pytest.raises(ValueError, match="inv_freq is not what the config describes"):
        tiny.engine(model)


HARMLESS = {
    "accelerated": accelerate,
    "captured outputs": lambda it: it(torch.tensor([PROMPT]), output_hidden_states=True),
    "ready for training": lambda it: (it.train(), it.gradient_checkpointing_enable(), it.enable_input_require_grads()),
    "a padding token": lambda it: setattr(it.config, "pad_token_id", 2),
    "a restored forward": lambda it: setattr(layer(it), "forward", layer(it).forward),
    "eager attention": lambda it: it.set_attn_implementation("eager"),
    "a subclass": lambda it: setattr(it, "__class__", type("Mine", (type(it),), {})),
}


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("name", HARMLESS)
def test_what_changes_no_result_is_allowed(name, family):
    earlier = tiny.engine(model := tiny.model(family))
    HARMLESS[name](model)
    for engine in (earlier, tiny.engine(model)):
        assert_works(engine, tiny.model(family))


def test_a_compiled_model_and_a_cast_one_are_allowed():
    model = tiny.model()
    assert_works(tiny.engine(torch.compile(model, backend="eager")), model)
    model.forward = torch.compile(model.forward, backend="eager")
    assert_works(tiny.engine(model), model)
    engine = tiny.engine(model := tiny.model())
    model.half()
    assert_works(engine, tiny.model())
    assert tiny.engine(tiny.model("gemma3_text").bfloat16().half()).dtype == torch.float16


def test_the_engine_does_not_keep_the_model_alive():
    engine = tiny.engine(model := tiny.model())
    block = weakref.ref(layer(model))
    del model
    gc.collect()
    assert block() is None
    assert_works(engine, tiny.model())


def test_a_device_is_refused_before_any_weights_are_read(tmp_path, monkeypatch):
    def refuse(*_):
        raise ValueError("use --device cpu")

    monkeypatch.setattr("latentfuse.model.checkpoint.ops_for", refuse)
    tiny.config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="--device cpu"):
        Engine(tmp_path)
