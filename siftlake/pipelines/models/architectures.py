"""The registry of architectures: for each value of the `architecture` column, its model class and capabilities."""

from dataclasses import dataclass

from siftlake import defaults
from siftlake.errors import get_choice
from siftlake.lake.schema import IMPORTED_ARCHITECTURE
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.imported_model import ImportedModel
from siftlake.pipelines.models.network_model import NetworkModel
from siftlake.pipelines.models.probe_model import PROBE, ProbeModel
from siftlake.pipelines.models.temporal_model import TemporalModel
from siftlake.tasks import CLASSIFY, DETECT, INSTANCE, SEGMENT, TAG

REGIONS = "regions"


@dataclass(frozen=True)
class Architecture:
    """How models of one architecture are loaded, and what `train` and `export` can do with them."""

    model_class: type[Model]
    trainable_tasks: tuple[str, ...] = ()  # the tasks for which `train --architecture` accepts it
    supports_onnx: bool = False
    supports_multi_task: bool = False  # whether `train --also` accepts it

    @property
    def is_temporal(self) -> bool:
        """Whether it predicts from clips of video frames."""
        return issubclass(self.model_class, TemporalModel)


ARCHITECTURES = {
    PROBE: Architecture(ProbeModel, supports_onnx=True),  # `train` fits one for class labels and for tags
    defaults.ARCHITECTURE: Architecture(
        NetworkModel, (CLASSIFY, TAG, SEGMENT, DETECT, INSTANCE), supports_onnx=True, supports_multi_task=True
    ),
    "gru": Architecture(TemporalModel, (CLASSIFY,)),
    "flow": Architecture(TemporalModel, (CLASSIFY,)),
    "deeplabv3": Architecture(NetworkModel, (SEGMENT,), supports_onnx=True),
    REGIONS: Architecture(NetworkModel, (SEGMENT,)),
    IMPORTED_ARCHITECTURE: Architecture(ImportedModel),
}
# Any other name is the hub name or the directory of a transformers detector.
TRANSFORMERS_DETECTOR = Architecture(NetworkModel, (DETECT,), supports_onnx=True)


def get_architecture(name: str) -> Architecture:
    """Return the registered architecture `name`, or else that of a transformers detector."""
    return ARCHITECTURES.get(name, TRANSFORMERS_DETECTOR)


def check_trainable(name: str, task: str) -> None:
    """Raise SiftlakeError, listing the choices, unless the architecture `name` can be trained for `task`."""
    if task not in get_architecture(name).trainable_tasks:
        choices = {key: entry for key, entry in ARCHITECTURES.items() if task in entry.trainable_tasks}
        get_choice(f"architecture for --task {task}", name, choices)
