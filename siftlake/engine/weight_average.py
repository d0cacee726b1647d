"""An exponential moving average of a module's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

UPDATES_PER_HORIZON = 8  # more frequent updates cost time, and hardly change the average


class WeightAverage:
    """Averages the trainable parameters and the normalisation statistics of `module`.

    The horizon, which is the mean age of the averaged weights, is `horizon_fraction` of the steps so far. It therefore
    scales with the length of the run, and the initial weights are soon forgotten. 0 disables averaging.
    """

    def __init__(self, module: nn.Module, horizon_fraction: float) -> None:
        statistics = [
            buffer for name, buffer in module.named_buffers() if name.endswith(("running_mean", "running_var"))
        ]
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.horizon_fraction = horizon_fraction
        self.sources = [tensor.detach() for tensor in (*parameters, *statistics)] if horizon_fraction else []
        self.averages = [tensor.clone() for tensor in self.sources]

    def update(self, step_index: int) -> None:
        """Add the weights after step `step_index`, if an update is due. It does not synchronise with the device."""
        horizon = self.horizon_fraction * step_index
        interval = max(1, int(horizon / UPDATES_PER_HORIZON))
        if self.sources and step_index % interval == 0:
            torch._foreach_lerp_(self.averages, self.sources, interval / (interval + horizon))

    def load_averages(self, averages: list[Tensor]) -> None:
        _copy_tensors(self.averages, averages)

    def copy_to_module(self) -> None:
        _copy_tensors(self.sources, self.averages)

    @contextmanager
    def apply_temporarily(self) -> Iterator[None]:
        """Give the module the averaged weights within the context. The tensors keep their addresses."""
        originals = [tensor.clone() for tensor in self.sources]
        self.copy_to_module()
        try:
            yield
        finally:
            _copy_tensors(self.sources, originals)


def _copy_tensors(destinations: list[Tensor], sources: list[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
