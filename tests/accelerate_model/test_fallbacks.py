"""What goes to the original code, changes to the model, and the accelerator's own life."""

import copy
import pickle
import weakref
from types import MethodType, SimpleNamespace

import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache
from twins import assert_agree, assert_same, embeddings, ids, model, twins

from latentfuse import accelerate


def mask(*zeros):
    return torch.ones(1, 8, dtype=torch.long, device=tiny.DEVICE).index_fill(1, torch.tensor(zeros).to(tiny.DEVICE), 0)


def attentions(model):
    model.set_attn_implementation("eager")
    return model(ids(8), output_attentions=True)


def under_autocast(model):
    with torch.autocast(tiny.DEVICE, torch.bfloat16):
        return model(ids(8)).logits


class Subclassed(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys, 2 * values, *args, **kwargs)


CALLS = {
    "attention outputs": attentions,
    "Subclassed": lambda it: it(ids(8), None, None, Subclassed()).logits,
    "attention mask is not": lambda it: it(ids(8), attention_mask=mask(3).bool().expand(1, 1, 8, 8)),
    "packed sequences": lambda it: it(ids(8), position_ids=torch.arange(8).to(ids(1))[None] % 4, use_cache=False),
    "is_causal": lambda it: it(ids(8), is_causal=False),
    "autocast": under_autocast,
    "torch.func": lambda it: torch.func.grad(lambda x: it(inputs_embeds=x).logits.sum())(embeddings(it, 8)),
}


@pytest.mark.parametrize("reason", CALLS)
def test_a_call_falls_back_and_is_logged_once(reason, caplog):
    pair = twins()
    for _ in range(2):
        assert_agree(pair, CALLS[reason], fallback=reason, tolerance=1e-6)
    assert pair[1].acceleration.fallbacks.total() == 2
    assert sum(reason in record.message for record in caplog.records if record.name == "latentfuse") == 1


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Silu(torch.nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


def layer(model):
    return model.model.layers[1]


CHANGES = {
    "a module has hooks": lambda it: layer(it).mlp.register_forward_hook(lambda module, args, output: output + 1),
    "training mode": lambda it: it.train(),
    "forward was replaced": lambda it: setattr(layer(it).mlp, "forward", lambda x: x),
    "not those that": lambda it: setattr(layer(it).self_attn, "scaling", 1.0),
    "plain Linear": lambda it: setattr(it, "lm_head", torch.nn.Sequential(it.lm_head, torch.nn.Tanh())),
    "plain Embedding": lambda it: it.set_input_embeddings(torch.nn.Sequential(it.model.embed_tokens, torch.nn.Tanh())),
    "Doubled.forward": lambda it: setattr(layer(it).mlp.up_proj, "__class__", Doubled),
    "the config describes": lambda it: setattr(layer(it).mlp, "act_fn", torch.nn.ReLU().eval()),
}


def forward_and_generate(model):
    return model(ids(12)).logits, model.generate(ids(12), max_new_tokens=4)


@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_model_falls_back(reason):
    pair = twins()
    assert_agree(pair, forward_and_generate)
    for each in pair:
        CHANGES[reason](each)
    assert_agree(pair, forward_and_generate, fallback=reason, tolerance=1e-6)


def test_a_kernel_that_transformers_put_in_counts_as_its_own():
    """As `kernels.kernelize` leaves a module, which from_pretrained calls for a model on a GPU."""
    pair = twins()
    for each in pair:
        module = layer(each).mlp.act_fn
        module.forward, module._kernel_repo = MethodType(Silu.forward, module), SimpleNamespace(layer_name="Silu")
    assert_agree(pair, forward_and_generate)
    for each in pair:
        layer(each).mlp.act_fn.forward = torch.relu
    assert_agree(pair, forward_and_generate, fallback="forward was replaced")


def test_removing_a_hook_restores_speed():
    pair = twins()
    handles = [layer(each).mlp.register_forward_hook(lambda module, args, output: -output) for each in pair]
    assert_agree(pair, forward_and_generate, fallback="hooks")
    for handle in handles:
        handle.remove()
    assert_agree(pair, forward_and_generate)


def train_a_step(model):
    model.train()(ids(12), labels=ids(12)).loss.backward()
    torch.optim.SGD(model.eval().parameters(), lr=0.1).step()


def resize(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(288, mean_resizing=False)


UPDATES = {
    "an optimiser's step": train_a_step,
    "load_state_dict": lambda it: it.load_state_dict(tiny.model(seed=1).state_dict()),
    "one query weight through .data": lambda it: layer(it).self_attn.q_proj.weight.data[3, 5].add_(1),
    "one key weight through .data": lambda it: layer(it).self_attn.k_proj.weight.data[3, 5].add_(1),
    "an embedding through .data": lambda it: it.model.embed_tokens.weight.data[ids(12)[0, 2]].add_(1),
    "a head row through .data": lambda it: it.lm_head.weight.data[7].add_(1),
    "new data": lambda it: setattr(layer(it).mlp.up_proj.weight, "data", 2 * layer(it).mlp.up_proj.weight.data),
    "a new parameter": lambda it: setattr(it.model.norm, "weight", torch.nn.Parameter(-it.model.norm.weight)),
    "rope frequencies": lambda it: it.model.rotary_emb.inv_freq.mul_(0.5),
    "a cast and back": lambda it: it.to(torch.bfloat16).float(),
    "a move and back": lambda it: it.to("cpu").to(tiny.DEVICE),
    "a new module": lambda it: setattr(layer(it), "mlp", copy.deepcopy(it.model.layers[0].mlp)),
    "more tokens": resize,
}


@pytest.mark.parametrize("update", UPDATES)
def test_new_weights_are_noticed(update):
    pair = twins()
    assert_agree(pair, forward_and_generate)
    for each in pair:
        UPDATES[update](each)
    assert_agree(pair, lambda it: it(torch.cat([ids(1), ids(4, seed=1)], 1)))  # shares one position
    assert_agree(pair, forward_and_generate)


def test_the_weights_are_not_copied_and_a_cast_frees_the_old_ones():
    fast = accelerate(model())
    weights = fast.acceleration._session.weights
    assert weights.layers[1].mlp.gate_up.data.data_ptr() == layer(fast).mlp.gate_proj.weight.data_ptr()
    assert weights.head.data.data_ptr() == fast.lm_head.weight.data_ptr()
    fast.generate(ids(5), max_new_tokens=3)
    old = weakref.ref(weights.layers[1].mlp.gate_up.data)
    del weights
    assert fast.to(tiny.DEVICE) and old() is not None
    assert fast.to(torch.float16) and old() is None


def test_memory_stays_bounded_and_a_longer_call_falls_back():
    pair = twins(memory_gib=2**-13)
    session = pair[1].acceleration._session
    assert 60 < session.size < 140
    for seed in range(12):
        batch = torch.cat([ids(25, seed % 5).expand(2, -1), ids(4, seed, rows=2)], 1)
        assert_agree(pair, lambda it, batch=batch: (it(batch), it(batch[:1, :9]), it(ids(session.size - 1, 9)))[:2])
        assert sum(len(it.inputs) for it in session.prefixes._tree._branches.values()) <= session.size
    assert len(session.head._known) * 272 * 4 <= 2**15
    assert_agree(pair, lambda it: it(ids(200)), fallback="raise memory_gib")


def test_the_pool_grows_for_a_call_that_needs_it(monkeypatch):
    monkeypatch.setattr("latentfuse.acceleration.session.FIRST_POSITIONS", 16)
    pair = twins()
    assert_agree(pair, lambda it: it.generate(ids(10, rows=3), max_new_tokens=6, do_sample=True))
    assert pair[1].acceleration._session.size == 64


def test_copies_pickles_and_checkpoints_are_plain_models(tmp_path):
    plain, fast = twins("qwen3")
    fast(ids(8))
    fast.save_pretrained(tmp_path)
    copies = [copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), AutoModelForCausalLM.from_pretrained(tmp_path)]
    fast.model.norm.weight.data.zero_()
    for each in copies:
        assert not hasattr(each, "acceleration") and "forward" not in vars(each.model)
        assert_same(forward_and_generate(each.to(tiny.DEVICE)), forward_and_generate(plain), 1e-6)


def test_undo_leaves_the_plain_model():
    plain, fast = twins()
    assert accelerate(fast) is fast and type(fast) is type(plain)
    usage = fast.acceleration
    forward_and_generate(fast)
    usage.undo()
    assert [set(vars(it)) for it in fast.modules()] == [set(vars(it)) for it in plain.modules()]
    assert_same(forward_and_generate(fast), forward_and_generate(plain), 1e-6)
    assert (usage.calls, usage.fallbacks) == (2, {})


def test_another_architecture_runs_as_it_did():
    config = AutoConfig.for_model("gpt2", n_embd=16, n_layer=1, n_head=2, vocab_size=272)
    plain = AutoModelForCausalLM.from_config(config).eval().to(tiny.DEVICE)
    assert_agree((plain, accelerate(copy.deepcopy(plain))), forward_and_generate, fallback="architecture gpt2")


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"transformers model.*not str"):
        accelerate("a-hub-id")
    with pytest.raises(ValueError, match="memory_gib must be a positive number, not 0"):
        accelerate(model(), memory_gib=0)
    with pytest.raises(ValueError, match="exactly one of input_ids or inputs_embeds"):
        accelerate(model())()
