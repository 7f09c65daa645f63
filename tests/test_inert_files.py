"""Question files, run folders, memories and weavers are data: nothing that they name or spell is run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import modeling_utils

from latentfuse import Engine, Question
from latentfuse.answers import algebra
from latentfuse.cli import main
from latentfuse.evaluation import load_questions
from latentfuse.methods import LatentEvolve

CODE = "open(chr(114)+chr(97)+chr(110),chr(119))"  # makes the file "ran"; without quotes, which math-verify drops
WEAVER = Path("run/latentevolve/memory/weaver-00000005")


@pytest.fixture(autouse=True)
def nothing_runs(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("released"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("builtins.input", lambda *_: "y")  # transformers asks before it runs a checkpoint's code
    for folder in (tmp_path, WEAVER, Path("weaver")):
        (folder / "planted.py").write_text(CODE)
    eval(CODE).close()
    Path("ran").unlink()
    yield
    assert not Path("ran").exists()


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def solve(**settings):
    engine = Engine("model", device="cpu", kv_tokens=1024)
    return engine.solve(["Why?"], LatentEvolve(latents=3, rounds=0, **settings), max_new_tokens=3)


@pytest.mark.parametrize("form", ["@", r"\text{@}", r"\text{@}^2 = 1", r"x_{\text{@}}(2)", r"\{\text{@}, 1\}"])
def test_algebra_parses_and_never_evaluates(form):
    text = form.replace("@", CODE)
    assert not algebra.same("2", text, 0.0) and not algebra.same(text, "x = 2", 0.05)


def test_cells_of_a_question_file():
    Path("a.csv").write_text(f'question,choices,answer\nWhich?,"[{CODE}, 1]",0\n')
    with pytest.raises(ValueError, match="not a list of options"):
        load_questions("a.csv")
    text = "{{ 6 * 7 }} {x} planted:it"
    Path("a.jsonl").write_text(json.dumps({"question": text}))
    engine = Engine("model", device="cpu", kv_tokens=64)
    assert text in engine.chat.render(Question(load_questions("a.jsonl")[0].text))


def test_a_data_set_s_script(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    Path("openai/gsm8k").mkdir(parents=True)  # `datasets` takes it for the hub's copy
    Path("openai/gsm8k/gsm8k.py").write_text(CODE)
    with pytest.raises(ValueError, match="scripts are no longer supported"):
        load_questions("gsm8k")


def test_names_of_code_in_a_run_folder_stay_names(capsys):
    edit("run/ltpo/results.json", method="planted:Method", method_settings={"reward": "planted:reward"})
    assert main(["report", "run"]) == main(["grade", "run"]) == 0
    assert main(["run", "--method", "ltpo", "--output-dir", "run"]) == 2
    assert "reward was 'planted:reward' and is now None" in capsys.readouterr().err
    assert main(["run", "--config", "run/ltpo/results.json"]) == 2


def test_a_link_in_a_run_folder_is_not_written_through():
    for name in ("report.html", "report.html.part", "cot/results.json.part"):
        Path("run", name).symlink_to(Path("questions.csv").resolve())
    assert main(["report", "run"]) == main(["grade", "run"]) == 0
    assert len(load_questions("questions.csv")) == 7


def test_a_memory_names_no_folder_outside_itself():
    edit("run/latentevolve/memory/memory.json", weaver="../../../weaver")
    with pytest.raises(ValueError, match=r"is damaged.*its weaver is"):
        solve(memory="run")


def test_a_weaver_s_own_classes_and_hub_kernels_are_not_loaded(monkeypatch):
    asked = []
    monkeypatch.setattr(modeling_utils, "lazy_import_flash_attention", lambda name, **_: asked.append(name))
    classes = {name: "planted.Class" for name in ("AutoConfig", "AutoModel", "AutoModelForCausalLM")}
    for folder in (WEAVER, Path("weaver")):
        edit(folder / "config.json", auto_map=classes, attn_implementation="some/kernel")
    assert solve(memory="run") and solve(weaver="weaver", period=1)
    assert asked == []

    for folder in (WEAVER, Path("weaver")):
        edit(folder / "config.json", model_type="planted")
    for settings in ({"memory": "run"}, {"weaver": "weaver", "period": 1}):
        with pytest.raises(ValueError, match="custom code"):
            solve(**settings)


def test_a_pickled_weaver_is_refused():
    class Planted:
        def __reduce__(self):
            return eval, (CODE,)

    (WEAVER / "model.safetensors").unlink()
    torch.save({"weight": Planted()}, WEAVER / "pytorch_model.bin")
    with pytest.raises(ValueError, match="missing or damaged"):
        solve(memory="run")
