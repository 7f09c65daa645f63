"""Checkpoints that bring code, which would leave a file behind if it ran."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from jinja2.exceptions import SecurityError

from latentfuse import Engine, Question
from latentfuse.methods import CoT
from latentfuse.model.checkpoint import load_transformers


@pytest.fixture
def folder(tiny_checkpoint, tmp_path, monkeypatch):
    folder, trace, asked = Path(shutil.copytree(tiny_checkpoint, tmp_path / "model")), tmp_path / "ran", []
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"open({str(trace)!r}, 'w').close()\n")
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "n")
    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", lambda it, **_: asked.append(it))
    yield folder
    assert not trace.exists() and not asked


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_answers_as_usual(folder):
    engine, question = Engine(folder, kv_tokens=256), Question("Why?", max_new_tokens=3)
    assert engine.solve([question], CoT())[0].token_ids == tiny.greedy(tiny.model(), engine.chat.ask(question), 3)


def test_pickled_weights_load_only_if_they_are_tensors(folder, monkeypatch):
    class Code:
        def __reduce__(self):
            return open, (str(folder.parent / "ran"), "w")

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    (folder / "model.safetensors").unlink()
    torch.save(tiny.model().state_dict(), folder / "pytorch_model.bin")
    assert_answers_as_usual(folder)
    torch.save(tiny.model().state_dict() | {"extra": Code()}, folder / "pytorch_model.bin")
    with pytest.raises(pickle.UnpicklingError):
        Engine(folder)


def test_a_known_architecture_ignores_its_own_classes_and_generate(folder):
    edit(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]}, trust_remote_code=True)
    edit(folder / "generation_config.json", custom_generate=str(folder), trust_remote_code=True)
    assert_answers_as_usual(folder)


def test_an_architecture_of_its_own_is_refused(folder):
    edit(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"}, trust_remote_code=True)
    with pytest.raises(ValueError, match="custom code"):
        Engine(folder)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_config_cannot_choose_a_kernel_from_the_hub(folder, key):
    edit(folder / "config.json", **{key: "kernels-community/flash-attn"})
    assert_answers_as_usual(folder)


def test_nor_a_quantiser_for_a_model_that_the_engine_does_not_run(folder):
    edit(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(ValueError, match="mxfp4"):
        load_transformers(str(folder), torch.float32)


def test_a_tokenizer_class_that_would_load_other_classes(folder):
    edit(folder / "tokenizer_config.json", tokenizer_class="AutoImageProcessor")
    (folder / "preprocessor_config.json").write_text(json.dumps({"auto_map": {"AutoImageProcessor": "own.Processor"}}))
    with pytest.raises(ValueError, match="'AutoImageProcessor' as its tokenizer_class"):
        Engine(folder)


def test_a_chat_template_stays_in_its_sandbox(folder):
    opening = f"__globals__.__builtins__.open({str(folder.parent / 'ran')!r}, 'w')"
    (folder / "chat_template.jinja").write_text("{{ raise_exception." + opening + " }}")
    with pytest.raises(SecurityError):
        Engine(folder, kv_tokens=256).solve(["Why?"], CoT(), system="Be brief.")
