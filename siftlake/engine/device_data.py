"""Copying on-disk arrays to the training device."""

from collections.abc import Sequence

import torch

from siftlake.engine.devices import get_data_capacity
from siftlake.engine.memmap_array import MemmapArray

UPLOAD_BYTES = 2**27  # per copy, which bounds the host's memory


def upload_arrays(arrays: Sequence[MemmapArray], device: torch.device) -> list[torch.Tensor] | None:
    """Return `arrays` as tensors on `device`, or None if together they exceed its capacity for data."""
    if sum(array.byte_count for array in arrays) > get_data_capacity(device.type):
        return None
    return [_upload_array(array, device) for array in arrays]


def _upload_array(array: MemmapArray, device: torch.device) -> torch.Tensor:
    tensor = torch.empty((len(array), *array.shape), dtype=getattr(torch, array.dtype), device=device)
    row_count = max(1, UPLOAD_BYTES * len(array) // array.byte_count)
    for start in range(0, len(array), row_count):
        tensor[start : start + row_count] = torch.from_numpy(array[start : start + row_count])
    return tensor
