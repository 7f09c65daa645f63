"""What is refused before any weights load, and what a folder that has begun may go on with."""

import json
import shutil

import pytest

from latentfuse.cli import main


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--thinking"], "has no switch for it"),
        (["--method", "ltpo", "--set", "tokens=1000", "--max-new-tokens", "3000"], "--max-new-tokens is 3,000"),
    ],
)
def test_refused_with_no_weights(words, message, tiny_checkpoint, tmp_path, capsys):
    model = shutil.copytree(tiny_checkpoint, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert main(["run", "--model", str(model), "--output-dir", str(tmp_path / "run"), *words]) == 2
    assert message in capsys.readouterr().err


def test_a_folder_begun_with_an_ignored_thinking_switch_resumes(tiny_checkpoint, tmp_path):
    run = ["run", "--model", tiny_checkpoint, "--output-dir", str(tmp_path), "--method", "cot", "--max-new-tokens", "4"]
    assert main(run) == 0
    results, samples = tmp_path / "cot/results.json", tmp_path / "cot/samples.jsonl"
    results.write_text(results.read_text().replace('"thinking": false', '"thinking": true'))
    lines = samples.read_text().splitlines(keepends=True)
    samples.write_text("".join(lines[:3]))
    assert main([*run, "--thinking"]) == 0
    responses = ([json.loads(line)["response"] for line in it] for it in (lines, samples.read_text().splitlines()))
    assert next(responses) == next(responses)
