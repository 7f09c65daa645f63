"""The one decoder against transformers."""

import copy

import pytest
import tiny
import torch
from tiny import DEVICE, FAMILIES, error
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Gemma3Config

from latentfuse import Engine
from latentfuse_kernels import Ops


def all_logits(engine, prompt):
    return engine.score(prompt[:1], engine.embed(prompt[1:])[None], logits=True).logits[0]


def assert_equals_transformers(engine, reference, length=23, new_tokens=12):
    prompt = tiny.ids(length)
    logits, hidden = tiny.forward(reference, prompt)
    assert error(engine.prefill(prompt, hidden_states=True).hidden_states, hidden) < 2e-5
    assert error(all_logits(engine, prompt), logits[1:]) < 2e-5
    assert engine.generate([prompt], new_tokens)[0].token_ids == tiny.greedy(reference, prompt, new_tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_fp32(family):
    assert_equals_transformers(tiny.engine(tiny.model(family)), tiny.model(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_reference_ops(family, monkeypatch):
    monkeypatch.setattr("latentfuse.model.checkpoint.ops_for", lambda *_: Ops())
    assert_equals_transformers(tiny.engine(tiny.model(family), device="cpu"), tiny.model(family))


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests run the kernels themselves")
@pytest.mark.parametrize("family", [it for it in FAMILIES if "qwen3_5" not in it])  # test_hybrid.py has a smaller one
def test_through_tritons_interpreter(family, monkeypatch):
    gpu = pytest.importorskip("latentfuse_kernels.gpu")
    ops = gpu.GpuOps(torch.device("cpu"), target=gpu.Target(80, 2, 1 << 17))
    monkeypatch.setattr("latentfuse.model.checkpoint.ops_for", lambda *_: ops)
    assert_equals_transformers(tiny.engine(tiny.model(family), enforce_eager=True), tiny.model(family), 9, 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision_errs_at_most_twice_as_much_as_transformers(family, dtype):
    half, prompt = tiny.model(family).to(dtype), tiny.ids(40)
    exact = tiny.forward(copy.deepcopy(half).float(), prompt)[0][1:]
    assert error(all_logits(tiny.engine(half), prompt), exact) <= 2 * error(tiny.forward(half, prompt)[0][1:], exact)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scaling_past_the_original_length(rope):
    length = 256 if rope["rope_type"] == "llama3" else 32
    model = tiny.model(rope_parameters={"rope_theta": 1e4, **rope}, max_position_embeddings=length)
    assert_equals_transformers(tiny.engine(model), model, length=90)


def test_gemma_from_ids_and_from_their_embeddings():
    model, prompt = tiny.model("gemma3_text"), tiny.ids(11)
    engine = tiny.engine(model)
    assert torch.equal(engine.embed(prompt).cpu(), tiny.embed(model, prompt))
    from_ids, from_vectors = engine.generate([prompt, engine.embed(prompt)], 10)
    assert from_ids.token_ids == from_vectors.token_ids == tiny.greedy(model, prompt, 10)


def test_the_text_part_of_a_multimodal_checkpoint(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(text_config=tiny.config("gemma3_text").to_dict(), vision_config=vision, eos_token_id=2)
    model = tiny.randomise(AutoModelForCausalLM.from_config(config))
    model.save_pretrained(tmp_path)
    assert_equals_transformers(Engine(tmp_path, kv_tokens=256), model)


def test_weights_are_held_once_and_the_model_still_works(tmp_path):
    model = tiny.model("qwen2").to(DEVICE)
    before = tiny.forward(model, tiny.ids(9))[0]
    engines = [tiny.engine(model), tiny.engine(model)]
    for engine in engines:
        weights, block = engine.checkpoint.decoder.weights, model.model.layers[1]
        assert weights.layers[1].attention.weight.data.data_ptr() == block.self_attn.q_proj.weight.data_ptr()
        assert weights.layers[1].mlp.gate_up.data[112:].data_ptr() == block.mlp.up_proj.weight.data_ptr()
        assert weights.head.data.data_ptr() == model.lm_head.weight.data_ptr()
    assert error(tiny.forward(model, tiny.ids(9))[0], before) < 1e-6
    model.save_pretrained(tmp_path)
    assert_equals_transformers(Engine(tmp_path, kv_tokens=256), tiny.model("qwen2"))


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model = tiny.model().to(DEVICE)
    [output] = tiny.engine(model).generate([tiny.ids(9)], 5)
    assert output.token_ids == tiny.greedy(model, tiny.ids(9), 5)


def test_another_dtype_leaves_the_callers_model_alone():
    model = tiny.model()
    assert tiny.engine(model, dtype="bf16").dtype == torch.bfloat16
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), tiny.model().parameters(), strict=True))
    model.model.to(DEVICE, torch.bfloat16)
    assert tiny.engine(model).dtype == torch.bfloat16 and model.lm_head.weight.dtype == torch.float32


def test_a_head_with_a_bias_is_refused():
    model = tiny.model()
    model.lm_head = torch.nn.Linear(64, tiny.VOCABULARY)
    with pytest.raises(ValueError, match="lm_head has a bias"):
        tiny.engine(model)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (AutoConfig.for_model("gpt2"), "'gpt2'"),
        (tiny.config(quantization_config={"quant_method": "awq"}), "awq"),
        (tiny.config(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), "'dynamic'"),
        (tiny.config(mlp_bias=True), "mlp_bias"),
    ],
)
def test_refused_by_name_before_any_weights_are_read(config, named, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=named):
        Engine(tmp_path)


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    tiny.model().model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks 1 weight, such as lm_head\.weight"):
        Engine(tmp_path)


@pytest.mark.weights
def test_smollm2_on_real_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name).float(),
        AutoTokenizer.from_pretrained(name),
    )
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)[0, len(prompt) :].tolist()
    exact, half = Engine(name, "float32", kv_tokens=256), Engine(name, kv_tokens=256)
    assert exact.chat.pieces(messages) == [prompt]
    assert exact.generate([prompt], 16)[0].token_ids == expected
    assert half.dtype == torch.bfloat16 and "Paris" in half.generate([prompt], 16)[0].text
    with torch.no_grad():
        logits = tiny.forward(reference, prompt)[0][1:]
        theirs = tiny.forward(AutoModelForCausalLM.from_pretrained(name), prompt)[0][1:]
    assert error(all_logits(half, prompt), logits) <= 2 * error(theirs, logits)
