"""The job on a Ray cluster of two nodes on this machine. It needs the `ray` extra, and takes two minutes."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import pdfs
from support.requests import eventually, noise


@pytest.fixture
def cluster(monkeypatch):
    """It stays on the loopback interface. Its dashboard process would look for a cloud's metadata service."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray would save one in the home folder
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    utilities = pytest.importorskip("ray.cluster_utils")
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    cluster = utilities.Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
        yield cluster
    finally:
        cluster.shutdown()


def engines():
    return [child for child in psutil.Process().children(recursive=True) if child.name().startswith("ray::MapWorker")]


@pytest.mark.slow
def test_a_cluster_gives_the_same_lines_though_a_worker_and_then_a_node_die(cluster, vergence, tiny, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for seed in range(200):
        noise(56, 56, seed).save(folder / f"{seed}.png")
    (folder / "report.pdf").write_bytes(pdfs.greys(1, 200))
    (folder / "broken.png").touch()
    flags = ("--model", tiny("qwen2_vl"), "--deterministic", "--max-tokens", 60, "--concurrency", 2)
    command = ("batch", folder, "--prompt", "What?", *flags, "--out")
    alone, shared = tmp_path / "alone.jsonl", tmp_path / "shared.jsonl"

    def do_harm():
        eventually(lambda: shared.exists() and shared.read_bytes().count(b"\n") > 20, 600)
        victim, _ = engines()
        victim.kill()
        eventually(lambda: shared.read_bytes().count(b"\n") > 100, 600)
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)

    with ThreadPoolExecutor(1) as thread:
        harm = thread.submit(do_harm)
        status, printed, said = vergence(*command, shared, "--ray", cluster.address)
        assert status == 1 and "202 done, 1 failed" in printed, said
        harm.result()
    assert "on 2 engines" in said and "A worker was lost" in said
    vergence(*command, alone)
    assert shared.read_bytes() == alone.read_bytes()
