"""Past each stated limit, the command refuses by name, with little memory and time."""

import json
import subprocess
import sys
from dataclasses import asdict

import pyarrow
import pyarrow.parquet
import pytest

from latentfuse import Engine, Question
from latentfuse.cli import main
from latentfuse.evaluation import load_questions
from latentfuse.evaluation.data import tables
from latentfuse.evaluation.settings import InputError
from latentfuse.methods.latentevolve.store import Manifest

CAPPED = """
import resource, sys
from latentfuse.cli import main
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for command in sys.argv[1:]:
    print(main(command.split()), file=sys.stderr)
"""
REFUSALS = {
    "run --dataset huge.jsonl": "over the limit of 512 MiB",
    "run --dataset halves": "over the limit of 512 MiB",
    "run --dataset many.csv": "over the limit of 1,000,000 questions",
    "run --dataset many.parquet": "over the limit of 1,000,000 questions",
    "run --dataset long.jsonl": "line 1: a text is over the limit of 8,000,000 characters",
    "run --dataset nested.json": "too deeply nested",
    "run --config huge.json": "too many for a settings file",
    "run --config nested.json": "nested.json: too deeply nested",
    "solve -": "over the limit of 8,000,000 characters",
    "run --repeats 1000000000": "--repeats is 1000000000; it must be at most 1,024",
    "run --workers 1025 --ray-address auto --dry-run": "at most 1,024",
    "run --set tokens=1000000000": "tokens must be at most 1,024",
    "run --set steps=1000000000": "steps must be at most 10,000",
    "run --set steps=1000": "takes sigma to zero",
    "run --method random-latents --set tokens=1025": "tokens must be at most 1,024",
    "run --method ltpo-group --set group=4097": "group must be at most 4,096",
    "run --method ltpo-group --set group=4096 tokens=1024": "group must be at most 64 with tokens=1024",
    "run --method self-consistency --set samples=1000000000": "samples must be at most 16,384",
    "run --method latentevolve --set rollouts=1025": "rollouts must be at most 1,024",
    "run --method latentevolve --set rollouts=1024 latents=64": "rollouts must be at most 256 with latents=64",
    "run --method latentevolve --set latents=1025": "latents must be at most 1,024",
    "run --method latentevolve --set capacity=1000001": "capacity must be at most 1,000,000",
    "memory crowded": "a memory holds at most 1,000,000",
}


def test_refusals_under_a_cap_on_memory_and_time(tmp_path):
    (tmp_path / "halves").mkdir()
    for name, size in {"huge.jsonl": 1 << 33, "huge.json": 1 << 33, "halves/a.csv": 1 << 29, "halves/b.csv": 9}.items():
        with open(tmp_path / name, "wb") as file:
            file.truncate(size)  # sparse
    (tmp_path / "many.csv").write_text("question\n" + "Why?\n" * 5_000_000)
    pyarrow.parquet.write_table(
        pyarrow.table({"question": pyarrow.repeat("Why?", 1_000_001)}), tmp_path / "many.parquet"
    )
    (tmp_path / "long.jsonl").write_text(json.dumps({"question": "Why? " * 2_000_000}))
    (tmp_path / "nested.json").write_text("[" * 100_000)
    (tmp_path / "crowded").mkdir()
    (tmp_path / "crowded/memory.json").write_text(json.dumps(asdict(Manifest(15)) | {"archived": 10**12}))

    with open("/dev/zero") as endless:
        command = [sys.executable, "-c", CAPPED, *REFUSALS]
        done = subprocess.run(command, cwd=tmp_path, stdin=endless, capture_output=True, text=True)
    lines = done.stderr.splitlines()
    assert lines[1::2] == ["2"] * len(REFUSALS), done.stderr
    for wanted, message in zip(REFUSALS.values(), lines[::2], strict=True):
        assert wanted in message
    assert not (tmp_path / "runs").exists()


def test_a_small_parquet_file_that_unpacks_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MOST_BYTES", 1 << 20)
    pyarrow.parquet.write_table(pyarrow.table({"question": ["Why? " * 200] * 2000}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="unpacked, is over the limit of 1 MiB"):
        load_questions(tmp_path / "a.parquet")


def test_a_pool_larger_than_the_memory_is_named(run, capsys):
    assert run("--kv-tokens", 2**31 - 1) == 1
    assert "kv_tokens=2,147,483,647 would take" in capsys.readouterr().err


def test_a_cap_that_no_question_fits_is_refused_before_the_weights_load(run, capsys, monkeypatch):
    engine = Engine(run.checkpoint, kv_tokens=64)
    room = 4096 - min(len(engine.chat.ask(Question(problem.text))) for problem in load_questions())
    monkeypatch.setattr(Engine, "__init__", None)
    assert run("--max-new-tokens", room, "--dry-run") == 0
    assert run("--max-new-tokens", room + 1) == run("--max-new-tokens", 10**9, "--dry-run") == 2
    assert capsys.readouterr().err.count(f"lower it to {room:,} or less") == 2
    assert main(["solve", "Why?", "--model", run.checkpoint, "--max-new-tokens", "4096"]) == 2
    assert "holds 4,096 tokens" in capsys.readouterr().err
