"""A GPU that is visible but unusable: the driver loads, and every CUDA call fails."""

import ctypes

import numpy as np
import pytest
import torch

from siftlake import SiftlakeError, devices
from siftlake.engine.devices import use_seed


@pytest.fixture
def unusable_gpu(monkeypatch):
    def fail_initialisation():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    load_library = ctypes.CDLL
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, *rest, **options: name == "libcuda.so.1" or load_library(name, *rest, **options)
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", fail_initialisation)
    devices._probe_faiss_gpu.cache_clear()
    yield
    devices._probe_faiss_gpu.cache_clear()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a usable GPU")
def test_auto_falls_back_to_the_cpu_and_cuda_names_the_cause(unusable_gpu):
    assert devices.resolve_device("auto") == "cpu"
    with pytest.raises(SiftlakeError, match="too old"):
        devices.resolve_device("cuda")


def test_seeding_does_not_initialise_the_gpu(unusable_gpu):
    state = torch.get_rng_state()
    with use_seed(3):
        sample = torch.rand(2)
    assert torch.equal(sample, torch.rand(2, generator=torch.Generator().manual_seed(3)))
    assert torch.equal(state, torch.get_rng_state())


def test_a_faiss_abort_leaves_the_search_on_the_cpu(unusable_gpu, monkeypatch):
    pytest.importorskip("faiss")
    from siftlake.index import graph, vector_index

    monkeypatch.setattr(devices, "FAISS_PROBE", "import os; os.abort()")
    monkeypatch.setattr(vector_index, "EXACT_LIMIT", 10)
    vectors = np.repeat(np.eye(32, dtype=np.float32), 2, axis=0)
    assert graph.build_neighbour_graph(vectors, 1).rows[:, 0].tolist() == [row ^ 1 for row in range(64)]


def test_device_cpu_keeps_faiss_off_a_working_gpu(unusable_gpu, monkeypatch):
    monkeypatch.setattr(devices, "FAISS_PROBE", "pass")
    for name, expected in {"cpu": False, "auto": True, "cuda": True}.items():
        with devices.restrict_device(name), devices.restrict_device(None):
            assert devices.can_faiss_use_gpu() == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_auto_selects_cuda_where_it_works():
    assert devices.resolve_device("auto") == "cuda"
