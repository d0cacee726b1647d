"""Device selection, mixed precision, constants, seeding and out-of-memory errors for PyTorch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from siftlake.errors import SiftlakeError, check_minimum

MAX_DATA_MEMORY_FRACTION = 0.4  # of a GPU's free memory; the rest is for the network and its activations
MAX_HOST_DATA_BYTES = 2**30


@dataclass(frozen=True)
class DeviceConfig:
    """The devices to train on."""

    device: str = "cpu"  # "cpu" or "cuda"
    device_count: int = 1  # the number of GPUs, or of CPU processes

    def __post_init__(self) -> None:
        check_minimum("--devices", self.device_count, 1)
        if self.device == "cuda" and self.device_count > (gpu_count := torch.cuda.device_count()):
            raise SiftlakeError(f"--devices is {self.device_count}, and this machine has {gpu_count} GPUs.")


def get_data_capacity(device: str) -> int:
    """Return the size in bytes of the largest data set that training keeps in the memory of `device`."""
    return int(MAX_DATA_MEMORY_FRACTION * torch.cuda.mem_get_info()[0]) if device == "cuda" else MAX_HOST_DATA_BYTES


def get_fast_half_dtypes(device: str) -> tuple[torch.dtype, ...]:
    """Return the 16-bit dtypes that are faster than fp32 on `device`, with the widest exponent range first."""
    if device == "cuda":
        has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return (torch.bfloat16, torch.float16) if has_native_bf16 else (torch.float16,)
    return (torch.bfloat16,) if device == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else ()


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context without autocast. Unlike `torch.autocast`, it accepts the `meta` device."""
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


def get_constant(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return the (nested) tuple `values` as a tensor that is copied to `device` only once. It must not be modified."""
    if device.type == "cpu" or torch.compiler.is_compiling():  # a tracer's tensors must not enter the cache
        return torch.tensor(values, dtype=dtype, device=device)
    return _create_constant(values, device, dtype)


@cache  # unbounded, because CUDA graphs hold the addresses
def _create_constant(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


@contextmanager
def enter_inference_mode(module: torch.nn.Module, half: bool = True) -> Iterator[torch.device]:
    """Put `module` in eval mode without gradients, and yield its device. `half` enables autocast where it is faster."""
    device = next(module.parameters()).device
    was_training = module.training
    half_dtypes = get_fast_half_dtypes(device.type) if half else ()
    module.eval()
    try:
        with torch.no_grad(), torch.autocast(device.type, next(iter(half_dtypes), None), enabled=bool(half_dtypes)):
            yield device
    finally:
        module.train(was_training)


class DeviceMemoryError(SiftlakeError):
    """An allocation failed on the CPU or the GPU."""


@contextmanager
def translate_memory_errors(
    advice: str = "Pass a smaller --batch or --size, or choose a smaller network.",
) -> Iterator[None]:
    """Re-raise an allocation failure with `advice`. The outermost context's applies, since it knows the command."""
    try:
        yield
    except (MemoryError, RuntimeError, DeviceMemoryError) as error:
        is_memory_error = isinstance(error, MemoryError | torch.OutOfMemoryError | DeviceMemoryError)
        if not is_memory_error and "allocate memory" not in str(error):
            raise
        raise DeviceMemoryError(f"The device ran out of memory. {advice}") from error


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed PyTorch, and restore the caller's generator states afterwards. It never initialises CUDA."""
    is_cuda_initialised = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    with torch.random.fork_rng(range(torch.cuda.device_count()) if is_cuda_initialised else ()):
        torch.manual_seed(seed)
        yield
