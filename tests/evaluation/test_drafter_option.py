"""--drafter changes a run's speed alone, so it is recorded with the execution, and a run resumes without it."""

import json


def test_it_is_recorded_and_changes_no_answer(run, unbroken):
    def results():
        return json.loads(run.samples.with_name("results.json").read_text())

    assert run("--drafter", run.checkpoint) == 0
    assert results()["execution"]["drafter"] == run.checkpoint
    run.samples.write_text("".join(run.samples.read_text().splitlines(keepends=True)[:5]))
    assert run() == 0
    assert [it["response"] for it in run.records()] == [it["response"] for it in unbroken]
    assert (results()["execution"]["drafter"], results()["earlier_attempts"][0]["execution"]["drafter"]) == (
        None,
        run.checkpoint,
    )


def test_one_that_is_missing_is_named(run, capsys):
    assert run("--drafter", "./nowhere") != 0
    assert "drafter './nowhere' is not a folder" in capsys.readouterr().err
