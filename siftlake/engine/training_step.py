"""One optimisation step. It never makes the host wait for the device, so that it can be captured as a CUDA graph."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from siftlake.engine.cuda_graph import GraphedFunction
from siftlake.engine.devices import get_fast_half_dtypes
from siftlake.engine.trainable_module import TrainableModule
from siftlake.engine.winograd import find_winograd_layers, use_winograd

WARMUP_FRACTION = 0.05  # of the schedule
WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 3.0  # the norm to which gradients are clipped


def move_module(module: nn.Module, device: torch.device | str) -> None:
    """Move `module` to `device`, with channels-last convolution weights. Buffers keep their layout."""
    for parameter in module.to(device).parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)


def compute_rate_factor(schedule_fraction: float) -> float:
    """Return the learning rate relative to its peak: a linear warm-up, and cosine annealing."""
    return min(1, 0.05 + schedule_fraction / WARMUP_FRACTION) * (1 + math.cos(math.pi * schedule_fraction)) / 2


class TrainingStep:
    """The forward pass, backward pass, gradient clipping and AdamW update of `module`, which is on its device.

    `wrapper` is called in place of `module` in distributed training. `use_graph` allows a static step to be captured.
    """

    def __init__(self, module: TrainableModule, wrapper: nn.Module | None = None, use_graph: bool = False) -> None:
        self.module = module
        self.forward_module = module if wrapper is None else wrapper
        self.device = next(module.parameters()).device
        self.half_dtype = next(iter(get_fast_half_dtypes(self.device.type)), None)
        is_cpu_fp32 = self.device.type == "cpu" and self.half_dtype is None
        self.winograd_layers = find_winograd_layers(module) if is_cpu_fp32 else []
        self.scaler = torch.amp.GradScaler("cuda", enabled=self.half_dtype == torch.float16)
        self.optimizer = _create_optimizer(module)
        self.parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        # A graph reads and writes fixed addresses, so these tensors are only ever updated in place.
        self.peak_rates = torch.tensor([group["lr"] for group in self.optimizer.param_groups], device=self.device)
        self.learning_rates = self.peak_rates.clone()
        self.schedule_fraction = torch.zeros((), device=self.device)
        self.loss_sum = torch.zeros((), device=self.device)
        self.loss_count = 0
        self._bind_learning_rates()
        is_graphed = use_graph and module.has_static_step and self.device.type == "cuda"
        self.graphed_update = GraphedFunction(self.device) if is_graphed else None

    def run(self, batch: Sequence[Any], schedule_fraction: float) -> None:
        """Launch a step on `batch`, which is a result of `load_batch`."""
        phase = self.module.enter_phase(schedule_fraction)
        self.schedule_fraction.fill_(schedule_fraction)
        torch.mul(self.peak_rates, compute_rate_factor(schedule_fraction), out=self.learning_rates)
        self.loss_count += 1
        if self.graphed_update:
            self.graphed_update(self._update_weights, batch, phase)
        else:
            self._update_weights(
                [item.to(self.device, non_blocking=True) if isinstance(item, Tensor) else item for item in batch]
            )

    @property
    def is_captured(self) -> bool:
        """Whether the latest step replayed a CUDA graph."""
        return self.graphed_update is not None and self.graphed_update.graph is not None

    def collect_mean_loss(self) -> float:
        """Return the mean loss since the previous call. It waits for the device."""
        mean_loss = float(self.loss_sum) / self.loss_count
        self.loss_sum.zero_()
        self.loss_count = 0
        return mean_loss

    def get_state(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self._bind_learning_rates()

    def _bind_learning_rates(self) -> None:
        for group, learning_rate in zip(self.optimizer.param_groups, self.learning_rates, strict=True):
            group["lr"] = learning_rate

    def _update_weights(self, batch: list[Any]) -> None:
        is_capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        for group in self.optimizer.param_groups:
            group["capturable"] = is_capturing  # the fused kernel is the same, but AdamW warns about a mismatch
        with self._enter_autocast(), use_winograd(self.winograd_layers):
            loss = self.forward_module(batch, self.schedule_fraction).float()
        self.scaler.scale(loss).backward()
        self.module.before_step(self.schedule_fraction)
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.loss_sum += loss.detach()

    def _enter_autocast(self) -> AbstractContextManager[Any]:
        if self.half_dtype is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.half_dtype, cache_enabled=False)  # a capture forbids the cache


def _create_optimizer(module: TrainableModule) -> torch.optim.Optimizer:
    """Create AdamW, without weight decay for biases and normalisation gains."""
    parameters_by_setting = defaultdict(list)
    for parameter, learning_rate in module.get_learning_rates():
        parameters_by_setting[learning_rate, WEIGHT_DECAY * (parameter.ndim > 1)].append(parameter)
    groups = [
        {"params": parameters, "lr": float(learning_rate), "weight_decay": weight_decay}
        for (learning_rate, weight_decay), parameters in parameters_by_setting.items()
    ]
    return torch.optim.AdamW(groups, fused=True)
