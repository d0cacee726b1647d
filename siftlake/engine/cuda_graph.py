"""Replaying a training step as a CUDA graph, and bounding how far the host runs ahead of the device."""

import warnings
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

WARMUP_STEP_COUNT = 3  # eager steps before a capture, which create optimiser state, constants and library handles
SYNCHRONISATION_WARNING = "called a synchronizing CUDA operation"
MAX_QUEUED_SECONDS = 0.05
MAX_QUEUED_STEPS = 16


class GraphedFunction:
    """Calls one function on batches of host tensors: eagerly at first, and then by replaying a CUDA graph.

    A change of the phase or of the shapes starts a new warm-up. A function that synchronises cannot be captured, and
    stays eager: some timm models do that.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self.signature: Hashable = None
        self.inputs: list[Tensor] = []
        self.graph: torch.cuda.CUDAGraph | None = None
        self.eager_call_count = 0
        self.is_capturable = True

    def __call__(self, function: Callable[[list[Tensor]], None], batch: Sequence[Tensor], phase: Hashable) -> None:
        """`function` is not stored: a reference cycle would let the garbage collector free a graph during a capture."""
        signature = phase, tuple((tensor.shape, tensor.dtype) for tensor in batch)
        if signature != self.signature:
            torch.cuda.synchronize(self.device)  # the previous graph may still be running
            self.signature, self.graph, self.eager_call_count = signature, None, 0
            self.inputs = [torch.empty_like(tensor, device=self.device) for tensor in batch]
        for destination, source in zip(self.inputs, batch, strict=True):
            destination.copy_(source, non_blocking=True)
        if self.graph is None and self.is_capturable and self.eager_call_count >= WARMUP_STEP_COUNT:
            self.graph = self._capture_graph(partial(function, self.inputs))
        if self.graph is None:
            self._call_eagerly(partial(function, self.inputs))
        else:
            self.graph.replay()

    def _call_eagerly(self, function: Callable[[], None]) -> None:
        """Run on the capture's stream, because workspaces and cached memory belong to a stream."""
        self.eager_call_count += 1
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            if self.eager_call_count == WARMUP_STEP_COUNT:
                self.is_capturable = not _detect_synchronisation(function)
            else:
                function()
        torch.cuda.current_stream(self.device).wait_stream(self.stream)

    def _capture_graph(self, function: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # The default error mode would forbid the loading threads to allocate pinned memory during the capture.
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            function()
        return graph


def _detect_synchronisation(function: Callable[[], None]) -> bool:
    """Call `function`, and return whether it made the host wait for the device."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as records:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    return any(SYNCHRONISATION_WARNING in str(record.message) for record in records)


class StepQueue:
    """The steps that the host has launched and `device` has not finished. On a CPU there are none.

    The queue is long enough to keep the device busy, and short enough for the host's clock to describe the device.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.events: deque[torch.cuda.Event] = deque()

    def add_step(self, mean_step_seconds: float) -> None:
        """Record the step just launched, and wait for earlier ones that exceed `MAX_QUEUED_SECONDS` of work."""
        if self.device.type == "cuda":
            self.events.append(torch.cuda.current_stream(self.device).record_event())
            max_length = min(MAX_QUEUED_STEPS, 1 + int(MAX_QUEUED_SECONDS / mean_step_seconds))
            while len(self.events) > max_length:
                self.events.popleft().synchronize()

    def wait_until_empty(self) -> None:
        while self.events:
            self.events.popleft().synchronize()
