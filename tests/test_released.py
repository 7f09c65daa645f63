"""What the first release stored opens in every later one.

released/ is never written again. Commit 6b9612c made its run/ with `latentfuse run --config run.toml --output-dir run`,
in /tmp/released, from the tiny random model and weaver beside it.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest

from latentfuse import Engine
from latentfuse.cli import main
from latentfuse.methods import LatentEvolve

RESUME = ["run", "--config", "run.toml", "--output-dir", "run"]


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("released"), tmp_path, dirs_exist_ok=True)
    for results in tmp_path.glob("run/*/results.json"):
        results.write_text(results.read_text().replace("/tmp/released", str(tmp_path.resolve())))
    monkeypatch.chdir(tmp_path)


def records(method):
    return [json.loads(line) for line in Path("run", method, "samples.jsonl").read_bytes().splitlines()]


def test_it_is_reported_and_graded_again(capsys):
    stored = records("latentevolve")
    assert main(["report", "run"]) == main(["grade", "run"]) == 0
    shown = capsys.readouterr().out
    assert "Warning" not in shown
    assert "The reward of latentevolve is the model's judgement on the paper's criteria." in shown
    assert records("latentevolve") == stored
    assert Path("run/report.html").read_text("utf-8").count('"response"') == 3 * 7


def test_its_tables_have_the_new_columns_empty(capsys):
    assert main(["report", "run", "--format", "csv"]) == 0
    rows = [(it["n"], it["flops"], it["pass_at_k"]) for it in csv.DictReader(capsys.readouterr().out.splitlines())]
    assert rows == [("7", "", "")] * 3


def test_it_gains_questions(capsys):
    with open("questions.csv", "a") as file:
        file.write("What is 1 + 8?,9\n")
    stored = records("latentevolve")
    assert main([*RESUME, "--set", "placeholder=none", "significance=none"]) == 0
    *old, new = records("latentevolve")
    assert old == stored and new["flops"] > 0
    assert "compute is counted for 1 of its 8 answers" in capsys.readouterr().out


def test_it_resumes_to_the_same_answers_or_is_refused_by_a_setting_s_name(capsys):
    stored = {method: records(method) for method in ("cot", "ltpo", "latentevolve")}
    for method, kept in stored.items():
        Path("run", method, "samples.jsonl").write_text("".join(json.dumps(record) + "\n" for record in kept[:5]))
    # As it stood after its night, with the last wave still to come.
    manifest = Path("run/latentevolve/memory/memory.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"done": 5, "questions": 5, "archived": 5}))

    assert main(RESUME) == 2
    assert "placeholder was None and is now '_'" in capsys.readouterr().err
    assert main([*RESUME, "--set", "placeholder=none"]) == 2
    assert "significance was None and is now 2.0" in capsys.readouterr().err
    assert main([*RESUME, "--set", "placeholder=none", "significance=none"]) == 0
    for method, old in stored.items():
        for before, after in zip(old, records(method), strict=True):
            assert after["response"] == before["response"]
            assert after["trace"].get("rewards", []) == pytest.approx(before["trace"].get("rewards", []), rel=1e-4)


def test_a_run_under_former_defaults_is_found_and_keeps_them(capsys):
    """The first command stores what release 0.3.1 stored for the second."""
    command = ["run", "--model", "model", "--dataset", "questions.csv", "--limit", "2", "--max-new-tokens", "2"]
    command += ["--kv-tokens", "4096", "--method", "latentevolve,latentseek", "--set", "rounds=1", "night=false"]
    assert main([*command, "latent=state", "rollouts=8", "wave=25", "strictness=none"]) == 0
    [run] = Path("runs").iterdir()
    stored = {it.parent.name: json.loads(it.read_text())["method_settings"] for it in run.glob("*/results.json")}
    first = json.loads(Path("run/latentevolve/results.json").read_text())["method_settings"]
    assert stored["latentevolve"].keys() == {*first, "significance"} and "strictness" not in stored["latentseek"]

    assert main(command) == 0
    said = " ".join(capsys.readouterr().err.split())
    assert "keeps them: latent=state rollouts=8 wave=25." in said and "keeps them: strictness=None." in said
    assert "4 answers stored" in said and [*Path("runs").iterdir()] == [run]

    assert main([*command, "latent=shift", "--output-dir", str(run)]) == 2
    assert "latent was None and is now 'shift'" in capsys.readouterr().err
    assert main([*command, "--output-dir", "new"]) == 0
    assert "The reward of latentevolve is agreement among its rollouts" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("day", "answers"),
    [(True, [[139, 10, 106, 12], [56, 10, 106, 169]]), (False, [[73, 10, 106, 12], [10, 10, 10, 106]])],
)
def test_its_memory_and_weaver_give_the_answers_that_they_gave(day, answers):
    engine = Engine("model", "float32", "cpu", kv_tokens=4096)
    method = LatentEvolve(latent="state", latents=3, rounds=0, memory="run", frozen=True, day=day)
    assert [it.token_ids for it in engine.solve(["What is 2 + 2?", "Why?"], method, max_new_tokens=4)] == answers


def test_its_memory_is_described(capsys):
    assert main(["memory", "run"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["episodes"], found["weaver"], found["newest"][-1]["id"]) == (7, "weaver-00000005", "6")
