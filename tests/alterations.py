"""Ways in which research scripts change a model. Each changes the logits of a tiny Llama."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn
from transformers import DynamicCache, masking_utils
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama as llama


def layer(model):
    return model.model.layers[1]


def halved(function):
    """Its first result is halved. It passes for the function itself by name, module and signature."""

    @functools.wraps(function)
    def patched(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    return patched


def reversing(forward):
    def patched(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.last_hidden_state = output.last_hidden_state.flip(-1)
        return output

    return patched


def halve(owner, name):
    return lambda patch: patch.setattr(owner, name, halved(getattr(owner, name)))


def global_hook(patch):
    def hook(module, args, output):
        return output / 2 if isinstance(module, llama.LlamaMLP) else None

    patch.setitem(nn.modules.module._global_forward_hooks, -1, hook)


def unmasked(*, inputs_embeds, **_):
    return inputs_embeds.new_zeros(1, 1, inputs_embeds.shape[1], 1)


def registry(table, key, function):
    return lambda patch: patch.setitem(table._global_mapping, key, function)


class Steered(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *args, **kwargs):
        return self.block(*args, **kwargs) + 1


def own_attention(model):
    ALL_ATTENTION_FUNCTIONS.register("halved", halved(llama.eager_attention_forward))
    attention = layer(model).self_attn
    attention.config = copy.deepcopy(attention.config)
    attention.config._attn_implementation = "halved"


def with_bias(model):
    layer(model).self_attn.o_proj.bias = nn.Parameter(torch.ones(64, device=model.device))


# What the refusal says, and a change to every model, made through pytest's monkeypatch.
PATCHES = {
    "modeling_llama.apply_rotary_pos_emb": halve(llama, "apply_rotary_pos_emb"),
    "modeling_llama.rotate_half": lambda patch: patch.setattr(llama, "rotate_half", modeling_cohere.rotate_half),
    "modeling_llama.create_causal_mask": lambda patch: patch.setattr(llama, "create_causal_mask", unmasked),
    "LlamaMLP.forward": halve(llama.LlamaMLP, "forward"),
    "LlamaAttention.forward": halve(llama.LlamaAttention, "forward"),
    "LlamaRotaryEmbedding.forward": halve(llama.LlamaRotaryEmbedding, "forward"),
    "LlamaModel.forward": lambda patch: patch.setattr(llama.LlamaModel, "forward", reversing(llama.LlamaModel.forward)),
    "Linear.forward": halve(nn.Linear, "forward"),
    "functional.linear": halve(F, "linear"),
    "functional.silu": lambda patch: patch.setattr(F, "silu", F.relu),
    "functional.scaled_dot_product_attention": halve(F, "scaled_dot_product_attention"),
    "torch.rsqrt": lambda patch: patch.setattr(torch, "rsqrt", torch.sqrt),
    "Tensor.pow": halve(torch.Tensor, "pow"),
    "DynamicCache.update": halve(DynamicCache, "update"),
    "ALL_ATTENTION_FUNCTIONS.sdpa": registry(
        ALL_ATTENTION_FUNCTIONS, "sdpa", halved(sdpa_attention.sdpa_attention_forward)
    ),
    "ALL_MASK_ATTENTION_FUNCTIONS.sdpa": registry(
        masking_utils.ALL_MASK_ATTENTION_FUNCTIONS,
        "sdpa",
        lambda **given: torch.ones(1, 1, 1, 1, dtype=torch.bool, device=given.get("device")),
    ),
    "global forward hook": global_hook,
}
# The same, for a model with eager attention.
EAGER_PATCHES = {
    "modeling_llama.eager_attention_forward": halve(llama, "eager_attention_forward"),
    "modeling_llama.repeat_kv": halve(llama, "repeat_kv"),
    "functional.softmax": halve(F, "softmax"),
    "ALL_ATTENTION_FUNCTIONS.eager": registry(ALL_ATTENTION_FUNCTIONS, "eager", halved(llama.eager_attention_forward)),
}
# What the refusal says, and a change to one model.
EDITS = {
    "model.layers.1 has a forward hook": lambda it: layer(it).register_forward_hook(lambda *given: given[2] + 1),
    "model.layers.1.mlp has a forward pre-hook": lambda it: layer(it).mlp.register_forward_pre_hook(
        lambda module, args: 2 * args[0]
    ),
    "model.layers.1.mlp's forward was replaced": lambda it: setattr(
        layer(it).mlp, "forward", halved(layer(it).mlp.forward)
    ),
    "model.layers.1 is a Steered": lambda it: it.model.layers.__setitem__(1, Steered(layer(it)).eval()),
    "model.layers.1.mlp.act_fn is a ReLU": lambda it: setattr(layer(it).mlp, "act_fn", nn.ReLU().eval()),
    "model.layers holds 1 modules": lambda it: it.model.layers.pop(1),
    "model.layers.1.self_attn.is_causal": lambda it: setattr(layer(it).self_attn, "is_causal", False),
    "model.layers.1.self_attn.scaling": lambda it: setattr(layer(it).self_attn, "scaling", torch.tensor(1.0)),
    "model.layers.1.self_attn has an attention": own_attention,
    "model.layers.1.self_attn.o_proj.bias": with_bias,
    "model.rotary_emb.attention_scaling": lambda it: setattr(it.model.rotary_emb, "attention_scaling", 1.5),
    "model.norm.variance_epsilon": lambda it: setattr(it.model.norm, "variance_epsilon", 1.0),
    "model.embed_tokens.max_norm": lambda it: setattr(it.model.embed_tokens, "max_norm", 0.1),
    "the config turns off is_causal": lambda it: setattr(it.config, "is_causal", False),
}
