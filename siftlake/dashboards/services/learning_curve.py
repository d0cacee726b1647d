"""The Overview's learning curve. In a large lake, another process computes it and stores it in the cache.

It needs all embeddings in memory, which would hold up the page and stay in the server's heap.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import siftlake
from siftlake.cache_files import write_atomically
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.errors import SiftlakeError
from siftlake.lake.runs import get_table_versions, read_runs
from siftlake.lake.store import Lake, make_safe_file_name
from siftlake.pipelines.datasets.dataset_scope import POOL_TABLES
from siftlake.version import VERSION

INPUT_TABLES = (*POOL_TABLES, "models", "picks")

_workers: dict[Path, tuple[object, subprocess.Popen[bytes]]] = {}  # result file -> the requested version, its process
_workers_lock = threading.Lock()


def request_learning_curve(view: DatasetView) -> dict[str, Any] | None:
    """Return the fields of the result of `outlook`, or None while another process is computing them."""
    lake = view.reader.lake
    if not (view.read_snapshot(lambda snapshot: snapshot.uses_view_cache) and os.access(lake.root, os.W_OK)):
        return view.get_cached("outlook", INPUT_TABLES, lambda: asdict(siftlake.outlook(**view.scope)))
    path = _get_result_path(lake, view.dataset, view.label_set)
    version = [VERSION, view.reader.get_table_versions(view.dataset, INPUT_TABLES)]
    with _workers_lock:
        worker_version, worker = _workers.get(path, (None, None))
        if worker and worker.poll() is None:
            return None
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(path.read_bytes())
            if stored["version"] == version:
                return dict(stored["result"])
        if worker and worker.returncode and worker_version == version:
            raise SiftlakeError("The learning curve could not be computed. `siftlake outlook` shows the cause.")
        arguments = [sys.executable, "-P", "-m", __name__, lake.address, view.dataset, view.label_set]
        _workers[path] = version, subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return None


def _get_result_path(lake: Lake, dataset: str, label_set: str) -> Path:
    return lake.root / "cache" / "learning-curves" / f"{make_safe_file_name(f'{dataset}/{label_set}')}.json"


def _store_learning_curve(address: str, dataset: str, label_set: str) -> None:
    lake = Lake.open(address)
    with Lake(lake.root).lock("learning curve"):  # one at a time on this machine, to bound memory
        table_versions = get_table_versions(read_runs(lake), dataset, INPUT_TABLES)
        result = asdict(siftlake.outlook(lake, dataset=dataset, label_set=label_set))
        if table_versions == get_table_versions(read_runs(lake), dataset, INPUT_TABLES):
            with write_atomically(_get_result_path(lake, dataset, label_set)) as file:
                file.write(json.dumps({"version": [VERSION, table_versions], "result": result}).encode())


if __name__ == "__main__":
    _store_learning_curve(*sys.argv[1:])
