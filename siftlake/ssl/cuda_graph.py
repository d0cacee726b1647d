"""Replays a forward pass as one CUDA graph, so that its kernel launches do not compete for the GIL."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

type Forward = Callable[[Tensor], Tensor]


def capture_forward(forward: Forward, inputs: Tensor) -> Forward:
    """Return a function that equals `forward` for up to `len(inputs)` rows, and reuses `inputs` as its buffer.

    `forward` must treat rows independently. It is returned unchanged on a CPU, or if it cannot be captured.
    """
    if not inputs.is_cuda:
        return forward
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(inputs.device)  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream(inputs.device))
    with torch.cuda.stream(stream):  # also restores the current stream after a failed capture
        forward(inputs)  # libraries allocate their workspaces on first use, which a capture forbids
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = forward(inputs)
        except RuntimeError:  # the model synchronises with the host
            return forward
    lock = threading.Lock()

    def replay_graph(batch: Tensor) -> Tensor:
        with lock, torch.inference_mode():
            inputs[: len(batch)] = batch
            graph.replay()
            return outputs[: len(batch)].clone()

    return replay_graph
