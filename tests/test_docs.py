"""The manual's examples run, on a tiny model, its links lead somewhere, and it leaves out no public name."""

import json
import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import tiny
import torch
from methods.test_ltpo import Naive
from transformers import AutoModelForCausalLM

from latentfuse import Question, cli
from latentfuse.evaluation.data.sources import BENCHMARKS, BUNDLED
from latentfuse.evaluation.data.tables import SUFFIXES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    """The words after each `latentfuse` in the page's shell blocks."""
    for line in "".join(blocks(page, "(?:sh|bash|shell)")).replace("\\\n", " ").splitlines():
        for command in re.split(r" (?:&&|\|) ", line.partition(" # ")[0]):
            if found := re.search(r"(?:^|\s)latentfuse (.*)", command):
                yield shlex.split(found[1], comments=True)


def pages(has):
    return pytest.mark.parametrize("page", [page for page in PAGES if list(has(page))], ids=lambda page: page.name)


@pytest.fixture
def folder(page, tmp_path, monkeypatch):
    """The working directory, with each block that the page introduces as `name.ext`: saved under that name."""
    for name, content in re.findall(r"`([\w-]+\.\w+)`:\n\n```\w+\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        (tmp_path / name).write_text(content, "utf-8")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def check_readme(left, reference):
    naive = Naive(Question("What is 6 times 8?"))
    assert left.solution.trace["start_reward"] == pytest.approx(naive.reward(naive.start), abs=1e-4)
    assert len(left.solution.trace["rewards"]) == 10


def check_api(left, reference):
    prompt = tiny.embed(reference, tiny.tokenizer().encode("The capital of France is"))
    assert left.output.token_ids == tiny.greedy(reference, torch.cat([prompt, left.best.cpu()]), 8)


def check_accelerate(left, reference):
    assert torch.equal(left.best, left.candidates[torch.stack(left.rewards).argmax()])
    assert left.output.token_ids == tiny.greedy(reference, torch.cat([left.prompt, left.best]), 8)


def check_writing_methods(left, reference):
    inputs = tiny.embed(reference, left.engine.chat.ask(Question("What is 12 times 7?")))
    for _ in range(4):
        inputs = torch.cat([inputs, tiny.forward(reference, inputs)[1][-1:]])
    assert left.solution.token_ids == tiny.greedy(reference, inputs, 8)
    latents = left.latents.detach().cpu().requires_grad_()
    inputs = torch.cat([tiny.embed(reference, left.context.token_ids()), latents[0]])
    tiny.forward(reference, inputs)[0][-1].log_softmax(0).max().backward()
    assert tiny.error(left.gradients, latents.grad) < 1e-4


def check_files(left, reference):
    assert [(it.text, it.gold) for it in left.questions] == [("What is 2 + 2?", "4")]


def check_latentevolve(left, reference):
    assert json.loads(Path("my-memory/memory.json").read_text())["done"] == left.learning.done == 2


def check_profiling(left, reference):
    assert {"score", "generate"} <= {it["name"] for it in json.loads(Path("timeline.json").read_text())["traceEvents"]}


def check_taps(left, reference):
    reference.model.layers[1].register_forward_hook(lambda module, inputs, output: output + left.direction.cpu())
    assert left.output.token_ids == tiny.greedy(reference, tiny.tokenizer().encode("Today was"), 8)


def check_latents(left, reference):
    assert torch.equal(left.latents["start"], tiny.embed(reference, left.engine.chat.encode("_") * 8))


def check_drafters(left, reference):
    assert left.output.token_ids == tiny.greedy(reference, tiny.tokenizer().encode("The three largest planets are"), 32)


def check_int8(left, reference):
    assert left.engine.describe()["quantize"] == "int8" and len(left.output.token_ids) == 8


# What each page's examples must leave behind.
RESULTS = {
    "README.md": check_readme,
    "api.md": check_api,
    "accelerate.md": check_accelerate,
    "writing-methods.md": check_writing_methods,
    "latentevolve.md": check_latentevolve,
    "profiling.md": check_profiling,
    "drafters.md": check_drafters,
    "int8.md": check_int8,
    "taps.md": check_taps,
    "files.md": check_files,
    "latents.md": check_latents,
}


@pages(lambda page: blocks(page, "python"))
def test_python_blocks_run_in_order(page, folder, tiny_checkpoint):
    names = {"__name__": __name__, "model": tiny.model()}
    for block in blocks(page, "python"):
        exec(re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", tiny_checkpoint, block), names)
    RESULTS[page.name](SimpleNamespace(**names), AutoModelForCausalLM.from_pretrained(tiny_checkpoint))


@pytest.mark.weights
def test_the_readme_s_example_runs_as_written(capsys):
    exec(blocks(PAGES[0], "python")[0], {})
    assert capsys.readouterr().out


@pages(commands)
def test_commands_run_in_order(page, folder, tiny_checkpoint, capsys):
    """Later options win: the model and the questions become tiny, and a run on a cluster is a dry one."""
    Path("many.jsonl").write_text(BUNDLED.read_text("utf-8") * 200, "utf-8")
    for name, *words in commands(page):
        given = vars(cli._parsers()[1][name].parse(words))
        if "ray_address" in given and not find_spec("ray"):
            continue
        if name in ("run", "sweep", "solve", "check"):
            words += ["--model", tiny_checkpoint, "--device", "cpu", "--kv-tokens", "8192"]
        if given.get("drafter"):
            words += ["--drafter", tiny_checkpoint]
        if name in ("run", "sweep", "solve"):
            words += ["--max-new-tokens", "2"]
        if name == "sweep" and given.get("dataset"):
            words += ["--dataset", "many.jsonl", "--limit", "2", "--dev", "1"]
        if name == "run":
            dataset = given.get("dataset", "gsm8k")
            assert dataset in BENCHMARKS or dataset.endswith(SUFFIXES)
            words += ["--limit", "1"] + ([] if Path(dataset).exists() else ["--dataset", "many.jsonl"])
            words += ["--dry-run"] if given.keys() & {"workers", "ray_address"} else []
        assert cli.main([name, *words]) == 0, (words, capsys.readouterr().err)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for example in re.findall(r"examples/\w+\.py", page.read_text("utf-8")):
        assert (ROOT / example).exists()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings], target


def test_the_contents_and_the_site_list_every_page():
    names = {str(page.relative_to(ROOT / "docs")) for page in PAGES[1:]}
    for listing in ("docs/index.md", "zensical.toml"):
        assert {"index.md", *re.findall(r"[\w/-]+\.md", (ROOT / listing).read_text("utf-8"))} == names


@pytest.mark.parametrize("package", ["latentfuse", "latentfuse.methods", "latentfuse.evaluation"])
def test_every_public_name_is_in_the_reference_with_a_docstring(package):
    listed = re.findall(r"^::: (.*)", "".join(page.read_text("utf-8") for page in PAGES), re.MULTILINE)
    for name in resolve_name(package).__all__:
        if callable(found := resolve_name(f"{package}:{name}")):
            assert f"{package}.{name}" in listed
            assert found.__doc__ and not found.__doc__.startswith(f"{name}(")  # a dataclass makes up one of that form
