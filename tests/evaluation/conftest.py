import json
import subprocess
import sys
from pathlib import Path

import pytest

from latentfuse.cli import main


class Runner:
    """`latentfuse run` on the tiny model and the bundled questions."""

    def __init__(self, checkpoint, scratch):
        self.checkpoint, self.folder, self.mishaps = checkpoint, scratch / "run", scratch / "mishaps"
        self.mishaps.mkdir()

    def words(self, *words):
        engine = ["--model", self.checkpoint, "--device", "cpu", "--dtype", "fp32", "--kv-tokens", 8192]
        run = ["--method", "own_methods:Unlucky", "--max-new-tokens", 6, "--output-dir", self.folder]
        return list(map(str, ["run", *engine, *run, *words]))

    def __call__(self, *words):
        return main(self.words(*words))

    def spawn(self, *words):
        return subprocess.run([sys.executable, "-m", "latentfuse", *self.words(*words)], capture_output=True, text=True)

    @property
    def samples(self):
        return self.folder / "own_methods.Unlucky/samples.jsonl"

    def records(self, method="own_methods.Unlucky"):
        return [json.loads(line) for line in (self.folder / method / "samples.jsonl").read_text().splitlines()]

    def untimed(self, *method):
        timings = ("seconds", "phases", "elapsed", "engine_positions")
        return [{key: record[key] for key in record if key not in timings} for record in self.records(*method)]


def enter(monkeypatch, checkpoint, scratch):
    runner = Runner(checkpoint, scratch)
    monkeypatch.chdir(Path(__file__).parent)
    monkeypatch.setenv("MISHAPS", str(runner.mishaps))
    return runner


@pytest.fixture
def run(monkeypatch, tiny_checkpoint, tmp_path):
    return enter(monkeypatch, tiny_checkpoint, tmp_path)


@pytest.fixture(scope="session")
def unbroken(tiny_checkpoint, tmp_path_factory):
    """The records of a run that nothing disturbed."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        runner = enter(monkeypatch, tiny_checkpoint, tmp_path_factory.mktemp("unbroken"))
        assert runner() == 0
    records = runner.untimed()
    assert len({record["response"] for record in records}) == 8
    return records
