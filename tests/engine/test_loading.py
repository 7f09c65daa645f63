"""Weights that are streamed from files, against those of the model that transformers loads from them."""

import dataclasses
import io
import json
import pickle
import re
import subprocess
import sys

import huggingface_hub
import pytest
import tiny
import torch
from rich.console import Console
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3Config

from latentfuse import Engine, compat
from latentfuse_kernels.matrix import Matrix


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("latentfuse.model.stored.BLOCK", 3000)


def tensors(value):
    if isinstance(value, Matrix):  # whose layout depends on where it came from
        return [dataclasses.replace(value, scale=1.0).rows(slice(None)).to(value.dtype)]
    if dataclasses.is_dataclass(value):
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        return [tensor for part in value for tensor in tensors(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def assert_loads_as_transformers(folder, dtype="auto"):
    sources = folder, AutoModelForCausalLM.from_pretrained(folder, **{compat.DTYPE: "auto"})
    ours, theirs = (Engine(source, dtype, kv_tokens=64).checkpoint for source in sources)
    weights = ours.decoder.weights, theirs.decoder.weights
    for mine, other in zip(*map(tensors, weights), strict=True):
        assert mine.dtype == other.dtype and torch.equal(mine, other)
    assert len({it.head.data is it.embedding.data for it in weights}) == 1
    assert ours.stop_ids == theirs.stop_ids
    return ours


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_shards(family, tmp_path):
    tiny.model(family).bfloat16().save_pretrained(tmp_path, max_shard_size="60KB")
    assert assert_loads_as_transformers(tmp_path).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", ["auto", "float16", "float32"])
@pytest.mark.parametrize("declared", [None, "bfloat16"])
def test_casts(declared, dtype, tmp_path):
    tiny.model().save_pretrained(tmp_path)
    edit(tmp_path / "config.json", dtype=declared)
    assert_loads_as_transformers(tmp_path, dtype)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_views_of_shared_storage(zipped, tmp_path):
    model = tiny.model("qwen3").half()
    model.config.save_pretrained(tmp_path)
    state, name = model.state_dict(), "model.layers.0.mlp.up_proj.weight"
    state[name] = torch.cat([state[name].T, state[name].T * 2], 1)[:, 112:].T
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    torch.save(state, path := tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:  # the latest torch reads only the zipped format safely
        assert not zipped
        with pytest.raises(ValueError, match=r"pytorch_model\.bin .* format of torch before 1\.6"):
            Engine(tmp_path)
    else:
        assert_loads_as_transformers(tmp_path)
    for size in (path.stat().st_size - 100, 30, 0):
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(ValueError, match=r"pytorch_model\.bin is damaged"):
            Engine(tmp_path)


@pytest.mark.parametrize("head", ["absent", "equal", "different", "alone"])
def test_tied_heads(head, tmp_path):
    def store(state):
        table = (state.pop if head == "alone" else state.get)("model.embed_tokens.weight").clone()
        table[-1, -1] += head == "different"
        return state if head == "absent" else state | {"lm_head.weight": table}

    tiny.model("qwen3").save_pretrained(tmp_path)
    edit_weights(tmp_path, store)
    assert_loads_as_transformers(tmp_path)


def test_a_base_model_with_a_tied_head_and_its_stop_ids(tmp_path):
    tiny.model("qwen3").model.save_pretrained(tmp_path)
    assert assert_loads_as_transformers(tmp_path).stop_ids == {2}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert assert_loads_as_transformers(tmp_path).stop_ids == {2, 7, 9}


@pytest.mark.parametrize("old_layout", [True, False])
def test_a_vision_tower_is_not_read(old_layout, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(text_config=tiny.config("gemma3_text").to_dict(), vision_config=vision, eos_token_id=2)
    model = tiny.randomise(AutoModelForCausalLM.from_config(config))
    model.save_pretrained(tmp_path, max_shard_size="60KB", save_original_format=old_layout)
    expected = tensors(assert_loads_as_transformers(tmp_path).decoder.weights)
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    unread = set(shards.values()) - {shard for key, shard in shards.items() if "language_model" in key}
    assert unread and any(key.startswith("language_model.") for key in shards) == old_layout
    for shard in unread:
        (tmp_path / shard).unlink()
    assert all(map(torch.equal, tensors(Engine(tmp_path, kv_tokens=64).checkpoint.decoder.weights), expected))


def test_experts_that_are_stored_fused(tmp_path):
    tiny.model("qwen3_moe").save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_loads_as_transformers(tmp_path)


def test_a_hub_id_in_the_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--some--model"
    tiny.model().save_pretrained(repository / "snapshots" / ("a" * 40), max_shard_size="100KB")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_loads_as_transformers("some/model")
    next(repository.glob("snapshots/*/model-00002*")).unlink()
    with pytest.raises(OSError, match=r"no file named model-00002.*out of reach"):
        Engine("some/model")


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda state: {k: v for k, v in state.items() if k != UP}, "lacks 1 weight, such as layers.1.mlp.up_proj"),
        (lambda state: state | {UP: state[UP][1:]}, r"up_proj\.weight .* \[111, 64\], but the config gives \[112"),
        (lambda state: state | {UP: state[UP].to(torch.float8_e4m3fn)}, r"up_proj\.weight .* is quantised"),
        (lambda state: state | {"lm_head.bias": torch.ones(272)}, "no place for, such as lm_head.bias"),
        (lambda state: state | {UP + "_scale": torch.ones(1)}, "no place for, such as layers.1.mlp.up_proj.weight_s"),
    ],
)
def test_wrong_weights_are_named_before_any_is_read(change, named, tmp_path, monkeypatch):
    tiny.model().save_pretrained(tmp_path)
    edit_weights(tmp_path, change)
    monkeypatch.delattr("latentfuse.model.stored.InFile.__getitem__")
    with pytest.raises(ValueError, match=named):
        Engine(tmp_path)


def test_layers_that_the_config_leaves_out_are_mentioned(tmp_path, capsys):
    tiny.model().save_pretrained(tmp_path)
    edit(tmp_path / "config.json", num_hidden_layers=1)
    assert_loads_as_transformers(tmp_path)
    assert "9 weights that its config does not use, such as layers.1." in capsys.readouterr().err


@pytest.mark.parametrize("pattern", ["model-00002*", "*.index.json", "generation_config.json"])
@pytest.mark.parametrize("kept", [0, 20, -5])
def test_a_cut_file_is_named(pattern, kept, tmp_path):
    tiny.model().save_pretrained(tmp_path, max_shard_size="100KB")
    [path] = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=rf"^{re.escape(str(path))} is damaged.*\Z"):
        Engine(tmp_path)


@pytest.mark.parametrize("terminal", [True, False])
def test_the_bar_shows_only_on_a_terminal(terminal, tiny_checkpoint, monkeypatch):
    console = Console(file=io.StringIO(), force_terminal=terminal, _environ={"TERM": "xterm"})
    monkeypatch.setattr("latentfuse.model.pretrained.console", console)
    Engine(tiny_checkpoint, kv_tokens=64)
    shown = console.file.getvalue()
    assert re.search(r"Loading weights.*?([\d.]+)/\1 kB", shown) if terminal else not shown


PEAK = """import re, sys
from latentfuse import Engine, compat
def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
Engine(sys.argv[1], "bfloat16", "cpu", kv_tokens=64)  # for the imports
before = resident("VmRSS")
Engine(sys.argv[2], "bfloat16", "cpu", kv_tokens=64)
print(resident("VmHWM") - before)"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_peak_with_a_cast_and_one_large_embedding(tiny_checkpoint, tmp_path):
    tiny.model("qwen3").save_pretrained(tmp_path)
    edit(tmp_path / "config.json", vocab_size=1 << 20)
    edit_weights(tmp_path, lambda state: state | {"model.embed_tokens.weight": torch.ones(1 << 20, 64)})
    assert 1 < int(subprocess.check_output([sys.executable, "-c", PEAK, tiny_checkpoint, tmp_path])) / (1 << 27) < 1.15
