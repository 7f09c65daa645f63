"""What Ray is told, and when it is not started at all. `ray.init` is a stand-in here."""

import os
from unittest import mock

import pytest

from latentfuse.evaluation import cluster
from latentfuse.evaluation.settings import EngineSettings, InputError, RunSettings

ray = pytest.importorskip("ray")


@pytest.fixture(autouse=True)
def init(monkeypatch):
    monkeypatch.setattr(ray, "init", init := mock.Mock())
    monkeypatch.setattr(ray, "shutdown", mock.Mock())
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # as if the run had imported it
    return init


@pytest.mark.parametrize("address", [None, "local", "auto"])
def test_no_address_lets_ray_start_its_api_server(init, address):
    init.side_effect = lambda **_: seen.append((ray._private.node.Node.start_api_server, os.getenv("RAY_AUTH_TOKEN")))
    seen = []
    with cluster.connected(RunSettings(workers=2, ray_address=address)):
        [(start_api_server, token)] = seen
    assert isinstance(start_api_server, mock.Mock)
    assert bool(token) == (init.call_args.kwargs["address"] == "local") == (address != "auto")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("node.Node.start_head_processes", lambda node: node.start_servers(), "cannot be kept from starting its API"),
        ("node.Node.start_head_processes", None, "cannot be kept from starting its API"),
        ("ray_constants.ENABLE_RAY_CLUSTER", True, "would listen beyond loopback"),
    ],
)
def test_a_ray_that_would_not_stay_private_is_not_started(init, monkeypatch, name, value, message):
    monkeypatch.setattr(f"ray._private.{name}", value)
    with pytest.raises(InputError, match=message), cluster.connected(RunSettings(workers=2)):
        pass
    init.assert_not_called()


def test_one_machine_takes_few_workers(monkeypatch):
    monkeypatch.setattr(cluster, "_cores", lambda: 16)
    cluster.check_cluster(EngineSettings(), RunSettings(workers=16))
    cluster.check_cluster(EngineSettings(), RunSettings(workers=17, ray_address="auto"))
    with pytest.raises(InputError, match="one machine takes 16 at most"):
        cluster.check_cluster(EngineSettings(), RunSettings(workers=17))
