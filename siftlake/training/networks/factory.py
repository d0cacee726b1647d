"""Creating a network for an architecture, and loading a saved one."""

from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file

from siftlake.training.networks.base import HEADS, EncoderHeadNetwork, Network
from siftlake.training.networks.transformers_detector import TransformersDetector
from siftlake.training.runtime import ModelConfig


def create_network(task: str, encoder: str, architecture: str) -> Network:
    """Create an unconfigured network. `architecture` is one of the task's `HEADS`, or a transformers detector."""
    if architecture in HEADS[task]:
        return EncoderHeadNetwork(encoder, architecture)
    return TransformersDetector(architecture)


def load_network(directory: Path, config: ModelConfig, architecture: str) -> Network:
    """Load the network that `Network.save` wrote to `directory`, in eval mode on the CPU."""
    if architecture not in HEADS[config.task]:
        detector = TransformersDetector(str(directory))
        detector.configure(config)
        return detector.eval()
    network, head_path = EncoderHeadNetwork(str(directory / "encoder"), architecture), directory / "head.safetensors"
    with safe_open(head_path, "pt") as file:
        metadata = file.metadata() or {"decoder": "pixel_branch", "last_stage": "used"}  # none up to lake format 4
    network.decoder_name = metadata["decoder"]
    if metadata["last_stage"] == "skipped":
        network.skip_last_stage()
    network.configure(config)
    network.head.load_state_dict(load_file(head_path))
    return network.eval()
