"""What a fault costs, with one worker and with several. The workers are real, and all in this process."""

import json
import pickle
from contextlib import nullcontext

import pytest

from latentfuse.evaluation.run import cluster
from latentfuse.evaluation.run.host import Host, Reply
from latentfuse.evaluation.settings import EngineSettings, InputError, RunSettings
from latentfuse.runtime.schedule.scheduler import Scheduler


class Seats:
    """A transport that loses a host when `deadly` says so of the call and its next reply."""

    device, neighbours = "cpu", 1

    def __init__(self):
        self.hosts, self.replies, self.starts, self.deadly = {}, {}, 0, lambda call, reply: False

    def start(self, seat):
        self.hosts[seat] = Host()
        self.starts += 1

    def send(self, seat, call):
        self.replies[seat] = call, self.hosts[seat].serve(pickle.loads(pickle.dumps(call)))

    def receive(self, seats):
        for seat in list(seats):
            call, replies = self.replies[seat]
            reply = pickle.loads(pickle.dumps(next(replies)))
            yield seat, Reply("lost", "shot") if self.deadly(call, reply) else reply

    def stop(self, seat):
        del self.hosts[seat]


@pytest.fixture(autouse=True)
def seats(monkeypatch):
    seats = Seats()
    monkeypatch.setattr(cluster, "local_processes", lambda *_: nullcontext(seats))
    monkeypatch.setattr(cluster, "ray_actors", None)
    return seats


def errors(run, method):
    lines = (run.folder / f"own_methods.{method}/errors.jsonl").read_text().splitlines()
    return {record["index"]: record["error"] for record in map(json.loads, lines)}


def faulty(run, method, fault, where, workers):
    return run("--method", f"own_methods:{method}", "--workers", workers, "--set", f"fault={fault}", f"where={where}")


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("fault", "where", "error"),
    [
        ("unpicklable", "solve", "Unpicklable: no luck"),
        ("unprintable", "solve", "Unprintable: its __str__ failed"),
        ("cancelled", "solve", "CancelledError: "),
        ("exit", "solve", "SystemExit: 0"),
        ("exit", "hook", "SystemExit: 0"),
    ],
)
def test_a_method_s_error_fails_its_question_alone(run, unbroken, seats, workers, fault, where, error):
    assert faulty(run, "Faulty", fault, where, workers) == 1
    assert errors(run, "Faulty") == {5: error}
    assert run.untimed("own_methods.Faulty") == unbroken[:5] + unbroken[6:]
    assert seats.starts <= workers


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("where", "failed"), [("keep", 5), ("snapshot", 3)])
@pytest.mark.parametrize("fault", ["unpicklable", "exit", "missing-file"])
def test_a_learner_s_error_fails_one_question_of_its_wave(run, seats, workers, fault, where, failed):
    (run.mishaps / where).touch()
    assert faulty(run, "FaultyLearner", fault, where, workers) == 1
    assert list(errors(run, "FaultyLearner")) == [failed]
    assert {record["index"] for record in run.records("own_methods.FaultyLearner")} == set(range(6)) - {failed}
    assert seats.starts <= workers


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("where", ["keep", "snapshot", "commit"])
def test_a_full_disk_stops_the_run_with_one_line(run, capsys, workers, where):
    (run.mishaps / where).touch()
    assert faulty(run, "FaultyLearner", "full-disk", where, workers) == 1
    assert "latentfuse: [Errno 28] No space left on device\nFinished answers are stored" in capsys.readouterr().err
    assert not list(run.folder.rglob("errors.jsonl"))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("fault", "message"), [("unpicklable", "no luck"), ("exit", r"called sys.exit\(0\)")])
def test_a_commit_s_error_is_raised(run, workers, fault, message):
    with pytest.raises(Exception, match=message):
        faulty(run, "FaultyLearner", fault, "commit", workers)


def answering(*indices):
    return lambda call, reply: reply.kind == "answer" and reply.value[0] in indices


@pytest.mark.parametrize("words", [("--workers", 3), ("--workers", 2, "--concurrency", 1), ("--ray-address", "local")])
def test_questions_that_kill_their_workers_fail_alone(run, unbroken, seats, words):
    seats.deadly = answering(0, 1, 6)
    assert run(*words) == 1
    assert sorted(errors(run, "Unlucky")) == [0, 1, 6]
    assert run.untimed() == unbroken[2:6] + unbroken[7:]


def test_a_run_gets_past_any_number_of_questions_that_kill(run, unbroken, seats):
    seats.deadly = answering(*range(7))
    assert run("--workers", 2) == 1
    assert (sorted(errors(run, "Unlucky")), run.untimed()) == (list(range(7)), unbroken[7:])


def test_a_commit_that_kills_its_worker_is_tried_twice(run, seats, capsys):
    seats.deadly = lambda call, _: call[0] == "next_wave" and call[2] is not None
    assert run("--workers", 3, "--method", "own_methods:Collector") == 1
    assert "two workers in turn died while the method was learning" in capsys.readouterr().err


def test_workers_that_cannot_be_replaced(run, unbroken, seats, capsys):
    seats.deadly = lambda call, reply: (call[0] == "start" and seats.starts > 2) or answering(5)(call, reply)
    assert run("--workers", 2, "--concurrency", 1) == 1
    assert "the last worker was lost, and no new one starts" in capsys.readouterr().err
    assert sorted(record["index"] for record in run.records()) == [0, 1, 2, 3, 4, 6]


def test_a_worker_whose_engine_breaks_is_replaced(run, unbroken, seats, monkeypatch):
    def step(scheduler):
        worker = getattr(seats.hosts.get(0), "worker", None)
        if seats.starts == 2 and worker and scheduler is worker.engine.scheduler:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        working(scheduler)

    working = Scheduler.step
    monkeypatch.setattr(Scheduler, "step", step)
    assert run("--workers", 2) == 0
    assert (run.untimed(), seats.starts) == (unbroken, 3)


def test_a_worker_s_refusal_is_the_one_of_a_single_engine(run, capsys):
    assert run("--max-new-tokens", 4096) == 2
    refusal = capsys.readouterr().err
    assert run("--max-new-tokens", 4096, "--workers", 2) == 2
    assert capsys.readouterr().err == refusal


@pytest.mark.parametrize("address", ["", " ", "local", "auto"])
def test_addresses_at_which_ray_would_start_a_cluster_mean_local_workers(run, seats, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr(cluster, "find_spec", lambda _: None)
    assert run("--workers", 2, "--ray-address", address, "--limit", 1) == 0
    assert seats.starts == 2


def test_one_machine_takes_few_workers(monkeypatch):
    monkeypatch.setattr(cluster, "cores", lambda: 16)
    monkeypatch.setattr(cluster, "find_spec", lambda _: "installed")
    cluster.check_cluster(EngineSettings(), RunSettings(workers=16))
    cluster.check_cluster(EngineSettings(), RunSettings(workers=17, ray_address="head:6379"))
    with pytest.raises(InputError, match="this machine takes 16 at most"):
        cluster.check_cluster(EngineSettings(), RunSettings(workers=17))
