"""The manual's examples run, on a tiny model, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny

from latentfuse import cli
from latentfuse.evaluation.sources import BENCHMARKS, BUNDLED
from latentfuse.evaluation.tables import SUFFIXES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


@pages(lambda page: blocks(page, "python"))
def test_python_blocks_run_in_order(page, folder, tiny_checkpoint):
    names = {"__name__": __name__, "model": tiny.model()}
    for block in blocks(page, "python"):
        exec(re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", tiny_checkpoint, block), names)
    assert len(names) > 3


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
        if name in ("run", "solve", "check"):
            words += ["--model", tiny_checkpoint, "--device", "cpu", "--kv-tokens", "8192"]
        if name in ("run", "solve"):
            words += ["--max-new-tokens", "2"]
        if name == "run":
            dataset = given.get("dataset", "gsm8k")
            assert dataset in BENCHMARKS or dataset.endswith(SUFFIXES)
            words += ["--limit", "1"] + ([] if Path(dataset).exists() else ["--dataset", "many.jsonl"])
            words += ["--dry-run"] if given.keys() & {"workers", "ray_address"} else []
        if all(Path(it).exists() for it in given.get("folders", [given.get("folder", ".")])):
            assert cli.main([name, *words]) == 0, (words, capsys.readouterr().err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings], target
