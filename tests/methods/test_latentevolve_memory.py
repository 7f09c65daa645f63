"""A memory that outlives its run: continuing, freezing, refusing, evicting, and being killed."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import naive_judging as naive
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from test_latentevolve import questions, scrambled

from latentfuse.methods import LatentEvolve
from latentfuse.methods.latentevolve import night
from latentfuse.methods.latentevolve.store import summary

# Three texts in turn: a held-out episode has twins to train on, so that every night keeps its weaver.
ASKED = [replace(questions(3, cap=5)[n % 3], id=str(n)) for n in range(14)]


@pytest.fixture(scope="module")
def engine():
    return tiny.engine(dtype="bfloat16", batch_invariant=True)


@pytest.fixture(scope="module")
def settings(tiny_checkpoint):
    shape = {"latents": 3, "rounds": 1, "rollouts": 3, "wave": 4, "period": 6, "capacity": 9, "night_epochs": 2}
    return LatentEvolve(**shape, judge=scrambled, advantage="raw", threshold=0, weaver=tiny_checkpoint)


@pytest.fixture(scope="module")
def unbroken(engine, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, [record(solution) for solution in engine.solve(ASKED, settings.learning(folder))]


def record(solution):
    return solution.token_ids, solution.trace


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_waves_read_one_snapshot_and_never_span_a_night(unbroken):
    folder, records = unbroken
    newest = [max((it["episode"] for it in trace["neighbours"]), default=-1) for _, trace in records]
    assert newest[:10] == [-1] * 4 + [3] * 2 + [5] * 4
    assert [(it["questions"], it["kept"]) for it in summary(folder)["nights"]] == [(6, True), (12, True)]


def test_the_oldest_give_way_and_their_files_go(unbroken):
    found = summary(unbroken[0], newest=20)
    assert (found["questions"], found["episodes"], found["evicted"]) == (14, 9, 5)
    assert [note["id"] for note in found["newest"]] == [str(n) for n in range(5, 14)]
    expected = [*(f"episodes-{n:08d}.safetensors" for n in (4, 6, 10, 12)), "memory.json", "weaver-00000012"]
    assert sorted(os.listdir(unbroken[0])) == expected
    assert min(it["episode"] for _, trace in unbroken[1][12:] for it in trace["neighbours"]) >= 3


def test_batching_threads_and_a_crowded_pool_change_no_bit(unbroken, settings, tmp_path):
    engine = tiny.engine(dtype="bfloat16", batch_invariant=True, speculate=False, kv_tokens=64)
    torch.set_num_threads(1 if torch.get_num_threads() > 1 else 2)
    with torch.inference_mode():
        solutions = engine.solve(ASKED, settings.learning(tmp_path), concurrency=3)
    assert [record(solution) for solution in solutions] == unbroken[1]
    assert contents(tmp_path) == contents(unbroken[0])
    assert engine.kv_tokens_used == 0


class Killed(BaseException):
    pass


def test_a_run_killed_at_every_write_and_in_each_night_resumes(unbroken, engine, settings, tmp_path, monkeypatch):
    """Each attempt at a wave dies one flush or training step later than the last, and goes on from it."""
    records, left, places = {}, [0], set()

    def mortal(name, function):
        def call(*arguments):
            left[0] -= 1
            if left[0] < 0:
                places.add(name)
                raise Killed
            return function(*arguments)

        return call

    monkeypatch.setattr(os, "fsync", mortal("flush", lambda descriptor: None))
    monkeypatch.setattr(night, "squared_error", mortal("night", night.squared_error))

    def attempt():
        learning = settings.learning(tmp_path)
        while wave := learning.next_wave(len(ASKED)):
            snapshot = learning.snapshot(engine)
            for index in [index for index in reversed(wave) if index not in records]:
                records[index] = record(learning.keep(index, engine.solve(ASKED[index], snapshot)[0]))
            learning.commit(engine, wave)
            return False
        return True

    lives = 0
    while True:
        left[0] = lives
        try:
            if attempt():
                break
            lives = 0
        except Killed:
            lives += 1
    assert places == {"flush", "night"}
    assert [records[index] for index in range(len(ASKED))] == unbroken[1]
    assert contents(tmp_path) == contents(unbroken[0])


def limit_memory(monkeypatch, episodes, error):
    """Training on more than that many episodes at once runs out of memory, from the second step on."""
    squared_error, steps = night.squared_error, []

    def limited(weaver, batch, device):
        if torch.is_grad_enabled():
            steps.append(len(batch))
            if len(batch) > episodes and len(steps) > 1:
                raise error
        return squared_error(weaver, batch, device)

    monkeypatch.setattr(night, "squared_error", limited)
    return steps


def test_a_night_short_of_memory_trains_the_same_weaver_in_micro_batches(engine, settings, tmp_path, monkeypatch):
    engine.solve(ASKED[:6], settings.learning(tmp_path / "whole"))
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(1 << 60, dtype=torch.uint8)
    steps = limit_memory(monkeypatch, 2, refusal.value)
    engine.solve(ASKED[:6], settings.learning(tmp_path / "parts"))
    assert steps == [5, 5, 4, 2, 2, 1, 2, 2, 1]
    whole, parts = (load_file(tmp_path / name / "weaver-00000006/maps.safetensors") for name in ("whole", "parts"))
    assert all(tiny.error(parts[name], whole[name]) < 1e-3 for name in whole)


def test_a_night_with_no_memory_fails_in_a_line_and_loses_nothing(unbroken, engine, settings, tmp_path, monkeypatch):
    learning = settings.learning(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match=r"^the night ran out of memory.*$"):
        limit_memory(patch, 0, torch.OutOfMemoryError("CUDA out of memory"))
        engine.solve(ASKED, learning)
    assert learning.done == 4
    assert [record(solution) for solution in engine.solve(ASKED[4:], learning)] == unbroken[1][4:]
    assert contents(tmp_path) == contents(unbroken[0])


def test_a_copy_that_was_killed_starts_again(unbroken, settings, tmp_path, monkeypatch):
    def killed(descriptor):
        raise Killed

    inherited = replace(settings, memory=unbroken[0])
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "fsync", killed)
        inherited.learning(tmp_path)
    inherited.learning(tmp_path)
    assert {**contents(tmp_path), "memory.json": 0} == {**contents(unbroken[0]), "memory.json": 0}


def test_a_cut_starting_weaver_is_named_before_the_first_question(engine, settings, tmp_path):
    weights = shutil.copytree(settings.weaver, tmp_path / "weaver") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors does not load"):
        engine.solve(ASKED, replace(settings, weaver=str(weights.parent)).learning(tmp_path / "memory"))
    assert summary(tmp_path / "memory")["questions"] == 0


def test_continuing_equals_one_run_and_leaves_the_source_alone(unbroken, engine, settings, tmp_path):
    first, second = tmp_path / "run" / "latentevolve" / "memory", tmp_path / "second"
    engine.solve(ASKED[:10], settings.learning(first))
    before = contents(first)
    solutions = engine.solve(ASKED[10:], replace(settings, memory=tmp_path / "run").learning(second))
    assert [record(solution) for solution in solutions] == unbroken[1][10:]
    assert contents(first) == before
    assert {**contents(second), "memory.json": 0} == {**contents(unbroken[0]), "memory.json": 0}

    engine.solve(ASKED[10:], settings.learning(first))  # in place
    assert contents(first) == contents(unbroken[0])


def test_a_wave_writes_only_its_own_episodes(unbroken, engine, settings, tmp_path):
    shutil.copytree(unbroken[0], tmp_path, dirs_exist_ok=True)
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    engine.solve(questions(2, 50, cap=5), settings.learning(tmp_path))
    written = {path.name for path in tmp_path.rglob("*") if path.stat().st_mtime_ns != stamps.get(path)}
    assert written == {"memory.json", "episodes-00000014.safetensors"}


def test_a_frozen_memory_is_read_whole_and_learns_nothing(unbroken, engine, settings, tmp_path):
    frozen = replace(settings, memory=unbroken[0], frozen=True, capacity=1, weaver="no/such-model")
    asked = questions(7, 50, cap=5)
    solutions = engine.solve(asked, frozen.learning(tmp_path))
    assert all(len(solution.trace["neighbours"]) == 7 and not solution.trace["archived"] for solution in solutions)
    assert record(engine.solve(asked[-1], frozen)[0]) == record(solutions[-1])
    assert {**contents(tmp_path), "memory.json": 0} == {**contents(unbroken[0]), "memory.json": 0}
    assert summary(tmp_path)["questions"] == 14


def test_without_day_and_without_night(engine, settings, tmp_path):
    solutions = engine.solve(ASKED[:8], replace(settings, day=False).learning(tmp_path / "nights"))
    assert not any(solution.trace["neighbours"] for solution in solutions)
    assert summary(tmp_path / "nights")["weaver"]
    solutions = engine.solve(ASKED[:8], replace(settings, night=False).learning(tmp_path / "days"))
    assert solutions[-1].trace["neighbours"] and summary(tmp_path / "days")["nights"] == []


def test_a_failed_question_teaches_nothing(engine, settings, tmp_path):
    asked = [*ASKED[:2], replace(ASKED[2], text="x" * 5000), ASKED[3]]
    outcomes = engine.solve(asked, settings.learning(tmp_path), return_exceptions=True)
    assert isinstance(outcomes[2], ValueError)
    assert [note["id"] for note in summary(tmp_path)["newest"]] == ["0", "1", "3"]


def test_refusals_name_their_cause(unbroken, engine, settings, tmp_path):
    inherited = replace(settings, memory=unbroken[0])
    with pytest.raises(ValueError, match="made with latents=3, not 4"):
        replace(inherited, latents=4)
    with pytest.raises(ValueError, match="made with latents=3, not 4"):
        replace(settings, latents=4).learning(unbroken[0])
    other = tiny.model(seed=1)
    other.name_or_path = "some/other"
    with pytest.raises(ValueError, match="backbone LlamaForCausalLM, and some/other has other weights"):
        tiny.engine(other).solve(ASKED, inherited)
    assert naive.shared_engine().solve(ASKED[0], inherited)[0].trace["neighbours"]  # the same backbone in fp32

    with pytest.raises(ValueError, match=r"does not load .* or night=false"):
        engine.solve(ASKED, replace(settings, weaver=str(tmp_path)).learning(tmp_path / "early"))
    assert summary(tmp_path / "early")["questions"] == 0
    with pytest.raises(ValueError, match="did not start as"):
        inherited.learning(tmp_path / "early")
    with pytest.raises(ValueError, match="another run is using it"):
        settings.learning(tmp_path / "early").commit(engine, range(4, 6))


def test_damaged_and_newer_memories_are_named(unbroken, engine, settings, tmp_path):
    shutil.copytree(unbroken[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "episodes-00000006.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"episodes-00000006\.safetensors is missing or damaged"):
        engine.solve(ASKED[0], settings.learning(tmp_path))
    for content, words in [
        (json.dumps({"format": 2}), "has format 2.*upgrade"),
        ("{", "is damaged"),
        ("[]", "is damaged"),
    ]:
        (tmp_path / "memory.json").write_text(content)
        with pytest.raises(ValueError, match=words):
            settings.learning(tmp_path)


def test_settings_and_inspection_need_no_torch(unbroken):
    code = "import sys, latentfuse.methods as m; m.LatentEvolve(latents=3, memory=sys.argv[1]); "
    code += "print(m.latentevolve.store.summary(sys.argv[1])['episodes'], 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, unbroken[0]], text=True).split() == ["9", "False"]


def test_format_1_opens(tmp_path):
    """Spelt out here, so that it stays as it is when the code changes."""
    manifest = {
        "latents": 2,
        "backbone": {"name": "tiny", "fingerprint": "e9efa7f3004b762a"},
        "source": None,
        "done": 3,
    }
    manifest |= {"questions": 3, "first_file": 0, "oldest": 0, "archived": 1, "weaver": None, "nights": [], "format": 1}
    (tmp_path / "memory.json").write_text(json.dumps(manifest))
    base = tiny.vectors(1, 2, 64)
    refined = base + 100 * naive.HEAD[naive.TOKENIZER.convert_tokens_to_ids(["o", "k"])]
    note = {"id": "a", "question": "?", "length": 2, "quality": 1.0, "opening_before": "", "opening_after": "ok"}
    metadata = {"latentfuse": json.dumps({"format": 1, "notes": [note]})}
    save_file(
        {"keys": base[:, 0].clone(), "base": base, "refined": refined},
        tmp_path / "episodes-00000000.safetensors",
        metadata,
    )
    [solution] = naive.shared_engine().solve(ASKED[0], LatentEvolve(latents=2, rounds=0, memory=tmp_path))
    assert solution.text.startswith("ok")
