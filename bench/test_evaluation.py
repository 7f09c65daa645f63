"""What a run costs apart from the model: loading, grading, recording and reporting."""

import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from unittest import mock

import pytest

from latentfuse.cli import main
from latentfuse.evaluation import Problem, grade
from latentfuse.evaluation.run.folder import COMPUTE, stored_methods

REASONING = "First we add 12 and 30, which makes 42. Then we halve that, since $x = 2y$.\n" * 10


class Replay:
    """A worker whose answers take no time."""

    def __init__(self, outcome):
        self.outcome = outcome

    def describe(self):
        return {"hardware": {}, "startup_seconds": {}}

    def begin(self, *_):
        pass

    def solve(self, wave):
        for index, _ in wave:
            yield index, self.outcome(index)


def seconds_of(*words):
    began = time.perf_counter()
    assert main(list(map(str, words))) == 0
    return time.perf_counter() - began


def replay(outcome, folder, *words):
    """Seconds for `run` and for `report`."""
    with mock.patch("latentfuse.evaluation.run.plan.Run._start", lambda *_: Replay(outcome)):
        return seconds_of("run", "--method", "cot", "--output-dir", folder, *words), seconds_of("report", folder)


def synthetic_run(count, folder):
    """Runs in a process of its own, so that the peak memory is this run's."""
    with open(folder / "questions.jsonl", "w") as file:
        for n in range(count):
            print(json.dumps({"question": f"{REASONING[:240]} What is {n}?", "answer": f"#### {n:,}"}), file=file)
    fields = {"finish_reason": "stop", "output_tokens": 250, "generated_tokens": 250, "seconds": 1.0}
    fields |= {"phases": {"score": 0.2, "generate": 0.8}, "trace": {"rewards": [4.5] * 10}}

    def outcome(n):
        return {"response": REASONING + (f"\\boxed{{{n}}}" if n % 2 else f"So it is {n + 1}.")} | fields

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    before = peak()
    run, report = replay(outcome, folder / "run", "--dataset", folder / "questions.jsonl")
    print(json.dumps({"run_s": run, "report_s": report, "peak_mib": peak() - before}))


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_time_and_memory_grow_linearly(figures, tmp_path):
    def measure():
        found = {}
        for count in (14_000, 140_000):
            (folder := tmp_path / str(count)).mkdir()
            done = subprocess.run([sys.executable, __file__, str(count), folder], capture_output=True, check=True)
            found[count] = json.loads(done.stdout.splitlines()[-1])
        small, large = found.values()
        growth = {f"{name}_growth_for_10x": large[name] / small[name] for name in large}
        return large | growth | {"ms_a_question": (large["run_s"] + large["report_s"]) / 140}

    figures(measure)


def synthetic_study(count, folder):
    """`count` records: half of them plain answers with subjects, and half with eight samples each."""
    draws, quiz = random.Random(0), folder.with_suffix(".csv")
    quiz.write_text("question,answer\nWhat is 1?,1\n")
    fields = {"response": REASONING[:200], "finish_reason": "stop", "output_tokens": 60, "generated_tokens": 60}
    fields |= {"seconds": 1.0, "phases": {}, "trace": {}} | dict.fromkeys(COMPUTE, 30)
    replay(lambda _: fields, folder, "--dataset", quiz, "--method", "cot,self-consistency")
    for [stored] in stored_methods(folder):
        [first], voting = stored.records(), stored.path.name != "cot"
        stored.update_results(question_count=count // 2)
        with open(stored.samples, "w") as file:
            for n in range(count // 2):
                votes = [draws.randrange(4) for _ in range(8 * voting)]
                sample = {"response": REASONING[:200], "finish_reason": "stop", "answer": "1", "flops": 3}
                samples = [sample | {"vote": votes.index(it), "correct": it == 0} for it in votes]
                own = {"id": str(n), "index": n, "subject": str(n % 57), "correct": n % 3 == 0, "samples": samples}
                print(json.dumps(first | own), file=file)


def test_a_study_s_report_grows_linearly(figures, tmp_path):
    def measure():
        found = {}
        for count in (10_000, 100_000):
            synthetic_study(count, folder := tmp_path / str(count))
            for name, words in (("page", []), ("csv", ["--format", "csv"])):
                began = time.perf_counter()
                subprocess.run(
                    [sys.executable, "-m", "latentfuse", "report", folder, *words], capture_output=True, check=True
                )
                found[f"{name}_{count}_s"] = time.perf_counter() - began
        return found

    figures(measure)


@pytest.mark.weights
def test_share_of_a_run(figures, tmp_path):
    """The smallest real model is the worst case. Its run is repeated with the stored answers in the engine's place."""

    def measure():
        seconds_of("run", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--method", "cot", "--output-dir", tmp_path)
        records = [json.loads(line) for line in (tmp_path / "cot/samples.jsonl").read_text().splitlines()]
        answering, rest = sum(record["elapsed"] for record in records), sum(replay(records.__getitem__, tmp_path / "b"))
        return {"answering_s": answering, "evaluation_s": rest, "share": rest / (answering + rest)}

    figures(measure)


def test_grading_by_algebra(figures):
    def measure():
        seconds = []
        for n in range(2, 102):
            began = time.perf_counter()
            right = grade(
                Problem("", "", rf"\frac{{{n}\sqrt{{3}}}}{{7}}"), rf"\boxed{{\sqrt{{{3 * n * n + n % 2}}}/7}}"
            )
            seconds.append(time.perf_counter() - began)
            assert right.correct == (n % 2 == 0)
        return {"first_s": seconds[0], "mean_ms": 1000 * sum(seconds[1:]) / 99}

    figures(measure)


def test_help(figures):
    def once():
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "latentfuse", "--help"], capture_output=True, check=True)
        return time.perf_counter() - began

    figures(lambda: {"median_s": median(once() for _ in range(7))})


if __name__ == "__main__":
    synthetic_run(int(sys.argv[1]), Path(sys.argv[2]))
