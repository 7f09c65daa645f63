"""Adapters, as folders and as live models, against peft's own unmerged forward."""

import copy
import gc
import json
import shutil
import weakref

import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiny import error
from transformers import AutoModelForCausalLM, Gemma3Config

from latentfuse import Engine, compat
from latentfuse.cli import main
from latentfuse.evaluation.run.fingerprints import model_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROMPT = tiny.ids(12)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("latentfuse.model.stored.BLOCK", 3000)
    torch.manual_seed(0)


def base(family="llama"):
    if family == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = Gemma3Config(text_config=tiny.config("gemma3_text").to_dict(), vision_config=vision)
    tiny.randomise(
        AutoModelForCausalLM.from_config(config if family == "gemma3" else tiny.config(family))
    ).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    return AutoModelForCausalLM.from_pretrained("base")


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"], **options})


@torch.no_grad()
def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def adapted(family="llama", vocabulary=None, **options):
    model = base(family)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return trained(peft.get_peft_model(model, lora(task_type="CAUSAL_LM", **options)))


@torch.no_grad()
def logits(model):
    if isinstance(model, Engine):
        return model.score(PROMPT[:1], model.embed(PROMPT[1:])[None], logits=True).logits[0]
    return model(input_ids=torch.tensor([PROMPT], device=model.device)).logits[0, 1:]


def assert_merges(source, model):
    expected, state = logits(model), copy.deepcopy(model.state_dict())
    assert error(logits(tiny.engine(source)), expected) < 2e-5
    assert all(torch.equal(state[name], it) for name, it in model.state_dict().items())
    assert state.keys() == model.state_dict().keys() and error(logits(model), expected) < 1e-6


def edit_config(**changes):
    with open("adapter/adapter_config.json", "r+") as file:
        config = json.load(file) | changes
        file.seek(0)
        json.dump(config, file)
        file.truncate()


TABLES = ["embed_tokens", "lm_head"]
CASES = {
    "plain": {},
    "rslora": {"use_rslora": True, "lora_dropout": 0.5},
    "patterns": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"^model.layers.1.mlp.down_proj": 20}},
    "some layers": {"layers_to_transform": [1]},
    "regex": {"target_modules": r".*\.0\..*\.(k|up)_proj"},
    "fused": {"family": "phi3", "target_modules": "all-linear"},
    "dora": {"family": "qwen2", "use_dora": True, "target_modules": ["v_proj", "o_proj", "lm_head"]},
    "biases": {"family": "qwen2", "bias": "all"},
    "tables": {"target_modules": TABLES},
    "scaled, tied tables": {"family": "gemma3_text", "target_modules": TABLES},
    "tied head": {"family": "qwen3", "target_modules": ["lm_head"]},
    "kept tied": {"family": "qwen3", "target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved": {"modules_to_save": [*TABLES, "input_layernorm"]},
    "saved tied embedding": {"family": "qwen3", "modules_to_save": ["embed_tokens"]},
    "saved tied head": {"family": "qwen3", "modules_to_save": ["lm_head"]},
    "saved and kept tied": {"family": "qwen3", "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "resized": {"vocabulary": 280},
    "resized and saved": {"vocabulary": 280, "modules_to_save": TABLES},
    "resized, tied and saved": {"family": "qwen3", "vocabulary": 280, "modules_to_save": ["embed_tokens"]},
    "resized, tied and targeted": {"family": "qwen3", "vocabulary": 264, "target_modules": ["embed_tokens"]},
    "multimodal": {"family": "gemma3"},
    "attention beside experts": {"family": "qwen3_moe", "target_modules": ["q_proj", "o_proj"]},
    "orthogonal": {"init_lora_weights": "orthogonal"},
}


@pytest.mark.parametrize("case", CASES)
def test_folders_and_live_models(case):
    model = adapted(**CASES[case])
    model.save_pretrained("adapter")
    assert_merges("adapter", model)
    assert_merges(model, model)


def test_a_pickled_adapter_is_merged_in_fp32_and_rounded_once():
    base().bfloat16().save_pretrained("base")
    model = trained(peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), lora(lora_alpha=8)))
    model.save_pretrained("adapter", safe_serialization=False)
    expected = copy.deepcopy(model).float().merge_and_unload().model.layers[1].mlp.down_proj.weight.bfloat16()
    for source in ("adapter", model):
        assert torch.equal(tiny.engine(source).checkpoint.decoder.weights.layers[1].mlp.down.data.cpu(), expected)


def test_several_disabled_and_merged_adapters():
    model = adapted()
    model.add_adapter("second", lora(use_dora=True, target_modules=["q_proj", "up_proj"]))
    model.base_model.set_adapter(["default", "second"])
    assert_merges(trained(model), model)
    with model.disable_adapter():
        assert_merges(model, model)
    model.set_adapter("second")
    model.merge_adapter()
    assert_merges(model, model)
    with model.disable_adapter(), pytest.raises(ValueError, match="both merged and disabled"):
        tiny.engine(model)


def test_adapters_on_experts():
    """transformers 4 had a module for each expert, whose adapters merge. peft's on the fused ones are refused."""
    model = base("qwen3_moe")
    lora().save_pretrained("adapter")
    edit_config(base_model_name_or_path="base")
    down, module = (
        model.model.layers[1].mlp.experts.down_proj,
        "base_model.model.model.layers.1.mlp.experts.2.down_proj",
    )
    a, b = torch.randn(4, down.shape[2]), torch.randn(down.shape[1], 4) / 10
    save_file({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, "adapter/adapter_model.safetensors")
    down.data[2] += 1.5 * b @ a
    assert_merges("adapter", model)
    with pytest.raises(ValueError, match="target_parameters"):
        Engine(peft.get_peft_model(model, lora(target_modules=[], target_parameters=["experts.down_proj"])))


def test_adapters_that_transformers_holds():
    adapted().save_pretrained("adapter")
    model = base()
    model.load_adapter("adapter")
    assert_merges(model, model)
    model.add_adapter(lora(target_modules=["v_proj"]), "second")
    assert_merges(trained(model), model)


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_an_init_that_changes_the_base_needs_the_live_model(init):
    model = adapted(init_lora_weights=init)
    model.save_pretrained("adapter")
    assert_merges(model, model)
    with pytest.raises(ValueError, match=f"init_lora_weights={init}"):
        Engine("adapter")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (lora(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "alora_invocation_tokens"),
        (lora(lora_bias=True), "lora_bias"),
        (lora(trainable_token_indices=[5]), "trainable_token_indices"),
        (lora(layer_replication=[(0, 2), (1, 2)]), "layer_replication"),
        (lora(target_parameters=["up_proj.weight"]), "target_parameters"),
        (lora(use_dora=True, target_modules=["embed_tokens"]), "(?i)dora.*embed_tokens"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.IA3Config(), "IA3"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_refused_by_name(config, named):
    model = peft.get_peft_model(base(), config)
    model.save_pretrained("adapter")
    for source in ("adapter", model):
        with pytest.raises(ValueError, match=named):
            Engine(source)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"from_a_later_peft": True}, "from_a_later_peft"),
        ({"r": 8}, r"lora_A has the shape \[4, 112\]"),
        ({"modules_to_save": ["lm_head"]}, "lacks lm_head.weight"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/base"}, "base_model_name_or_path '/no/such/base' is not a folder"),
        ({"base_model_name_or_path": "quantised"}, "bitsandbytes"),
        ({"base_model_name_or_path": "shallow"}, "the target model.layers.1.mlp.down_proj"),
    ],
)
def test_a_config_that_does_not_fit(changes, named):
    adapted().save_pretrained("adapter")
    tiny.config(quantization_config={"quant_method": "bitsandbytes"}).save_pretrained("quantised")
    tiny.model(num_hidden_layers=1).save_pretrained("shallow")
    edit_config(**changes)
    with pytest.raises(ValueError, match=named):
        Engine("adapter")


def test_files_that_do_not_fit():
    adapted().save_pretrained("adapter")
    weights = load_file(path := "adapter/adapter_model.safetensors")
    for state, named in (({}, "no weights"), (weights | {"base_model.model.score.weight": torch.ones(2)}, "score")):
        save_file(state, "next")
        shutil.move("next", path)
        with pytest.raises(ValueError, match=named):
            Engine("adapter")
    shutil.copytree("base", "adapter", dirs_exist_ok=True)
    with pytest.raises(ValueError, match="both a model"):
        Engine("adapter")


def test_the_tokenizer_is_the_adapters_or_else_the_bases():
    adapted().save_pretrained("adapter")
    assert Engine("adapter", kv_tokens=64).chat.tokenizer.chat_template == tiny.TEMPLATE
    tiny.tokenizer("own").save_pretrained("adapter")
    assert Engine("adapter", kv_tokens=64).chat.tokenizer.chat_template == "own"


def test_hub_ids_for_the_adapter_and_its_base(tmp_path, monkeypatch):
    def publish(folder, commit, branch="main"):
        repository = tmp_path / f"models--some--{folder}"
        shutil.copytree(folder, repository / "snapshots" / (commit * 40))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit * 40)

    (model := adapted()).save_pretrained("adapter")
    edit_config(base_model_name_or_path="some/base", revision="first")
    publish("adapter", "a")
    publish("base", "b", "first")
    tiny.model(seed=1).save_pretrained("other")
    shutil.copytree("other", tmp_path / "models--some--base/snapshots" / ("c" * 40))
    (tmp_path / "models--some--base/refs/main").write_text("c" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert error(logits(Engine("some/adapter", kv_tokens=64)), logits(model)) < 2e-5
    assert model_source("some/adapter").labels == {"revision": "a" * 40, "the base model's revision": "b" * 40}


CHANGES = {
    "training": lambda model, layer: trained(model),
    "one number": lambda model, layer: layer.lora_B["default"].weight.data[3, 1].neg_(),
    "the base": lambda model, layer: layer.base_layer.weight.data.mul_(2),
    "a scale": lambda model, layer: layer.set_scale("default", 2),
    "disabling": lambda model, layer: model.disable_adapter_layers(),
    "unloading": lambda model, layer: model.unload(),
    "a hook outside": lambda model, layer: model.register_forward_hook(print),
    "a hook on the decoder": lambda model, layer: compat.decoder(model).layers[0].register_forward_hook(print),
    "a hook on the layer": lambda model, layer: layer.register_forward_hook(print),
    "a hook on a factor": lambda model, layer: layer.lora_A["default"].register_forward_hook(print),
    "a patch": lambda model, layer: setattr(layer.base_layer, "forward", print),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_live_model_that_has_changed_is_refused(change):
    model = adapted()
    logits(engine := tiny.engine(model))
    CHANGES[change](model, compat.decoder(model).layers[1].self_attn.q_proj)
    with pytest.raises(ValueError, match=r"make a new engine|hook|forward was replaced"):
        logits(engine)


def test_untouched_weights_are_shared_and_the_model_can_be_freed():
    model = adapted().to(tiny.DEVICE)
    engine, expected = tiny.engine(model), logits(model)
    layer = weakref.ref(compat.decoder(model).layers[0])
    ours = engine.checkpoint.decoder.weights.layers[0].output.data
    assert ours.data_ptr() == layer().self_attn.o_proj.weight.data_ptr()
    del model
    gc.collect()
    assert layer() is None and error(logits(engine), expected) < 2e-5


def test_the_command_line(capsys):
    model = adapted("qwen3", 280, modules_to_save=["lm_head"])
    model.save_pretrained("adapter")
    model.merge_and_unload().save_pretrained("merged")
    tiny.tokenizer().save_pretrained("merged")
    options = ["--method", "cot", "--max-new-tokens", "6", "--kv-tokens", "1024"]

    def run(name, *more):
        return main(["run", "--model", name, "--output-dir", f"{name}-run", "--limit", "2", *options, *more])

    def answers(name):
        with open(f"{name}-run/cot/samples.jsonl") as file:
            return [json.loads(line)["response"] for line in file]

    assert run("adapter", "--dry-run") == run("adapter") == run("merged") == run("adapter") == 0
    assert answers("adapter") == answers("merged")
    assert main(["solve", "Why?", "--model", "adapter", *options]) == main(["check", "--model", "adapter"]) == 0

    tiny.model("qwen3", seed=1).save_pretrained("base")
    assert run("adapter") == 2 and "the base model's model.safetensors differs" in capsys.readouterr().err
    assert run("adapter", "--accept-changes") == 0
    edit_config(lora_alpha=1)
    assert run("adapter") == 2 and "adapter_config.json differs" in capsys.readouterr().err
