"""Checks, without a GPU, that a training step neither synchronises with its device nor changes between batches.

Tensors on the `meta` device have no values, so `item`, `nonzero` and Boolean indexing raise errors by themselves. The
modes below add the operations that `meta` accepts although they would synchronise on a GPU.
"""

import copy
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from siftlake.engine.training_step import TrainingStep, move_module

TENSOR_FACTORIES = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)


class HostDataDetector(TorchFunctionMode):
    """Fails when Python or NumPy data would be copied to the device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            assert not any(isinstance(index, list | np.ndarray) for index in indices), "an index is on the host"
            if len(args) == 3 and any(torch.is_tensor(index) for index in indices):
                assert torch.is_tensor(args[2]), "assigning a Python number at a tensor index copies it to the device"
        result = function(*args, **(kwargs or {}))
        if function in TENSOR_FACTORIES and result.is_meta:
            data = args[function is torch.Tensor.new_tensor]
            assert torch.is_tensor(data), f"{function.__name__} copies a constant to the device; use get_constant"
        return result


class OperationRecorder(TorchDispatchMode):
    """Records each operation with its shapes and scalar arguments, and fails on those that synchronise."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        arguments = tree_leaves((args, kwargs))
        if "index_put" in operation.name():
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "assignment by a Boolean mask"
        result = operation(*args, **(kwargs or {}))
        tensors = [item for item in (*arguments, *tree_leaves(result)) if torch.is_tensor(item)]
        if any(tensor.is_meta for tensor in tensors):
            assert all(tensor.is_meta or not tensor.ndim for tensor in tensors), f"{operation} reads a host tensor"
            self.operations.append((str(operation), [describe_argument(item) for item in arguments]))
        return result


def describe_argument(argument):
    if not torch.is_tensor(argument):
        return repr(argument)
    return (argument.shape, argument.dtype) if argument.is_meta else argument.item()


def assert_static_step(module, batch_size=2, schedule_fraction=0.5):
    """Run whole training steps of a copy of `module` on `meta`, and fail unless a CUDA graph could replay them."""
    assert module.has_static_step
    module = copy.deepcopy(module)
    move_module(module.train(), "meta")
    module.upload_data(torch.device("meta"))
    rng = np.random.default_rng(0)
    batches = [module.load_batch(np.sort(rng.choice(module.row_count, batch_size)), rng) for _ in range(3)]
    assert all(torch.is_tensor(item) for batch in batches for item in batch), "a batch has an item that is no tensor"
    step = TrainingStep(module)
    # The fused kernel has a `meta` implementation, but AdamW's list of supported devices omits it.
    with mock.patch("torch.optim.adam._device_dtype_check_for_fused"):
        step.run(batches[0], schedule_fraction)  # the warm-up may create constants
    first, second = (record_step(step, batch, schedule_fraction) for batch in batches[1:])
    for expected, actual in zip(first, second, strict=True):
        assert actual == expected, f"the step depends on the batch: {expected} became {actual}"


def record_step(step, batch, schedule_fraction):
    batch = [tensor.to("meta") for tensor in batch]
    with HostDataDetector(), OperationRecorder() as recorder:
        step.run(batch, schedule_fraction)
    return recorder.operations
