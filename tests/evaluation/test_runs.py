import json
import resource
import shutil
import signal

import pytest

from latentfuse import Engine
from latentfuse.evaluation import load_questions
from latentfuse.evaluation.run.folder import locked
from latentfuse.methods import LTPO, CoT


def test_a_run_stores_what_the_engine_answers_and_then_needs_no_model(run, capsys, monkeypatch):
    assert run("--method", "cot,ltpo", "--set", "steps=3", "--limit", 3, "--seed", 4) == 0
    engine = Engine(run.checkpoint, "float32", "cpu", kv_tokens=8192, batch_invariant=True)
    for name, method in (("cot", CoT()), ("ltpo", LTPO(steps=3))):
        solutions = engine.solve(load_questions(limit=3), method, max_new_tokens=6, seed=4)
        stored = [(record["response"], record["output_tokens"], record["trace"]) for record in run.records(name)]
        assert stored == [(solution.text, len(solution.token_ids), solution.trace) for solution in solutions]
    results = json.loads((run.folder / "ltpo/results.json").read_text())
    assert (results["format_version"], results["method_settings"]["steps"], results["summary"]["finished"]) == (1, 3, 3)
    assert results["hardware"]["dtype"] == "float32"
    table = capsys.readouterr().out
    assert "difference from cot" in table

    monkeypatch.setattr(Engine, "__init__", None)
    assert run("--method", "cot,ltpo", "--set", "steps=3", "--limit", 3, "--seed", 4) == 0
    assert capsys.readouterr().out == table


def test_a_run_killed_with_half_a_line_written_and_resumed_twice(run, unbroken):
    (run.mishaps / "kill").touch()
    assert run.spawn("--concurrency", 1).returncode == -signal.SIGKILL
    assert run.untimed() == unbroken[:5]
    run.samples.write_bytes(run.samples.read_bytes()[:-200])
    kept = run.samples.read_bytes().rpartition(b"\n")[0]
    assert run() == run() == 0
    assert run.untimed() == unbroken
    assert run.samples.read_bytes().startswith(kept)


def test_ctrl_c_keeps_finished_answers(run, unbroken, capsys):
    (run.mishaps / "interrupt").touch()
    assert run("--concurrency", 1) == 130
    assert "the same command resumes" in capsys.readouterr().err
    assert run.untimed() == unbroken[:5]
    assert run("--concurrency", 3) == 0
    assert run.untimed() == unbroken
    assert "continued with another concurrency" in capsys.readouterr().out


def test_one_failing_question_spares_the_rest_and_runs_again(run, unbroken, capsys):
    (run.mishaps / "raise").touch()
    assert run() == 1
    out, err = capsys.readouterr()
    assert "question '5' failed: RuntimeError: bad luck [/red]" in err
    assert "incomplete: 7 of 8" in out
    errors = run.samples.with_name("errors.jsonl")
    assert "own_methods.py" in json.loads(errors.read_text())["traceback"]
    assert run() == 0
    assert run.untimed() == unbroken
    assert not errors.exists()


def test_a_full_disk(run, unbroken, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2500, limits[1]))
    try:
        status = run("--concurrency", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, run.samples.stat().st_size) == (1, 2500)
    assert "File too large" in capsys.readouterr().err
    assert run() == 0
    assert run.untimed() == unbroken


def test_other_settings_data_or_weights_and_a_second_process_are_refused(run, tmp_path, capsys):
    quiz = tmp_path / "quiz.csv"
    quiz.write_text("question,answer\nOne?,1\nTwo?,2\n")
    run.checkpoint = shutil.copytree(run.checkpoint, tmp_path / "model")
    assert run("--dataset", quiz) == 0
    before = run.samples.read_bytes()

    def refusal(*words):
        capsys.readouterr()
        assert run("--dataset", quiz, *words) == 2
        assert run.samples.read_bytes() == before
        return capsys.readouterr().err

    assert "temperature was 1.0 and is now 0.5" in refusal("--set", "temperature=0.5")
    assert "seed was 0 and is now 1" in refusal("--seed", 1)
    assert "limit was None and is now 1" in refusal("--limit", 1)
    assert "system was None" in refusal("--system", "Be brief.")
    with locked(run.folder):
        assert "another process" in refusal()
    quiz.write_text("question,answer\nOne?,1\nTwo?,3\n")
    assert "questions was" in refusal()
    weights = next(run.checkpoint.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\0")
    assert "checkpoint was" in refusal()


def test_a_failed_start_does_not_claim_the_folder(run, tmp_path, unbroken):
    assert run("--model", tmp_path) != 0
    assert run("--kv-tokens", 4, "--seed", 9) == 1
    assert run() == 0
    assert run.untimed() == unbroken


def test_repeats_extend_a_run_with_further_seeds(run, unbroken, capsys):
    assert run() == run("--repeats", 2) == 0
    assert "sd over seeds" in capsys.readouterr().out
    second = run.untimed("own_methods.Unlucky/seed-1")
    assert run.untimed() == unbroken != second
    run.folder = run.folder.with_name("other")
    assert run("--seed", 1) == 0
    assert run.untimed() == second


def test_a_slow_reward_is_in_the_latency_and_loading_is_apart(run, capsys):
    assert run("--method", "ltpo", "--set", "steps=4", "reward=own_methods:slow_reward", "--limit", 1) == 0
    results = json.loads((run.folder / "ltpo/results.json").read_text())
    assert results["summary"]["latency_p50"] >= 0.2
    assert results["startup_seconds"]["load"] > 0
    assert "load" not in results["summary"]["phase_seconds"]
    assert results["method_settings"]["reward"] == "own_methods:slow_reward"
    assert "Start-up: load" in capsys.readouterr().out


def test_a_dry_run_shows_each_method_s_own_prompt_once(run, capsys):
    assert run("--method", "cot,ltpo,self-consistency,ltpo-group", "--set", "tokens=2", "--dry-run") == 0
    _, latent, plain = capsys.readouterr().out.split("The prompt of question")
    assert "in cot, self-consistency:" in plain and "[latent" not in plain
    assert "in ltpo, ltpo-group:" in latent and "[latent 1][latent 2]" in latent
    assert not run.folder.exists()


def test_profile_writes_a_timeline(run, capsys):
    assert run("--profile", "--limit", 2) == 0
    assert json.loads(run.samples.with_name("timeline.json").read_text())["traceEvents"]
    assert "time by phase" in capsys.readouterr().err


LEARNER = ("--method", "own_methods:Collector")


def assert_learned_in_order(run, unbroken):
    firsts = [record["trace"]["first"] for record in unbroken]
    known = [record["trace"]["known"] for record in run.records("own_methods.Collector")]
    assert known == [firsts[: index // 3 * 3] for index in range(8)]
    assert json.loads((run.folder / "own_methods.Collector/memory/known").read_text()) == firsts


@pytest.mark.parametrize(("mishap", "status"), [("interrupt", 130), ("interrupt-last-commit", 130), ("raise", 1)])
def test_a_learner_resumes_to_the_same_records_and_memory(run, unbroken, mishap, status):
    (run.mishaps / mishap).touch()
    assert run(*LEARNER) == status
    assert run(*LEARNER) == 0
    assert_learned_in_order(run, unbroken)


def test_a_learner_passes_over_a_question_that_fails_twice(run, capsys):
    for stored in (5, 7):
        (run.mishaps / "raise").touch()
        assert (run(*LEARNER), len(run.records("own_methods.Collector"))) == (1, stored)
    assert (run(*LEARNER), len(run.records("own_methods.Collector"))) == (0, 8)
    (run.folder / "own_methods.Collector/samples.jsonl").unlink()
    assert run(*LEARNER) == 2
    assert "whose answers are gone" in capsys.readouterr().err


@pytest.mark.parametrize("mishap", ["kill", "kill-last-commit"])
def test_two_workers_one_of_them_killed(run, unbroken, mishap):
    assert run() == 0
    run.samples.write_text(run.samples.read_text().partition("\n")[0] + "\n")  # begun with one worker
    (run.mishaps / mishap).touch()
    done = run.spawn("--workers", 2, "--concurrency", 1, "--method", "own_methods:Unlucky,own_methods:Collector")
    assert done.returncode == 0, done.stderr
    assert "A worker was lost" in done.stderr
    assert run.untimed() == unbroken
    assert_learned_in_order(run, unbroken)
