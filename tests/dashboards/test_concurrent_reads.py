"""Requests that arrive together neither repeat a computation nor wait for an unrelated one."""

import threading
from concurrent.futures import ThreadPoolExecutor

from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.lake.store import Lake

TIMEOUT_SECONDS = 30
COUNT_QUERY = "SELECT count(*) FROM _present"


def test_concurrent_requests_share_one_computation(small_lake):
    reader = CachedReader(Lake.open(small_lake))
    reader.refresh()
    barrier, computations = threading.Barrier(4, timeout=TIMEOUT_SECONDS), []

    def count_samples():
        computations.append(threading.get_ident())
        return reader.query_frame("photos", COUNT_QUERY).item()

    def request_count(_):
        barrier.wait()
        return reader.get_cached("count", "photos", ["samples"], count_samples)

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(request_count, range(4))) == [12] * 4
    assert len(computations) == 1


def test_a_query_finishes_during_a_vector_search(small_lake):
    reader = CachedReader(Lake.open(small_lake))
    reader.refresh()

    def count_samples():
        reader.refresh()
        return reader.query_frame("photos", COUNT_QUERY).item()

    with ThreadPoolExecutor(1) as executor:
        count = reader.read_snapshot(
            "photos", lambda _: executor.submit(count_samples).result(TIMEOUT_SECONDS), "vector search"
        )
    assert count == 12
