import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from math import comb
from pathlib import Path

import pytest

from latentfuse.cli import main
from latentfuse.evaluation.report.charts import charts
from latentfuse.evaluation.report.comparison import Report
from latentfuse.evaluation.report.intervals import paired, wilson
from latentfuse.evaluation.run.folder import locked

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- [bold]a[/red] {{ 1 + 1 }} \u2028 é"


def store(folder, method, verdicts, settings=None, concurrency=None, text="Question", traces=None):
    """Writes format 1 by hand: what a release wrote must open in every later one."""
    folder.mkdir(parents=True)
    results = {
        "format_version": 1,
        "method": method,
        "question_count": len(verdicts),
        "method_settings": {},
        "settings": {"model": "tiny", "max_new_tokens": 512, "seed": 0} | (settings or {}),
        "data": {"dataset": "quiz.csv"},
        "execution": {"concurrency": concurrency, "workers": 1},
        "hardware": {"device": "cpu"},
        "versions": {"latentfuse": "0.1.0"},
        "startup_seconds": {"load": 9.0},
        "resumed_at": 0,
        "earlier_attempts": [],
    }
    (folder / "results.json").write_text(json.dumps(results))
    with open(folder / "samples.jsonl", "w") as file:
        for index, verdict in enumerate(verdicts):
            answer = "1" if verdict else "2"
            record = {"id": str(index), "index": index, "question": f"{text} {index}", "choices": [], "gold": "1"}
            record |= {"tolerance": 0.0, "answer": answer, "correct": bool(verdict), "status": "answered"}
            record |= {"response": f"{text} \\boxed{{{answer}}}", "finish_reason": "stop", "output_tokens": 10}
            record |= {"generated_tokens": 30, "seconds": index + 1.0, "phases": {"method": 1.0, "decode": index}}
            print(json.dumps(record | {"trace": traces[index] if traces else {}, "elapsed": 0.5}), file=file)


def rows(report):
    return {section.title: section.rows for section in report.sections()}


def test_the_accuracy_says_where_many_answers_were_cut_off(tmp_path):
    for method, count in (("cot", 1), ("ltpo", 3)):
        store(tmp_path / method, method, [0] * 10)
        samples = tmp_path / method / "samples.jsonl"
        samples.write_text(samples.read_text().replace('"answered"', '"truncated"', count))
    assert "were cut off: 3 of 10 in ltpo. " in Report([tmp_path]).sections()[0].caption


def test_wilson_interval_solves_the_score_test():
    for right, count in ((81, 263), (0, 20), (29, 29)):
        for end in set(wilson(right / count, count)) - {0.0, 1.0}:
            assert (right / count - end) ** 2 == pytest.approx(1.959964**2 * end * (1 - end) / count)


@pytest.mark.parametrize(
    ("count", "fixes", "breaks"), [(8, 0.1, 0.1), (30, 0.2, 0.05), (60, 0.02, 0.01), (60, 0.3, 0.3)]
)
def test_paired_interval_covers_the_true_difference(count, fixes, breaks):
    coverage = 0
    for fixed in range(count + 1):
        for broken in range(count - fixed + 1):
            same = count - fixed - broken
            low, high = paired([1] * fixed + [-1] * broken + [0] * same)
            ways = comb(count, fixed) * comb(count - fixed, broken)
            coverage += (
                (low <= fixes - breaks <= high) * ways * fixes**fixed * breaks**broken * (1 - fixes - breaks) ** same
            )
    assert coverage > 0.94
    low, high = paired([1] * 20 + [0] * 80)
    assert 0.1 < low < 0.2 < high < 0.3


def test_figures(tmp_path):
    store(tmp_path / "best", "best", [1, 0, 1, 1, 0], concurrency=1)
    store(tmp_path / "cot", "cot", [1, 1, 0, 0, 0], concurrency=1)
    report = Report([tmp_path])
    cot, best = rows(report)["Accuracy"]
    assert cot == {"method": "cot", "n": "5", "accuracy": "40.0 [11.8, 76.9]"}
    assert (best["difference from cot"], best["fixed"], best["broken"]) == ("+20.0 [-47.4, +76.0]", "2", "1")
    assert list(rows(report)["Speed"][0].values()) == ["cot", "alone", "3.00", "4.80", "120", "60.0", "2.50"]
    assert rows(report)["Answers"][0]["discarded tokens"] == "20"
    assert rows(report)["Time by phase"][0] == {"method": "cot", "own code": "1.000", "decode": "2.000"}
    assert not list(report.warnings())


def test_seeds_give_a_mean_and_a_spread_and_no_narrower_interval(tmp_path):
    store(tmp_path / "ltpo", "ltpo", [1, 0, 0, 0])
    store(tmp_path / "ltpo/seed-1", "ltpo", [1, 1, 1, 0], {"seed": 1})
    [summary] = Report([tmp_path]).summaries.values()
    assert (summary["accuracy"], summary["accuracy_interval"]) == (0.5, wilson(0.5, 4))
    assert summary["seed_deviation"] == pytest.approx(0.125**0.5)


def test_unlike_and_unfinished_runs_are_flagged_and_paired_on_shared_questions(tmp_path):
    store(tmp_path / "a/cot", "cot", [0, 1, 1])
    store(tmp_path / "b/ltpo", "ltpo", [1, 1, 0], {"max_new_tokens": 64}, concurrency=1)
    store(tmp_path / "c/ltpo", "ltpo", [1, 1, 0], text="Another")
    samples = tmp_path / "b/ltpo/samples.jsonl"
    samples.write_bytes(samples.read_bytes()[:-30])
    report = Report([tmp_path / name for name in "abc"])
    warnings = "\n".join(report.warnings())
    assert "max_new_tokens is 64, not 512; concurrency is 1, not None" in warnings
    assert "incomplete: 2 of 3" in warnings
    _, partial, other = rows(report)["Accuracy"]
    assert (partial["fixed"], partial["broken"], partial["difference from cot"][:5]) == ("1", "0", "+50.0")
    assert "fixed" not in other
    assert [row["latency"] for row in rows(report)["Speed"]] == ["batched", "alone", "batched"]


def test_differences_from_a_control(tmp_path, capsys):
    store(tmp_path / "cot", "cot", [0, 0, 0, 1])
    store(tmp_path / "ltpo", "ltpo", [1, 1, 1, 1])
    store(tmp_path / "placeholders", "placeholders", [1, 1, 1, 0])
    control, cot, ltpo = rows(Report([tmp_path], "placeholders"))["Accuracy"]
    assert list(control) == ["method", "n", "accuracy"]
    assert (cot["difference from placeholders"][:5], cot["fixed"], cot["broken"]) == ("-50.0", "1", "3")
    assert (ltpo["difference from placeholders"][:5], ltpo["fixed"], ltpo["broken"]) == ("+25.0", "1", "0")
    assert main(["report", str(tmp_path), "--baseline", "placeholder"]) == 2
    assert "did you mean placeholders?" in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()
    assert main(["report", str(tmp_path), "--baseline", "placeholders"]) == 0
    assert "difference from placeholders" in (tmp_path / "report.html").read_text("utf-8")


def test_a_later_folders_baseline_is_paired_with_the_first(tmp_path):
    store(tmp_path / "a/m", "m", [0, 0, 0, 1])
    store(tmp_path / "b/m", "m", [1, 1, 0, 1])
    store(tmp_path / "b/other", "other", [1, 0, 0, 1])
    table = rows(Report([tmp_path / "a", tmp_path / "b"], "m"))["Accuracy"]
    assert [row.get("difference from m", "")[:5] for row in table] == ["", "+50.0", "-25.0"]


def test_charts_of_rewards_and_cycles(tmp_path):
    traces = [{"rewards": [1, 2, 5], "cycle": 0}, {"rewards": [3], "cycle": 1}, {"rewards": "mine", "cycle": 1}]
    store(tmp_path / "m", "m", [1, 1, 0], traces=traces)
    _, rewards, cycles = charts(Report([tmp_path]))
    assert rewards.series == {"m": [(1, 2.0), (2, 2.5), (3, 4.0)]}
    assert cycles.series["accuracy"] == [(0, 1), (1, 0.5)]
    assert cycles.series["last reward"] == [(0, 5), (1, 3)]


def test_a_cycle_stands_beside_cot_on_its_own_questions(tmp_path):
    traces = [{"rewards": [0.5, 1], "cycle": 1}, {"rewards": [0.25], "cycle": 1}, {"cycle": 2}, {"cycle": 2}]
    store(tmp_path / "m", "m", [1, 0, 1, 1], traces=traces)
    store(tmp_path / "cot", "cot", [1, 1, 0])
    first, second = rows(Report([tmp_path]))["By cycle"]
    assert list(first.values()) == ["m", "1", "2", "0.375", "0.625", "50.0", "100.0"]
    assert second == {"method": "m", "cycle": "2", "n": "2", "accuracy": "100.0"}  # cot lacks one of these


def test_undone_rounds_are_counted_and_show_no_gain(tmp_path, capsys):
    """The first two traces are as 0.3.1 wrote them."""
    traces = [{"rewards": [0.25, 0.5, 1], "undone": True}, {"rewards": [0.5, 0.75], "undone": False}]
    traces += [{"rewards": [0.75, 1], "undone": True, "start_reward": 0.75, "kept_reward": 0.75}]
    cycles = [trace | {"cycle": cycle} for trace, cycle in zip(traces, (1, 2, 1), strict=True)]
    store(tmp_path / "latentevolve", "latentevolve", [1, 1, 0], traces=cycles)
    report = Report([tmp_path])
    assert list(rows(report)["Rewards"][0].values()) == ["latentevolve", "3", "0.500", "0.583", "+0.083", "2"]
    by_cycle = [(row["first reward"], row["last reward"], row["undone"]) for row in rows(report)["By cycle"]]
    assert by_cycle == [("0.500", "0.500", "2"), ("0.500", "0.750", "0")]
    _, steps, progress = charts(report)
    assert [reward for _, reward in steps.series["latentevolve"]] == pytest.approx([1.5 / 3, 1.75 / 3, 1.75 / 3])
    assert progress.series["last reward"] == [(1, 0.5), (2, 0.75)]
    assert main(["report", str(tmp_path)]) == main(["grade", str(tmp_path)]) == 0
    assert "undone" in capsys.readouterr().out and "<th>undone</th>" in (tmp_path / "report.html").read_text("utf-8")
    summary = json.loads((tmp_path / "latentevolve/results.json").read_text())["summary"]
    assert (summary["start_reward"], summary["kept_reward"], summary["undone"]) == (0.5, pytest.approx(1.75 / 3), 2)


def test_the_noisy_rewards_of_ltpo_are_never_shown_as_a_gain(tmp_path):
    store(tmp_path / "old/ltpo", "ltpo", [1], traces=[{"rewards": [1, 2, 5]}])
    store(tmp_path / "new/ltpo", "ltpo", [1], traces=[{"rewards": [1, 2, 5], "start_reward": 6, "kept_reward": 6}])
    old, new = Report([tmp_path / "old"]), Report([tmp_path / "new"])
    assert "Rewards" not in rows(old)
    assert list(rows(new)["Rewards"][0].values()) == ["ltpo", "1", "6.000", "6.000", "+0.000"]
    assert [chart.title for report in (old, new) for chart in charts(report)] == ["Accuracy against latency"] * 2


@pytest.mark.parametrize("judge", [None, "mine:score"])
def test_stopping_at_agreement_is_never_shown_as_a_gain(tmp_path, judge):
    trace = {"rewards": [0.25, 0.75], "start_reward": 0.25, "kept_reward": 0.75, "cycle": 1}
    store(tmp_path / "latentevolve", "latentevolve", [1], traces=[trace])
    path = tmp_path / "latentevolve/results.json"
    settings = {"latent": "shift", "weaver": "tiny", "neighbours": 7, "judge": judge, "criteria": None}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"method_settings": settings}))
    report = Report([tmp_path])
    [cycle], titles = rows(report)["By cycle"], [chart.title for chart in charts(report)]
    assert cycle["first reward"] == "0.250"
    shown = ["Rewards" in rows(report), "last reward" in cycle, "Reward by step: latentevolve" in titles]
    assert shown == [judge is not None] * 3


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def page(tmp_path, capsys):
    store(tmp_path / "cot", "cot", [1, 0] * 15, {"model": MARKUP}, text=MARKUP)
    store(tmp_path / "other", MARKUP, [1, 1] * 15, {"system": MARKUP}, text=MARKUP)
    assert main(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count("[bold]a[/red]") >= 6
    return tmp_path / "report.html"


def test_the_page_is_self_contained_and_text_stays_text(page):
    parsed = Page(page.read_text("utf-8"))
    assert parsed.tags.count("script") == 2
    assert not {"src", "href", "onerror"} & parsed.attributes
    assert f"tiny: {MARKUP}" in parsed.texts


def browse(page):
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={page.with_name('profile')}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(["chromium", *flags, "--dump-dom", page.as_uri()], capture_output=True, check=True).stdout
    return Page(dom.decode())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(page):
    parsed = browse(page)
    assert parsed.tags.count("article") == 25
    assert {"1 to 25 of 30", f"{MARKUP} 0", f"{MARKUP} \\boxed{{2}}"} <= set(parsed.texts)
    assert "img" not in parsed.tags


def test_grade_corrects_a_stored_run(tmp_path, capsys):
    store(tmp_path / "cot", "cot", [1, 0, 0, 0])
    samples = tmp_path / "cot/samples.jsonl"
    samples.write_text(samples.read_text().replace("boxed{2}", "boxed{1.0}", 1))
    with locked(tmp_path):
        assert main(["grade", str(tmp_path)]) == main(["grade", str(tmp_path / "cot")]) == 2
    assert main(["grade", str(tmp_path)]) == 0
    assert "1 of the grades changed" in capsys.readouterr().out
    assert [json.loads(line)["correct"] for line in samples.read_text().splitlines()] == [True, True, False, False]
    assert json.loads((tmp_path / "cot/results.json").read_text())["summary"]["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("results.json", '"format_version": 1', '"format_version": 2', "has format 2"),
        ("results.json", "{", "", "missing or damaged"),
        ("results.json", '"hardware"', '"machine"', "lacks hardware"),
        ("samples.jsonl", '{"id": "1"', "", "line 2 is not a record"),
        ("samples.jsonl", '"gold"', '"key"', "line 1 is not a record"),
    ],
)
def test_a_damaged_or_newer_folder_is_named_and_left_alone(tmp_path, capsys, file, old, new, message):
    store(tmp_path / "cot", "cot", [1, 0, 0])
    path = Path(tmp_path, "cot", file)
    path.write_text(damaged := path.read_text().replace(old, new, 1))
    assert main(["grade", str(tmp_path)]) == 2
    assert re.search(f"{file}.*{message}", capsys.readouterr().err)
    assert path.read_text() == damaged
