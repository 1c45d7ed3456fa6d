"""Tests that use the `cluster` fixture run in one child pytest, cut off from the network."""

import importlib.util
import os
import socket
import subprocess
import sys

import pytest

from fastemb.ray import distribute
from tests import loopback

from .twins import Twins, compile_kernels, zoo


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Outside the isolation, one test stands for all the selected ones that need Ray."""
    chosen = [item for item in items if "cluster" in getattr(item, "fixturenames", ())]
    if loopback.is_isolated() or not chosen:
        return

    def run_in_isolation():
        if not importlib.util.find_spec("ray"):
            pytest.skip("needs ray")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        command += [f"{item.path}::{item.name}" for item in chosen]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        done = subprocess.run(
            loopback.isolated(command), env=environment, capture_output=True, text=True
        )
        print(done.stdout, done.stderr)
        if done.returncode:
            pytest.fail("tests on the cluster failed; their output follows", pytrace=False)

    name = f"test_{len(chosen)}_on_an_isolated_cluster"
    stand_in = pytest.Function.from_parent(chosen[0].parent, name=name, callobj=run_in_isolation)
    items[:] = [stand_in, *(item for item in items if item not in chosen)]  # the longest first


@pytest.fixture(scope="session")
def cluster():
    """Two nodes, each with two CPUs to reserve."""
    assert loopback.is_isolated()
    if os.environ[loopback.MODE] == "namespace":
        assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 2, "object_store_memory": 100 << 20}
    nodes = Cluster(initialize_head=True, head_node_args={"include_dashboard": False, **node})
    try:
        nodes.add_node(**node)
        ray.init(address=nodes.address)
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()


@pytest.fixture(scope="session")
def twins(cluster):
    """A local collection and its copy on three shards. Tests do the same to both.

    An actor takes seconds to start, so most tests share these.
    """
    compile_kernels()
    local = zoo()
    with distribute(local, num_shards=3, num_cpus=0) as remote:
        yield Twins(local, remote)
