"""`check` on a model whose residual stream passes float16's range, as Gemma 3's does."""

import pytest
import tiny
import torch

from latentfuse.cli import main
from latentfuse.evaluation import check
from latentfuse.model.decoder import Decoder


def overflowing(dtype):
    model = tiny.model("gemma3_text")
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight += 3e4
        layer.post_feedforward_layernorm.weight += 3e4
    return model.to(dtype)


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overflowing")
    overflowing(torch.bfloat16).save_pretrained(folder)
    return ["check", "--model", str(folder), "--dtype", "float16"]


def test_the_engine_is_right_where_transformers_float16_is_not():
    half, prompt = overflowing(torch.float16), tiny.ids(20)
    assert not tiny.forward(half, prompt)[1].isfinite().all()
    exact, engine = overflowing(torch.float16).double(), tiny.engine(half)
    assert tiny.error(engine.prefill(prompt, hidden_states=True).hidden_states, tiny.forward(exact, prompt)[1]) < 5e-3
    assert engine.generate([prompt], 8)[0].token_ids == tiny.greedy(exact, prompt, 8)


def test_a_right_engine_passes(words, capsys):
    assert main(words) == 0
    printed = capsys.readouterr().out
    assert "transformers overflows" in printed and "nan" not in printed


def test_an_engine_that_is_two_percent_off_fails(words, capsys, monkeypatch):
    def forward(self, *arguments):
        return real(self, *arguments) * 1.02

    real = Decoder.forward
    monkeypatch.setattr(Decoder, "forward", forward)
    findings = check.compare(words[2], "float16", enforce_eager=True)
    assert [finding.passed for finding in findings[:3]] == [False] * 3


@pytest.mark.parametrize("theirs", [torch.nan, torch.inf])
@pytest.mark.parametrize(("token", "passes"), [(0, True), (1, True), (2, False)])
def test_only_a_near_tie_excuses_another_token(theirs, token, passes):
    exact = torch.tensor([[5.0, 4.99, 4.5, -3.0]])
    assert check._greedy([token], torch.full_like(exact, theirs), exact, torch.float16).passed == passes


def test_the_reference_has_the_weights_that_float16_loses(tmp_path):
    """The MLP's output is normed, so its weights can be too small for float16 and still matter."""
    model = overflowing(torch.bfloat16)
    model.config.rms_norm_eps = 1e-30
    model.model.layers[0].mlp.down_proj.weight *= 1e-8
    model.save_pretrained(tmp_path)
    assert not any(finding.passed for finding in check.compare(str(tmp_path), "float16")[:3])


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_widening_by_layers_gives_the_fp32_models_results(family):
    narrow, inputs = tiny.model(family).bfloat16(), tiny.vectors(9, 64)
    expected = tiny.forward(tiny.model(family).bfloat16().float(), inputs)[0]
    widened = check._widen_layer_by_layer(narrow, torch.device(tiny.DEVICE))
    assert tiny.error(tiny.forward(widened, inputs.to(tiny.DEVICE))[0], expected) < 1e-5
    assert {parameter.dtype for parameter in narrow.parameters()} == {torch.bfloat16}
