"""A real Ray cluster of two nodes on this machine."""

import multiprocessing
import os
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import siftlake
from siftlake import SiftlakeError
from tests.support.basics import create_class_directories, query_rows, write_file
from tests.support.s3_server import find_free_ports
from tests.support.videos import write_video


@contextmanager
def start_cluster():
    # The second variable keeps Ray on the loopback address.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    from ray.cluster_utils import Cluster

    node_options = {"num_cpus": 1, "object_store_memory": 2**27}
    cluster = Cluster(
        initialize_head=True, head_node_args=node_options | {"include_dashboard": False}, enable_token_auth=False
    )
    cluster.add_node(**node_options)
    try:
        yield cluster
    finally:
        cluster.shutdown()


@pytest.mark.long
def test_a_cluster_gives_local_results_even_if_a_worker_is_killed(lake, tmp_path, tiny_vit):
    # After `ray.shutdown`, Ray's thread `worker.user_obj_freed_callback` can segfault during an unrelated later test.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(run_on_new_cluster, lake, tmp_path, tiny_vit).result()


def run_on_new_cluster(*arguments):
    with start_cluster() as cluster:
        compare_with_local_results(cluster, *arguments)


def compare_with_local_results(cluster, lake, tmp_path, tiny_vit):
    import psutil

    def kill_first_worker(step, done, total):
        if step.startswith("Embedding") and not killed_workers:
            children = (child for child in psutil.Process().children(recursive=True) if child.status() != "zombie")
            worker = next(child for child in children if "_Worker" in " ".join(child.cmdline()))
            worker.send_signal(signal.SIGKILL)
            killed_workers.append(worker)

    killed_workers = []
    root = create_class_directories(tmp_path / "set", 20)
    local_lake = tmp_path / "local"
    write_file(root / "red/bad.png", "text")
    write_video(root / "blue/clip.mp4")
    siftlake.ingest(local_lake, root, labels="folders")
    siftlake.ingest(lake, root, labels="folders", ray=cluster.address)
    (root / "red/000.png").unlink()
    siftlake.embed(local_lake, encoder=tiny_vit)
    result = siftlake.embed(lake, encoder=tiny_vit, ray=cluster.address, progress=kill_first_worker)
    assert list(result.skipped) == [str(root / "red/000.png")]
    assert killed_workers
    for query in (
        "SELECT * EXCLUDE (run, uri) FROM samples",
        "SELECT sample_id, label FROM labels",
        "SELECT uri FROM rejects",
    ):
        assert query_rows(lake, f"{query} ORDER BY 1") == query_rows(local_lake, f"{query} ORDER BY 1")
    cluster_vectors, local_vectors = (
        np.stack(siftlake.sql(path, "FROM embeddings ORDER BY 1")["vector"]) for path in (lake, local_lake)
    )
    assert cluster_vectors.shape == (62, 96)
    assert np.abs(cluster_vectors - local_vectors).max() < 1e-5

    siftlake.train(lake, minutes=0)
    siftlake.ingest(lake, create_class_directories(root, 3, start=50))
    lake_copy = shutil.copytree(lake, tmp_path / "lake_copy")
    assert siftlake.predict(lake, ray=cluster.address).images == 9
    siftlake.predict(lake_copy)
    query = "SELECT sample_id, label, round(confidence, 3) FROM predictions ORDER BY 1"
    assert query_rows(lake, query) == query_rows(lake_copy, query)


def test_an_unreachable_cluster_fails_fast(lake, photos):
    with pytest.raises(SiftlakeError, match="Connection refused"):
        siftlake.ingest(lake, photos, ray=f"127.0.0.1:{find_free_ports(1)[0]}")
