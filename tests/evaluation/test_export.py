"""Compute, samples and groups in reports, and the tables and figures that they export."""

import csv
import io
import json
import os
import shutil
import subprocess
from itertools import combinations, permutations
from statistics import fmean
from xml.etree import ElementTree

import pytest
from evaluation.test_report import MARKUP, Page, browse, rows, store
from markdown_it import MarkdownIt

from latentfuse.answers import vote
from latentfuse.cli import main
from latentfuse.evaluation.report.charts import charts
from latentfuse.evaluation.report.comparison import Report
from latentfuse.evaluation.report.intervals import wilson
from latentfuse.evaluation.report.samples import Curve

TEXTS = ["=1+1", "-2+3", "@SUM(A1)", "a;=b", r"\input{x} 5% $x_1^2$ #&~", "[1] *a* | <b>c</b> [d](e) `f`", "two\nlines"]


def extend(folder, fields, dataset=None):
    """Adds the fields that 0.4.0 writes: `fields(index)` to each record."""
    path = folder / "samples.jsonl"
    records = map(json.loads, path.read_text().splitlines())
    path.write_text("".join(json.dumps(record | fields(record["index"])) + "\n" for record in records))
    if dataset:
        (folder / "results.json").write_text((folder / "results.json").read_text().replace("quiz.csv", dataset))


def counts(gigaflops):
    return {"forward_positions": 9, "backward_positions": 2, "engine_positions": 12, "flops": int(gigaflops * 1e9)}


def sampled(answers):
    """The gold is 1. The prompt costs 1 GFLOP, and a sample 2."""
    texts = ["" if it == "-" else f"\\boxed{{{it}}}" for it in answers]
    groups = [None if it == "-" else answers.index(it) for it in answers]
    samples = [
        {
            "response": text,
            "finish_reason": "stop",
            "answer": it,
            "correct": it == "1",
            "vote": group,
            "flops": 2 * 10**9,
        }
        for text, it, group in zip(texts, answers, groups, strict=True)
    ]
    return counts(1 + 2 * len(answers)) | {"samples": samples}


def printed(capsys, *words):
    assert main(["report", *map(str, words)]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("answers", ["12213", "1-22-", "11123"])
def test_pass_and_majority_are_unbiased(answers):
    """Over every order of the samples, they are the means over every choice of k, voted on as the method does."""

    def is_right(chosen):
        return chosen[vote(["" if it == "-" else f"\\boxed{{{it}}}" for it in chosen]).result().winner] == "1"

    curves = [Curve.of(sampled(order)) for order in permutations(answers)]
    for k in range(1, 6):
        assert curves[0].passes[k] == pytest.approx(fmean("1" in it for it in combinations(answers, k)))
        assert fmean(it.majorities[k] for it in curves) == pytest.approx(fmean(map(is_right, permutations(answers, k))))


@pytest.fixture
def study(tmp_path):
    store(tmp_path / "self-consistency", "self-consistency", [1, 1])
    extend(tmp_path / "self-consistency", lambda at: sampled(["1112", "1212"][at]))
    for name, verdicts, cost in (("cot", [0, 1], 2), ("ltpo", [1, 1], 8), ("dear", [1, 0], 20)):
        store(tmp_path / name, name, verdicts)
        extend(tmp_path / name, lambda _, cost=cost: counts(cost))
    return tmp_path


def test_each_method_stands_beside_self_consistency_at_its_own_compute(study):
    report = Report([study])
    cot, dear, ltpo = rows(report)["At equal compute"]
    # One sample is right in (3/4 + 2/4) / 2 of cases, three in (1 + 2/4) / 2, and all four in both questions.
    assert (cot["samples"], cot["self-consistency"], cot["difference"][:5]) == ("1.0", "62.5", "-12.5")
    assert (ltpo["samples"], ltpo["self-consistency"], ltpo["difference"][:5]) == ("3.5", "87.5", "+12.5")
    assert (dear["self-consistency"], "difference" in dear) == ("needs samples=10", False)
    table = [list(row.values())[1:] for row in rows(report)["Samples"]]
    assert table == [["1", "62.5", "62.5", "3.00"], ["2", "91.7", "62.5", "5.00"], ["4", "100.0", "100.0", "9.00"]]
    series = next(charts(report)).series
    assert series["self-consistency, maj@k"] == [(3, 62.5), (5, 62.5), (7, 75), (9, 100)]
    assert series["ltpo"][0][:2] == (8, 100)


def test_grade_grades_and_groups_the_samples_again(study):
    record = sampled("1232")
    record["samples"][2]["response"] = r"\boxed{1.0}"
    extend(study / "self-consistency", lambda _: record)
    assert main(["grade", str(study)]) == 0
    samples = json.loads((study / "self-consistency/samples.jsonl").read_text().splitlines()[0])["samples"]
    assert [(it["correct"], it["vote"]) for it in samples] == [(True, 0), (False, 1), (True, 0), (False, 1)]


def test_csv_has_each_method_by_benchmark_subject_and_level(tmp_path, capsys):
    for name, dataset in (("a", "gsm8k/test.jsonl"), ("b", "math500")):
        for method, verdicts in (("cot", [0, 0, 1, 1]), ("ltpo", [1, 0, 1, 1])):
            store(folder := tmp_path / name / method, method, verdicts, text=name)
            new = name == "b"  # the other is as 0.3.1 wrote it
            extend(folder, lambda at, new=new: counts(3) | {"level": str(10 - at // 2)} if new else {}, dataset)
    table = list(csv.DictReader(io.StringIO(printed(capsys, tmp_path, "--format", "csv"))))
    assert [
        [row[it] for it in ("benchmark", "level", "n", "accuracy", "difference", "flops")]
        for row in table
        if row["method"] == "ltpo"
    ] == [
        ["gsm8k-test", "", "4", "75.0", "25.0", ""],
        ["math500", "", "4", "75.0", "25.0", "3000000000.0"],
        ["math500", "9", "2", "100.0", "0.0", ""],
        ["math500", "10", "2", "50.0", "50.0", ""],
    ]
    assert float(table[0]["accuracy_low"]) == pytest.approx(100 * wilson(0.5, 4)[0], abs=1e-3)
    markdown = printed(capsys, tmp_path, "--format", "markdown")
    assert (
        "| method | gsm8k-test | math500 |" in markdown
        and "| ltpo | 75.0 [30.1, 95.4] | 75.0 [30.1, 95.4] |" in markdown
    )
    assert not (tmp_path / "report.html").exists()


@pytest.fixture
def awkward(tmp_path):
    store(tmp_path / "cot", "cot", [1] * len(TEXTS))
    store(tmp_path / "other", TEXTS[4], [0] * len(TEXTS))
    for name in ("cot", "other"):
        extend(tmp_path / name, lambda at: counts(1) | {"subject": TEXTS[at]}, "=cmd.csv")
    return tmp_path


def test_no_csv_cell_is_a_formula(awkward, capsys):
    table = list(csv.DictReader(io.StringIO(printed(capsys, awkward, "--format", "csv"))))
    assert {row["subject"] for row in table} == {"", "'=1+1", "'-2+3", "'@SUM(A1)", "a;'=b", *TEXTS[4:6], "two lines"}
    assert (table[-1]["benchmark"], table[-1]["difference"]) == ("'=cmd", "-100.0")


def test_markdown_renders_as_the_text_that_it_was_given(awkward, capsys):
    page = Page(MarkdownIt().enable("table").render(printed(capsys, awkward, "--format", "markdown")))
    assert {text.replace("\n", " ") for text in TEXTS} <= set(page.texts)
    assert set(page.tags) == {"h3", "p", "table", "thead", "tbody", "tr", "th", "td"}


def test_latex_holds_no_command_of_a_user_s(awkward, capsys):
    latex = printed(capsys, awkward, "--format", "latex")
    assert r"\textbackslash{}input\{x\} 5\% \$x\_1\textasciicircum{}2\$ \#\&\textasciitilde{} &" in latex
    assert r"\input" not in latex and "\n[" not in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles(awkward, capsys):
    body = printed(capsys, awkward, "--format", "latex")
    (awkward / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=awkward, capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout


def test_figures_are_saved_with_their_labels_as_text(awkward, capsys):
    printed(capsys, awkward, "--format", "csv", "--figures", awkward / "figures")
    names = [f"accuracy-against-{x}.{kind}" for x in ("compute", "latency") for kind in ("pdf", "svg")]
    assert sorted(os.listdir(awkward / "figures")) == names
    assert (awkward / "figures" / names[0]).read_bytes().startswith(b"%PDF")
    assert TEXTS[4] in ElementTree.parse(awkward / "figures" / names[1]).getroot().itertext()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_shows_traces_and_latents_and_lists_what_a_method_fixed(study, capsys):
    latents = {"inputs": {"shape": [1, 64], "nearest": [[["<img>", 0.5]]], "lens": [[[" a\n", 0.25]]]}}
    extend(study / "ltpo", lambda _: {"trace": {"note": MARKUP, "reward": float("nan")}, "latents": latents})
    printed(capsys, study)
    page = study / "report.html"
    whole = page.read_text("utf-8")
    for choice, shown in (("broken 1", "Question 1"), ("fixed 2", "Question 0")):
        page.write_text(whole.replace(f'value="{choice}"', f'value="{choice}" selected'), "utf-8")
        parsed = browse(page)
        assert [text for text in parsed.texts if text in ("Question 0", "Question 1")] == [shown]
    assert {"<img>", " a\\n", "NaN", json.dumps(MARKUP, ensure_ascii=False), "4 samples"} <= set(parsed.texts)
    assert "img" not in parsed.tags
