"""The resolved settings of a `train` run, and the checks on its options."""

from collections.abc import Sequence
from dataclasses import dataclass

from siftlake import defaults
from siftlake.commands.models import TrainOptions
from siftlake.commands.shared import TrainingOptions
from siftlake.errors import SiftlakeError, get_choice
from siftlake.lake.queries import get_active_encoder_model
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.checkpoint_directory import check_training_options
from siftlake.pipelines.datasets.weight_store import resolve_encoder_source
from siftlake.pipelines.models.architectures import check_trainable, get_architecture
from siftlake.pipelines.training.curve_loggers import check_logger_options
from siftlake.ssl.encoder_kinds import detect_encoder_kind, read_adapter_config
from siftlake.tasks import CLASSIFY, get_task_spec

LOSSES = ("weighted", "focal")


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """`TrainOptions` with the defaults resolved. The fields are stored as the run's `settings`."""

    task: str
    minutes: float | None
    epochs: int | None
    encoder: str | None  # None for the active encoder
    architecture: str
    size: int | None
    batch: int | None
    loss: str
    background: bool
    flips: bool | None  # None: decided from the training data
    force: bool
    device: str
    devices: int
    where: str | None
    label_set: str
    also: Sequence[str]  # the other label sets of a multi-task network

    @classmethod
    def from_options(cls, options: TrainOptions, task: str, encoder: str | None) -> "TrainSettings":
        """Return the settings for `options`, with the resolved `task` and `encoder` name."""
        label_sets = [options.also] if isinstance(options.also, str) else options.also or ()
        return cls(
            task=task,
            minutes=resolve_minutes(options),
            epochs=options.epochs,
            encoder=encoder,
            architecture=options.architecture,
            size=options.size,
            batch=options.batch,
            loss=options.loss,
            background=options.background,
            flips=options.flips,
            force=options.force,
            device=options.device,
            devices=options.devices,
            where=options.where,
            label_set=options.label_set,
            also=[name for name in dict.fromkeys(label_sets) if name != options.label_set],
        )

    @property
    def label_sets(self) -> list[str]:
        """Every label set to train, the main one first."""
        return [self.label_set, *self.also]

    @property
    def requires_network(self) -> bool:
        """Whether the options ask for a network explicitly, so that a probe cannot replace it."""
        return bool(self.also) or get_architecture(self.architecture).is_temporal


def resolve_minutes(options: TrainingOptions) -> float | None:
    """Return the time budget: `minutes`, or the default if `epochs` is not set either. None means no limit."""
    return defaults.MINUTES if options.minutes is None and options.epochs is None else options.minutes


def check_shared_options(options: TrainingOptions) -> None:
    """Raise SiftlakeError if an option that `train` and `pretrain` share is out of range."""
    check_training_options(
        options.minutes, options.epochs, options.size, options.batch, options.device, options.devices
    )
    check_logger_options(options)


def validate_options(options: TrainOptions) -> None:
    """Raise SiftlakeError for invalid or conflicting options. Checks that need a task run only if one is passed."""
    check_shared_options(options)
    architecture = get_architecture(options.architecture)
    if options.minutes == 0 and (options.also or architecture.is_temporal):
        raise SiftlakeError("--minutes 0 fits only a probe, so it does not go with --also or this --architecture.")
    get_choice("loss", options.loss, dict.fromkeys(LOSSES))
    if options.task is not None:
        check_task_options(options, options.task)
    else:
        _check_multi_task(options, CLASSIFY)


def check_task_options(options: TrainOptions, task: str) -> None:
    """Raise SiftlakeError if `task` is unknown, or if one of the `options` does not apply to it."""
    task_spec = get_task_spec(task)
    _check_multi_task(options, task)
    check_trainable(options.architecture, task)
    if options.background and not task_spec.has_mask:
        raise SiftlakeError("--background is for --task segment. Leave it out.")
    if options.minutes == 0 and not task_spec.has_probe:
        raise SiftlakeError(
            f"For --task {task}, --minutes must be above 0. Only class labels and tags have a linear probe."
        )


def _check_multi_task(options: TrainOptions, task: str) -> None:
    is_supported = get_architecture(options.architecture).supports_multi_task and get_task_spec(task).has_class_label
    if options.also and not is_supported:
        raise SiftlakeError("--also is for class labels, with the default architecture. Leave one of them out.")


def get_trainable_encoder(snapshot: Snapshot) -> str:
    """Return the active encoder, or the base of an adapted one, if it can be fine-tuned, and otherwise the default."""
    name = get_active_encoder_model(snapshot)
    if name and (adapter_config := read_adapter_config(resolve_encoder_source(snapshot.lake, name))):
        return adapter_config.base_encoder
    return name if name and detect_encoder_kind(name) == "timm" else defaults.ENCODER
