"""A lost, damaged or unwritable file gives the unbroken records, or one line that names it. Nothing is deleted."""

import errno
import json
import os
import resource
import shutil
from contextlib import contextmanager

import pytest
from conftest import enter

from latentfuse.cli import main
from latentfuse.methods.latentevolve.evolution import Evolution

SMALL = ("latents=3", "rounds=1", "rollouts=2", "wave=3", "period=5", "threshold=0", "advantage=raw", "night_epochs=1")
WEAVER = "memory/weaver-00000005"


def evolve(run, dataset):
    settings = (*SMALL, f"weaver={run.checkpoint}", "judge=own_methods:unlucky_judge")
    return run("--method", "latentevolve", "--dataset", dataset, "--set", *settings)


def stop_before_commit(patch, start):
    commit = Evolution.commit

    def interrupted(self, engine, wave):
        if wave.start == start:
            raise KeyboardInterrupt
        commit(self, engine, wave)

    patch.setattr(Evolution, "commit", interrupted)


@pytest.fixture(scope="module")
def stages(tiny_checkpoint, tmp_path_factory):
    """One run's folder with its first wave answered, with a wave answered after its night, and finished."""
    scratch = tmp_path_factory.mktemp("stages")
    # Two texts in turn: a held-out episode has twins to train on, so that the night keeps its weaver.
    (scratch / "questions.jsonl").write_text(
        "".join(json.dumps({"question": f"{n % 2} + 1?"}) + "\n" for n in range(10))
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        run = enter(monkeypatch, tiny_checkpoint, scratch)
        for name, start in (("first", 0), ("later", 5), ("finished", None)):
            with pytest.MonkeyPatch.context() as patch:
                stop_before_commit(patch, start)
                assert evolve(run, scratch / "questions.jsonl") == (0 if start is None else 130)
            shutil.copytree(run.folder, scratch / name)
    return scratch, run.untimed("latentevolve")


class Evolving:
    def __init__(self, run, stages, capsys):
        self.run, (self.scratch, self.unbroken), self.capsys = run, stages, capsys
        self.folder = run.folder / "latentevolve"

    def at(self, stage):
        shutil.copytree(self.scratch / stage, self.run.folder)
        return self.folder

    def __call__(self):
        self.capsys.readouterr()
        return evolve(self.run, self.scratch / "questions.jsonl")

    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def refusal(self):
        before = self.files()
        assert self() == 2
        after = self.files()
        assert all(after[path] == before[path] for path in before if path.name != "results.json")
        return self.capsys.readouterr().err.splitlines()[-1]

    def finishes(self):
        return self() == 0 and self.run.untimed("latentevolve") == self.unbroken


@pytest.fixture
def evolving(run, stages, capsys):
    return Evolving(run, stages, capsys)


def keep_lines(path, numbers):
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[number] for number in numbers))


@pytest.mark.parametrize(
    ("stage", "kept"), [("finished", [0, *range(2, 10)]), ("finished", range(9)), ("later", range(4))]
)
def test_records_that_the_memory_has_learned_from_are_not_answered_again(evolving, stage, kept):
    keep_lines(evolving.at(stage) / "samples.jsonl", kept)
    assert "samples.jsonl lacks 1 of the answers that the memory has learned from" in evolving.refusal()


def test_records_of_a_wave_that_is_not_committed_are(evolving):
    keep_lines(evolving.at("later") / "samples.jsonl", range(6))
    assert evolving.finishes()


@pytest.mark.parametrize("stage", ["first", "later"])
def test_a_memory_removed_or_emptied(evolving, stage):
    memory = evolving.at(stage) / "memory"
    backup = memory.rename(memory.parents[1] / "backup")
    assert f"{memory} is gone" in evolving.refusal()
    memory.mkdir()
    assert str(memory) in evolving.refusal()
    shutil.copytree(backup, memory, dirs_exist_ok=True)
    assert evolving.finishes()


def test_a_finished_run_needs_no_memory_and_gets_no_false_one(evolving):
    shutil.rmtree(memory := evolving.at("finished") / "memory")
    assert evolving.finishes() and not memory.exists()


@pytest.mark.parametrize("also", [None, "samples.jsonl"])
@pytest.mark.parametrize("stage", ["later", "finished"])
def test_a_lost_manifest_costs_no_weaver(evolving, stage, also):
    folder = evolving.at(stage)
    for name in filter(None, ("memory/memory.json", also)):
        (folder / name).unlink()
    assert "memory.json is missing" in evolving.refusal()
    assert list(folder.glob("memory/weaver-*/model.safetensors"))


def test_a_manifest_from_an_earlier_backup(evolving):
    shutil.copy(evolving.scratch / "first/latentevolve/memory/memory.json", evolving.at("finished") / "memory")
    assert "memory.json is older than episodes-" in evolving.refusal()


def test_a_memory_with_no_answers_is_set_aside(evolving):
    folder = evolving.at("first")
    (folder / "samples.jsonl").unlink()
    (folder / "memory/notes.txt").write_text("mine")
    assert evolving.finishes()
    assert (folder / "unused-memory-1/notes.txt").read_text() == "mine"


FILES = ["results.json", "memory/memory.json", "memory/episodes-00000003.safetensors"]
FILES += ["memory/pending-00000006.safetensors", *(f"{WEAVER}/{n}" for n in ("config.json", "model.safetensors"))]
FILES += [f"{WEAVER}/maps.safetensors"]


@pytest.mark.parametrize("name", FILES)
def test_each_file_cut_emptied_or_lost_is_named(evolving, name):
    path = evolving.at("later") / name
    whole = path.read_bytes()
    for content in (whole[: len(whole) // 2], b"", b"{}", b"[1]"):
        path.write_bytes(content)
        assert str(path) in evolving.refusal()
    path.unlink()
    assert str(path) in evolving.refusal()
    path.write_bytes(whole)
    assert evolving.finishes()


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith("safetensors")])
def test_a_file_whose_end_is_zeros_is_named(evolving, name):
    path = evolving.at("later") / name
    whole = path.read_bytes()
    path.write_bytes(whole[:-1024] + bytes(1024))
    assert evolving() == 2
    assert f"{path} is missing or damaged" in evolving.capsys.readouterr().err.splitlines()[-1]
    path.write_bytes(whole)
    assert evolving.finishes()


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("size", "name"), [(1000, "results.json"), (5000, "episodes-00000000"), (50_000, "model.safetensors")]
)
def test_a_full_disk_by_day_and_by_night(evolving, size, name):
    folder = evolving.at("first")
    with files_of_at_most(size):
        status = evolving()
    [line] = [line for line in evolving.capsys.readouterr().err.splitlines() if line.startswith("latentfuse:")]
    assert status == 1 and str(folder) in line and name in line and "File too large" in line
    assert not (folder / WEAVER).exists()
    assert evolving.finishes()


def test_a_disk_that_fills_as_records_are_written_or_flushed(run, capsys, monkeypatch):
    with files_of_at_most(3000):
        assert run() == 1
    assert f"File too large: '{run.samples}'" in capsys.readouterr().err

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert run() == 1
    assert f"No space left on device: '{run.samples.parent}/" in capsys.readouterr().err


def test_a_question_passed_over_is_remembered_past_an_interrupted_attempt(run):
    learner, folder = ("--method", "own_methods:Collector"), run.folder / "own_methods.Collector"
    for mishap, status in (("raise", 1), ("raise", 1), ("interrupt", 130)):
        (run.mishaps / mishap).touch()
        assert run(*learner) == status
    assert not (folder / "errors.jsonl").exists()
    assert (run(*learner), len(run.records(folder.name))) == (0, 8)


def test_a_repeated_record_counts_once(run, unbroken):
    def finished():
        return json.loads(run.samples.with_name("results.json").read_text())["summary"]["finished"]

    assert run() == 0
    for command in (run, lambda: main(["grade", str(run.folder)])):
        keep_lines(run.samples, [*range(8), 2, 7])
        assert (command(), finished(), run.untimed()) == (0, 8, unbroken)
    other = run.records()[2] | {"response": "another"}
    run.samples.write_text(run.samples.read_text() + json.dumps(other) + "\n")
    assert (run(), main(["grade", str(run.folder)]), finished()) == (0, 0, 8)
    assert [record["response"] for record in run.records()[2:4]] == [unbroken[2]["response"], "another"]


def test_a_whole_last_record_with_no_newline_is_kept(run, unbroken):
    assert run() == 0
    whole = run.samples.read_bytes()
    run.samples.write_bytes(whole.rstrip())
    assert main(["grade", str(run.folder)]) == 0
    assert run.samples.read_bytes() == whole
    run.samples.write_bytes(start := b"\n".join(whole.splitlines()[:5]))
    assert run() == 0
    assert run.untimed() == unbroken and run.samples.read_bytes().startswith(start)


def test_damaged_errors_records_and_results_are_named(run, capsys):
    assert run("--limit", 2) == 0
    errors, results, record = *map(run.samples.with_name, ("errors.jsonl", "results.json")), run.records()[0]
    changes = [{"index": "0"}, {"index": 2}, {"trace": None}, {"phases": {"a": None}}, {"question": "Another?"}]
    damage = [(errors, line) for line in ("{cut", "[]", '{"id": "0"}')]
    damage += [(run.samples, json.dumps(record) + "\n" + json.dumps(record | change)) for change in changes]
    stored = json.loads(results.read_text())
    changes = [{"settings": None}, {"execution": {}}, {"earlier_attempts": [{}]}, {"fingerprints": 1}]
    damage += [(results, json.dumps(stored | change)) for change in changes]
    errors.touch()
    for path, content in damage:
        whole = path.read_bytes()
        path.write_text(content + "\n")
        capsys.readouterr()
        assert run("--limit", 2) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert str(path) in line and path.read_text() == content + "\n"
        path.write_bytes(whole)


def test_a_method_that_lost_its_results_does_not_vanish_from_the_report(run, capsys):
    assert run("--method", "cot,placeholders", "--limit", 1) == 0
    (run.folder / "cot/results.json").unlink()
    assert main(["report", str(run.folder)]) == 2
    assert "cot/results.json is missing" in capsys.readouterr().err
