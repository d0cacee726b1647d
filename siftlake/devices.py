"""Chooses between the CPU and CUDA. A GPU counts only if the library that needs it can run a kernel on it."""

import ctypes
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from siftlake import defaults
from siftlake.errors import SiftlakeError, get_choice, get_first_line

FAISS_PROBE = """
import faiss, numpy
vectors = numpy.eye(8, dtype="float32")
index = faiss.index_cpu_to_all_gpus(faiss.IndexFlatIP(8))
index.add(vectors)
raise SystemExit(index.search(vectors, 1)[1].ravel().tolist() != list(range(8)))
"""
FAISS_PROBE_TIMEOUT_SECONDS = 120

_requested_device: ContextVar[str] = ContextVar("requested_device", default=defaults.DEVICE)


def resolve_device(name: str) -> str:
    """Return "cpu" or "cuda" for the `--device` value `name`. Raise if it is unknown, or is an unusable "cuda"."""
    check_device_name(name)
    if name == "cpu":
        return "cpu"
    failure = _find_cuda_failure()
    if failure and name == "cuda":
        raise SiftlakeError(f"No CUDA device is available: {failure}. Leave out --device, or pass --device cpu.")
    return "cpu" if failure else "cuda"


def check_device_name(name: str) -> None:
    """Raise if `name` is not a value of `--device`."""
    get_choice("device", name, dict.fromkeys(("auto", "cpu", "cuda")))


@contextmanager
def restrict_device(name: str | None) -> Iterator[None]:
    """Apply the `--device` value `name` to every neighbour graph in the block. None keeps the enclosing value."""
    token = _requested_device.set(name or _requested_device.get())
    try:
        yield
    finally:
        _requested_device.reset(token)


def can_faiss_use_gpu() -> bool:
    """Return whether the running command allows a GPU and FAISS can search on one."""
    return _requested_device.get() != "cpu" and _has_cuda_driver() and _probe_faiss_gpu()


def can_torch_use_gpu() -> bool:
    """Return whether the running command allows a GPU and PyTorch can run a kernel on one."""
    return _requested_device.get() != "cpu" and _find_cuda_failure() is None


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


@cache
def _probe_faiss_gpu() -> bool:
    """Search in a child process, because FAISS aborts the process on a GPU that it does not support."""
    command = [sys.executable, "-P", "-c", FAISS_PROBE]
    try:
        return subprocess.run(command, capture_output=True, timeout=FAISS_PROBE_TIMEOUT_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def _find_cuda_failure() -> str | None:
    """Return why PyTorch cannot use CUDA, or None if it can. PyTorch is imported only where a driver exists."""
    if not _has_cuda_driver():
        return "no NVIDIA driver is installed"
    import torch

    # An unsupported architecture passes `is_available`, and fails only at the first kernel launch.
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device="cuda").add(1).item()
    except torch.OutOfMemoryError:
        return "its memory is full"
    except (RuntimeError, AssertionError) as error:  # a CPU-only build raises AssertionError
        return get_first_line(error)
    return None
