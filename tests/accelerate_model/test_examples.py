"""The programs in examples/, run on a tiny checkpoint."""

import json
import re
import runpy
from pathlib import Path

import pytest

from latentfuse.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tiny_checkpoint, monkeypatch, capsys):
    def output_of(name):
        monkeypatch.setattr("sys.argv", [name, tiny_checkpoint])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return output_of


def test_the_script_prints_the_same_without_its_one_line(run, monkeypatch):
    fast, usage = run("accelerate_a_script.py").rsplit("Acceleration(", 1)
    assert usage.startswith("calls=11, fallbacks={}")
    monkeypatch.setattr("latentfuse.acceleration.accelerate", lambda it: vars(it).update(acceleration="") or it)
    assert run("accelerate_a_script.py") == fast + "\n"


@pytest.mark.parametrize("name", ["hill_climb.py", "custom_reward.py"])
def test_the_searches_raise_their_rewards(run, name):
    traces = [json.loads(it) for it in re.findall(r"\{'rewards': (\[.*\])\}", run(name))]
    assert len(traces) == 2 and all(len(it) == 4 and max(it) >= it[0] for it in traces)
    assert any(it[-1] > it[0] for it in traces)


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
