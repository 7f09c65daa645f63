"""The programs in examples/, run on a tiny checkpoint."""

import json
import math
import re
import runpy
from pathlib import Path

import pytest
import tiny

from latentfuse.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tiny_checkpoint, monkeypatch, capsys):
    def output_of(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, tiny_checkpoint, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return output_of


def test_the_script_prints_the_same_without_its_one_line(run, monkeypatch):
    fast, usage = run("accelerate_a_script.py").rsplit("Acceleration(", 1)
    assert usage.startswith("calls=11, fallbacks={}")
    monkeypatch.setattr("latentfuse.acceleration.accelerate", lambda it: vars(it).update(acceleration="") or it)
    assert run("accelerate_a_script.py") == fast + "\n"


def test_the_harness_scores_the_manuals_task_alike(run, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    manual = (ROOT / "docs" / "accelerate.md").read_text("utf-8")
    for name, content in re.findall(r"`(sums\.\w+)`:\n\n```\w+\n(.*?)```", manual, re.DOTALL):
        (tmp_path / name).write_text(content, "utf-8")
    monkeypatch.chdir(tmp_path)
    plain, fast, usage = run("harness.py", "sums.yaml").splitlines()[-3:]
    assert "exact_match" in plain and plain.partition("{")[2] == fast.partition("{")[2]
    assert usage.startswith("Acceleration(calls=2, fallbacks={}")


def reward_traces(output):
    traces = [json.loads(it) for it in re.findall(r"\{'rewards': (\[.*?\])", output)]
    assert [len(it) for it in traces] == [4, 4]
    return traces


def test_hill_climbing_gains_and_never_steps_down(run):
    for rewards in reward_traces(run("hill_climb.py")):
        assert rewards == sorted(rewards) and rewards[-1] > rewards[0]


def test_the_custom_reward_is_a_negative_entropy_and_both_searches_raise_it(run):
    for rewards in reward_traces(run("custom_reward.py")):
        assert -math.log(tiny.VOCABULARY) < rewards[0] < max(rewards[1:]) < 0


@pytest.mark.parametrize(
    "words",
    [
        ["--method", "examples.hill_climb:HillClimb"],
        ["--method", "ltpo-gradient", "--set", "reward=examples.custom_reward:low_entropy"],
    ],
)
def test_they_run_from_the_command_line(words, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    limits = ["--limit", "2", "--max-new-tokens", "4", "--set", "steps=3"]
    assert not main(["run", "--model", tiny_checkpoint, "--output-dir", str(tmp_path), *words, *limits])
    [samples] = tmp_path.glob("*/samples.jsonl")
    assert [len(json.loads(line)["trace"]["rewards"]) for line in samples.read_bytes().splitlines()] == [3, 3]
