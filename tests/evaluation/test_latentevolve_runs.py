"""LatentEvolve and its baselines from the command line."""

import json

from latentfuse.cli import main

SMALL = ("latents=3", "rounds=2", "rollouts=3", "wave=3", "period=5", "threshold=0", "advantage=raw")


def evolve(run):
    return "--method", "latentevolve", "--set", *SMALL, f"weaver={run.checkpoint}", "judge=own_methods:unlucky_judge"


def memory_files(run):
    folder = run.folder / "latentevolve/memory"
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_two_workers_one_of_them_killed_equal_one(run):
    # Two texts in turn: a held-out episode has twins to train on, so that the night keeps its weaver.
    dataset = run.folder.with_name("questions.jsonl")
    dataset.write_text("".join(json.dumps({"question": f"{n % 2} + 1?"}) + "\n" for n in range(8)))
    assert run(*evolve(run), "--dataset", dataset) == 0
    records, files = run.untimed("latentevolve"), memory_files(run)
    assert [record["trace"]["cycle"] for record in records] == [1] * 5 + [2] * 3
    assert any(name.name == "maps.safetensors" for name in files)

    run.folder = run.folder.with_name("two-workers")
    (run.mishaps / "kill").touch()
    done = run.spawn(*evolve(run), "--dataset", dataset, "--workers", 2, "--concurrency", 1)
    assert done.returncode == 0 and "A worker was lost" in done.stderr, done.stderr
    assert run.untimed("latentevolve") == records
    assert memory_files(run) == files


def test_a_run_s_memory_is_inspected_frozen_and_refused(run, capsys):
    assert run(*evolve(run)) == 0
    assert "held-out loss" in capsys.readouterr().err
    first, files = run.folder, memory_files(run)
    assert main(["memory", str(first), "--newest", "1"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["episodes"], found["backbone"], [note["id"] for note in found["newest"]]) == (
        8,
        run.checkpoint,
        ["7"],
    )

    run.folder = first.with_name("frozen")
    assert run(*evolve(run), f"memory={first}", "latents=4") == 2
    assert "made with latents=3, not 4" in capsys.readouterr().err
    assert run(*evolve(run), f"memory={first}", "frozen=true", "--limit", 2) == 0
    assert [record["trace"]["neighbours"][0]["id"] for record in run.records("latentevolve")] == ["0", "1"]
    run.folder = first
    assert memory_files(run) == files


def test_the_baselines_with_own_criteria_and_written_verdicts(run, capsys):
    judging = ("verdicts=written", "verdict_tokens=2", 'criteria={"Is it right?": 1}')
    methods = ("--method", "latentseek,self-refine,latentevolve-paper", "--limit", 2)
    assert run(*methods, "--set", *judging, "rounds=1", "self-refine.rounds=1", "critique_tokens=3") == 0
    assert "latentevolve-paper: 16 written verdicts said neither Yes nor No" in capsys.readouterr().out
    settings = json.loads((run.folder / "latentevolve-paper/results.json").read_text())["method_settings"]
    assert [settings[name] for name in ("lr", "lr_unit", "advantage", "wave")] == [0.3, "absolute", "raw", 1]
