"""Converting a PyTorch network to an OpenVINO graph, which is verified against it."""

import io
import tempfile
import warnings
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from siftlake.arrays import Pixels
from siftlake.engine.devices import enter_inference_mode
from siftlake.ssl.openvino_runtime import runtime
from siftlake.training.inference.compiled_graph import CompiledGraph, SerialisedGraph
from siftlake.training.runtime import Array

MAX_OUTPUT_DIFFERENCE = 0.001
MAX_MOVED_PEAK_FRACTION = 0.002  # of an output's values
NOISE_LEVEL_COUNT = 4


def convert_network(network: nn.Module, tile: Pixels) -> SerialisedGraph | None:
    """Return the graph of `network` for tiles of the size of the uint8 (height, width, 3) `tile`.

    Return None if the network cannot be converted, or if the graph's outputs for `tile` differ from the network's.
    """
    # Noise breaks the ties between a detector's cells in flat regions, which rounding would resolve differently.
    noise = np.random.default_rng(0).integers(0, NOISE_LEVEL_COUNT, (1, *tile.shape), np.uint8)
    tiles = tile ^ noise
    with enter_inference_mode(network, half=False):
        expected_outputs = network(torch.from_numpy(tiles))
        try:
            # A failing export prints its partial graph.
            with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
                model = _convert_program(torch.export.export(network, (torch.from_numpy(noise),)))
        except Exception:  # tracing and conversion report an unsupported operation through many unrelated types
            return None
    graph = _serialise_model(model)
    actual_outputs = CompiledGraph(graph, stream_count=1).compute_outputs(tiles)
    output_pairs = zip(expected_outputs, actual_outputs, strict=True)
    return graph if all(_is_equivalent(expected.numpy(), actual) for expected, actual in output_pairs) else None


def _convert_program(program: torch.export.ExportedProgram) -> Any:
    """Call OpenVINO's PyTorch frontend directly, because importing `convert_model` sends telemetry."""
    from openvino.frontend import FrontEndManager
    from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.mT.default):
        node.target, node.args = torch.ops.aten.transpose.int, (*node.args, -2, -1)  # the frontend has no rule for mT
    decoder = TorchFXPythonDecoder.from_exported_program(program, dynamic_shapes=False)  # must outlive `convert`
    frontend = FrontEndManager().load_by_framework("pytorch")
    return frontend.convert(frontend.load(decoder))


def _serialise_model(model: Any) -> SerialisedGraph:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "graph.xml")
        runtime.save_model(model, path, compress_to_fp16=False)
        return SerialisedGraph(np.fromfile(path, np.uint8), np.fromfile(path.with_suffix(".bin"), np.uint8))


def _is_equivalent(expected: Array, actual: Array) -> bool:
    """A detector's scores are 0 except at local maxima, and rounding may move a few of those to a neighbouring cell."""
    is_different = ~(np.abs(expected - actual) <= MAX_OUTPUT_DIFFERENCE)
    is_moved_peak = (expected == 0) != (actual == 0)
    return bool(is_moved_peak[is_different].all() and is_different.mean() <= MAX_MOVED_PEAK_FRACTION)
