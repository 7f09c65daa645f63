"""A checkpoint means the same under every supported transformers, whichever version saved it."""

import json

import pytest
import tiny
import torch
from safetensors.torch import save_file

from latentfuse import Engine
from latentfuse.model.checkpoint import load_transformers

SHAPE = {"hidden_size": 64, "intermediate_size": 112, "num_hidden_layers": 2, "vocab_size": tiny.VOCABULARY}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 4.0}
GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
# What version 4 saves, what version 5 saves, and each layer's base and factor.
CONFIGS = {
    "llama": (
        {"rope_theta": 500.0, "rope_scaling": LINEAR, "torch_dtype": "bfloat16"},
        {"rope_parameters": {"rope_theta": 500.0, **LINEAR}, "dtype": "bfloat16"},
        [(500, 4), (500, 4)],
    ),
    "gemma3_text": (
        {"rope_theta": 500.0, "rope_local_base_freq": 70.0, "rope_scaling": LINEAR, "torch_dtype": "bfloat16", **GEMMA},
        {
            "rope_parameters": {
                "full_attention": {"rope_theta": 500.0, **LINEAR},
                "sliding_attention": {"rope_theta": 70.0, "rope_type": "default"},
            },
            "dtype": "bfloat16",
            **GEMMA,
        },
        [(70, 1), (500, 4)],
    ),
}


@pytest.mark.parametrize("saved_by", [4, 5])
@pytest.mark.parametrize("family", CONFIGS)
def test_a_config_from_either_version(family, saved_by, tmp_path):
    *configs, ropes = CONFIGS[family]
    weights = {name: it.clone() for name, it in tiny.model(family, **SHAPE).state_dict().items()}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **SHAPE, **configs[saved_by - 4]}))
    assert Engine(tmp_path, kv_tokens=64).dtype == torch.bfloat16

    engine, prompt = Engine(tmp_path, "float32", kv_tokens=64), tiny.ids(12)
    for layer, (base, factor) in zip(engine.checkpoint.decoder.spec.layers, ropes, strict=True):
        angles = 9 / factor * base ** -(torch.arange(8) / 8)
        torch.testing.assert_close(layer.rotation[9].cpu(), torch.cat([angles.cos(), angles.sin()]))
    reference = load_transformers(str(tmp_path), torch.bfloat16).float().requires_grad_(False)
    assert engine.generate([prompt], 6, stop_ids=())[0].token_ids == tiny.greedy(reference, prompt, 6, ())


def test_a_tokenizer_as_version_5_saves_it(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    stored = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "extra_special_tokens": ["<|turn|>"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(stored))
    chat = Engine(tmp_path, kv_tokens=64).chat
    assert chat.encode("<|turn|>a b") == tiny.tokenizer().encode("<|turn|>a b", add_special_tokens=False)
    assert chat.special_tokens[3] == "<|turn|>"


def test_an_architecture_that_transformers_lacks(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama9"}))
    with pytest.raises(ValueError, match=r"'llama9', which transformers \d.* does not know; upgrade transformers"):
        Engine(tmp_path)
