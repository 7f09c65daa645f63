"""Stored answers are never printed as the result of another model, weaver, memory or piece of code."""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file

from latentfuse.cli import main
from latentfuse.evaluation.run import fingerprints
from latentfuse.evaluation.run.plan import Run
from latentfuse.evaluation.settings import DataSettings, EngineSettings, PromptSettings, RunSettings
from latentfuse.options import build_methods

COT = ("--method", "cot", "--limit", 1)
EVOLVE = ("--method", "latentevolve", "--limit", 2, "--set", "latents=2", "rounds=1", "threshold=0", "latent=state")


@pytest.fixture
def model(run, tmp_path):
    run.checkpoint = Path(shutil.copytree(run.checkpoint, tmp_path / "model"))
    return run.checkpoint


@pytest.fixture
def refusal(run, capsys):
    def refused(*words):
        before = {path: path.read_bytes() for path in run.folder.glob("*/*.json*")}
        capsys.readouterr()
        assert run(*words) == 2
        out, err = capsys.readouterr()
        assert not out and err.count("\n") == 1 and "--accept-changes" in err
        assert before == {path: path.read_bytes() for path in before}
        return err

    return refused


def flip_a_bit(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def enlarge(model):
    """Returns an offset that the sampled digest does not read."""
    weights = model / "model.safetensors"
    save_file(load_file(weights) | {"unused": torch.zeros(4 << 20)}, weights, {"format": "pt"})
    return weights.stat().st_size // 64 * 32 + 100_000


def as_0_3_1_left_it(run):
    """With no fingerprints."""
    for path in run.folder.glob("*/results.json"):
        results = json.loads(path.read_text())
        path.write_text(json.dumps({name: results[name] for name in results if name != "fingerprints"}))


def touch_later(path):
    os.utime(path, (time.time() + 5, time.time() + 5))


def test_one_bit_of_the_weights_with_the_file_s_time_put_back(run, model, refusal, capsys, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLED_SECONDS", 0)
    offset, weights = enlarge(model), model / "model.safetensors"
    assert run(*COT) == 0
    status = weights.stat()
    flip_a_bit(weights, offset)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "the checkpoint (model.safetensors differs)" in refusal(*COT)
    assert "model.safetensors differs" in refusal(*COT, "--dry-run")

    assert run(*COT, "--accept-changes") == run(*COT) == 0
    assert capsys.readouterr().out.count("cot has answers from before a change to the checkpoint") == 2
    flip_a_bit(weights, offset + 8)
    assert "model.safetensors differs" in refusal(*COT)


def test_a_bin_checkpoint_retrained_in_place(run, model, refusal):
    weights = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    torch.save(weights, model / "pytorch_model.bin")
    assert run(*COT) == 0
    torch.save({name: 2 * tensor for name, tensor in weights.items()}, model / "pytorch_model.bin")
    assert "pytorch_model.bin differs" in refusal(*COT)


def test_tokenizer_and_template_files(run, model, refusal):
    assert run(*COT) == 0
    (model / "additional_chat_templates").mkdir()
    names = ["tokenizer.model", "merges.txt", "vocab.json", "special_tokens_map.json", "chat_template.json"]
    for name in (*names, "additional_chat_templates/default.jinja"):
        (model / name).write_text("{}")
        assert f"{name} is new" in refusal(*COT)
        (model / name).unlink()
    (model / "chat_template.jinja").unlink()
    assert "chat_template.jinja is gone" in refusal(*COT)
    shutil.rmtree(model)
    assert "its folder is gone" in refusal(*COT)


def test_an_equal_checkpoint_resumes_and_an_untouched_one_is_not_read_again(run, model, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLED_SECONDS", 0)
    assert run(*COT) == 0
    shutil.copytree(model.rename(model.with_name("moved")), model, copy_function=shutil.copyfile)
    touch_later(model / "model.safetensors")
    for name in ("README.md", "optimizer.pt", "trainer_state.json", "training_args.bin"):
        (model / name).write_text("of no account")
    (run.folder / ".digests.json").write_text("[cut")
    assert run(*COT) == 0
    with monkeypatch.context() as patch:
        patch.setattr(fingerprints, "file_digest", None)
        assert run(*COT) == 0
    (run.folder / ".digests.json").unlink()
    (run.folder / ".digests.json").mkdir()  # which can be neither read nor replaced
    assert run(*COT) == 0


def test_a_method_added_after_a_change_is_not_compared_in_silence(run, model, capsys):
    offset = enlarge(model)
    assert run(*COT) == 0
    flip_a_bit(model / "model.safetensors", offset)
    assert run("--method", "placeholders", "--limit", 1) == 0
    assert "placeholders and cot ran with different versions of the model" in capsys.readouterr().out


@pytest.fixture
def publish(tiny_checkpoint, tmp_path, monkeypatch):
    """Puts a revision of some/model in an offline cache, as a download would."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def published(revision):
        repository = tmp_path / "hub/models--some--model"
        shutil.copytree(tiny_checkpoint, repository / "snapshots" / revision)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(revision)
        return repository / "refs/main"

    return published


@pytest.mark.parametrize("kind", ["checkpoint", "weaver"])
def test_a_hub_id_at_a_new_revision(run, publish, refusal, kind):
    words = (*COT, "--model", "some/model") if kind == "checkpoint" else (*EVOLVE, "period=2", "weaver=some/model")
    publish("a" * 40)
    assert run(*words) == run(*words) == 0
    reference = publish("b" * 40)
    assert f"the {kind} (revision was {'a' * 40} and is now {'b' * 40})" in refusal(*words)
    as_0_3_1_left_it(run)
    touch_later(reference)
    assert "revision is newer than the answers" in refusal(*words)


def test_a_revision_that_the_hub_has_and_the_cache_has_not(run, publish, refusal, monkeypatch):
    publish("a" * 40)
    assert run(*COT, "--model", "some/model") == 0
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda _: SimpleNamespace(commit_hash="b" * 40))
    assert f"is now {'b' * 40}" in refusal(*COT, "--model", "some/model")
    as_0_3_1_left_it(run)
    assert "revision is newer than the answers" in refusal(*COT, "--model", "some/model")


def test_a_local_weaver_counts_if_a_night_reads_it(run, tmp_path, refusal):
    weaver = shutil.copytree(run.checkpoint, tmp_path / "weaver")
    early, late = ((*EVOLVE, f"weaver={weaver}", f"period={n}", "--output-dir", tmp_path / str(n)) for n in (2, 3))
    assert run(*early) == run(*late) == 0
    flip_a_bit(weaver / "model.safetensors", 20_000)
    assert "the weaver (model.safetensors differs)" in refusal(*early)
    assert run(*late) == 0


def test_a_source_memory_made_again(run, tmp_path, refusal):
    source = tmp_path / "source"
    assert run(*EVOLVE, "--output-dir", source) == run(*EVOLVE, f"memory={source}", "frozen=true") == 0
    shutil.rmtree(source)
    assert run(*EVOLVE, "--output-dir", source, "--range", "4:") == 0
    assert "the source memory (episodes-00000000.safetensors differs)" in refusal(
        *EVOLVE, f"memory={source}", "frozen=true"
    )


CODE = {
    "lab/__init__.py": "",
    "lab/method.py": "from .deep import base\nclass Mine(base.Base): pass\n",
    "lab/deep/base.py": "import numpy\nfrom latentfuse.methods import CoT as Base\ndef later():\n    import lab_lazy\n",
    "lab_lazy.py": "import importlib\nimportlib.import_module('lab_named')\n",
    "lab_named.py": "raise SystemExit('never imported')\n",
    "lab_rewards.py": "from functools import partial\nfrom lab_maths import scaled\n"
    "half, twice = partial(scaled, 0.5), partial(scaled, 2)\ndef judge(question, answer):\n    return 1\n",
    "lab_maths.py": "def scaled(factor, scores):\n    return factor * scores.confidence\n",
    "lab_unused.py": "",
}


@pytest.fixture
def code(run, tmp_path, monkeypatch):
    for name, text in CODE.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.partition(".")[0].partition("_")[0] == "lab"]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("words", "modules"),
    [
        (("--method", "lab.method:Mine"), {"lab", "lab.method", "lab.deep.base", "lab_lazy", "lab_named"}),
        (("--method", "ltpo", "--set", "steps=1", "reward=lab_rewards:half"), {"lab_rewards", "lab_maths"}),
        (("--method", "latentseek", "--set", "judge=lab_rewards:judge"), {"lab_rewards", "lab_maths"}),
    ],
)
def test_own_code_and_what_it_imports(run, code, refusal, words, modules):
    assert run(*words, "--limit", 1) == 0
    for name, text in CODE.items():
        module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        (code / name).write_text(text + "LIMIT = 2\n")
        if module in modules:
            assert f"your code ({module} differs)" in refusal(*words, "--limit", 1)
            (code / name).write_text(text)
    assert run(*words, "--limit", 1) == 0


def test_two_functions_with_no_name_of_their_own(run, code, refusal):
    words = ("--method", "ltpo", "--limit", 1, "--set", "steps=1")
    assert run(*words, "reward=lab_rewards:half") == 0
    assert "was lab_rewards:half and is now lab_rewards:twice" in refusal(*words, "reward=lab_rewards:twice")


def test_a_folder_with_no_fingerprints_goes_by_file_times_and_then_gains_them(run, model, code, refusal):
    words, offset, weights = ("--method", "lab.method:Mine", "--limit", 1), enlarge(model), model / "model.safetensors"
    assert run(*words) == 0
    as_0_3_1_left_it(run)
    samples = run.folder / "lab.method.Mine/samples.jsonl"
    for path in [samples, *model.iterdir(), *code.rglob("*.py")]:
        os.utime(path, (1000, 1000))
    (model / "tokenizer.json").touch()  # the sampled digest vouches for all of it
    for path in (weights, code / "lab_lazy.py"):
        os.utime(path, (2000, 2000))
        assert main(["grade", str(run.folder)]) == 0  # which rewrites the records, and must not make them look new
        assert f"({path.name.removesuffix('.py')} is newer than the answers)" in refusal(*words)
        os.utime(path, (1000, 1000))
    assert run(*words) == 0
    flip_a_bit(weights, offset)
    os.utime(weights, (1000, 1000))
    assert "model.safetensors differs" in refusal(*words)


def test_default_folders_keep_the_names_that_0_3_1_gave_them():
    def name(methods):
        settings = (DataSettings(), PromptSettings(), EngineSettings(), RunSettings(accept_changes=True))
        return Run(build_methods(methods, [], former=True), *settings).directory.name

    assert name("cot,ltpo") == "word-problems-SmolLM2-360M-Instruct-ca8d22"
    assert name("latentseek,latentevolve") == "word-problems-SmolLM2-360M-Instruct-59d51d"
