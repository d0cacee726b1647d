"""Exporting a network as one ONNX file, which is verified against PyTorch."""

import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from siftlake.arrays import Floats, Pixels
from siftlake.engine.devices import enter_inference_mode
from siftlake.engine.trainable_module import convert_to_float_images, normalise_images
from siftlake.errors import SiftlakeError, get_first_line
from siftlake.ssl.torch_models import load_torch_model
from siftlake.tasks import TASK_SPECS
from siftlake.training.runtime import create_onnx_session

ENCODER_OUTPUT_NAMES = ("vectors",)
MAX_OUTPUT_DIFFERENCE = 0.01


class ExportableEncoder(nn.Module):
    """Maps uint8 (n, size, size, 3) images to unit vectors, or with `probe_weights` to class probabilities."""

    def __init__(self, encoder: str, probe_weights: Floats | None = None, is_multi_label: bool = False) -> None:
        super().__init__()
        self.is_multi_label = is_multi_label
        self.model, self.spec = load_torch_model(encoder)
        self.probe = None if probe_weights is None else nn.Parameter(torch.from_numpy(probe_weights))

    def forward(self, images: Tensor) -> tuple[Tensor]:
        inputs = normalise_images(convert_to_float_images(images), self.spec.mean, self.spec.std)
        vectors = nn.functional.normalize(self.model(inputs))
        if self.probe is None:
            return (vectors,)
        logits = vectors @ self.probe[:, :-1].T + self.probe[:, -1]
        return (logits.sigmoid() if self.is_multi_label else logits.softmax(dim=1),)


def write_onnx(network: nn.Module, task: str, tiles: Pixels, path: Path) -> float:
    """Export `network` to `path` with a dynamic batch size. `task` is a task name, or "embed" for an encoder.

    Return the largest absolute difference between the outputs of ONNX Runtime and PyTorch on `tiles`.
    """
    output_names = ENCODER_OUTPUT_NAMES if task == "embed" else TASK_SPECS[task].output_names
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    example_batch = torch.from_numpy(tiles[[0, -1]])
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                network.eval(),
                (example_batch,),
                path,
                input_names=["images"],
                output_names=list(output_names),
                dynamic_shapes=({0: "batch"},),
                external_data=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise SiftlakeError(
            f"PyTorch cannot export this network to ONNX: {get_first_line(error.__cause__ or error)}. "
            "Train with another --encoder."
        ) from error
    _remove_node_metadata(path)
    with enter_inference_mode(network, half=False):
        torch_outputs = network(torch.from_numpy(tiles))
    onnx_outputs = create_onnx_session(path).run(None, {"images": tiles})
    output_pairs = zip(torch_outputs, onnx_outputs, strict=True)
    difference = max(float(np.abs(expected.numpy() - actual).max()) for expected, actual in output_pairs)
    if not difference <= MAX_OUTPUT_DIFFERENCE:
        raise SiftlakeError(f"The ONNX file differs from the model by {difference:.3f}. Train with another --encoder.")
    return difference


def _remove_node_metadata(path: Path) -> None:
    """Remove the stack traces that PyTorch attaches to each node, because they contain local file paths."""
    import onnx

    model = onnx.load(path)
    for node in model.graph.node:
        del node.metadata_props[:]
    onnx.save(model, path)
