"""Runs a Ray cluster until standard input closes: on loopback, behind a token, and in touch with no other host."""

import logging
import os
import sys
from unittest import mock

import ray
import ray._private.node

node = ray._private.node.Node
assert "start_api_server" in node.start_head_processes.__code__.co_names, "this Ray's API server cannot be kept off"
assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "this Ray would listen beyond loopback"
assert (os.environ["RAY_USAGE_STATS_ENABLED"], os.environ["RAY_AUTH_MODE"]) == ("0", "token")

# Ray's API server queries cloud metadata addresses even with statistics off, and so does its search for a TPU.
with mock.patch.object(node, "start_api_server"):
    try:
        options = {"num_cpus": 2, "resources": {"TPU": 0}, "include_dashboard": False, "logging_level": logging.ERROR}
        print(ray.init(address="local", log_to_driver=False, **options).address_info["gcs_address"], flush=True)
        sys.stdin.read()
    finally:
        ray.shutdown()
