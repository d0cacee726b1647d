"""Groups of options that several commands share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from siftlake import defaults
from siftlake.commands.base import CommandOptions, Option, PathArgument

EncoderFunction = Callable[[list[Any]], Any]  # from PIL images to an array or tensor with one row for each
BatchSize = Annotated[int, Option("Number of samples to label next.", flags=("-n",))]
StrategyName = Annotated[str, Option("herding, rare, margin, entropy, k-center, typiclust, badge or random.", "NAME")]


def build_selection_condition(where: str | None, subset: str | None) -> str | None:
    """Return the SQL predicate for the samples that match `where` and are in `subset`. None is no restriction."""
    if subset is None:
        return where
    escaped_name = subset.replace("'", "''")
    condition = f"id IN (FROM subset('{escaped_name}'))"
    return condition if where is None else f"{condition} AND (\n{where}\n)"


@dataclass(frozen=True, kw_only=True)
class DatasetOption(CommandOptions):
    dataset: Annotated[str | None, Option("The data set; optional when the lake has only one.", "NAME")] = None


@dataclass(frozen=True, kw_only=True)
class DatasetFilterOption(CommandOptions):
    dataset: Annotated[str | None, Option("Restrict to this data set; by default all of them.", "NAME")] = None


@dataclass(frozen=True, kw_only=True)
class WhereOption(CommandOptions):
    where: Annotated[str | None, Option("Only samples that match this condition, as in \"label = 'cat'\".", "SQL")] = (
        None
    )
    subset: Annotated[str | None, Option("Only the samples of this saved subset.", "NAME")] = None

    def __post_init__(self) -> None:
        """Move `subset` into `where`, so that commands handle only that."""
        if self.subset is not None:
            object.__setattr__(self, "where", build_selection_condition(self.where, self.subset))
            object.__setattr__(self, "subset", None)


@dataclass(frozen=True, kw_only=True)
class LabelSetOption(CommandOptions):
    label_set: Annotated[str, Option("Which of the data set's label sets to use.", "NAME")] = defaults.LABEL_SET


@dataclass(frozen=True, kw_only=True)
class SelectionOptions(WhereOption, LabelSetOption, DatasetOption):
    """Some samples of one data set, with one label set."""


@dataclass(frozen=True, kw_only=True)
class SeedOption(CommandOptions):
    seed: Annotated[int, Option("Seed of every random choice.", bounds=(0, defaults.MAX_SEED))] = defaults.SEED


@dataclass(frozen=True, kw_only=True)
class DryRunOption(CommandOptions):
    dry_run: Annotated[bool, Option("Report what would happen, and write nothing.")] = False


@dataclass(frozen=True, kw_only=True)
class DeviceOption(CommandOptions):
    device: Annotated[str, Option("auto uses CUDA when a usable GPU is present.", "auto|cpu|cuda")] = defaults.DEVICE


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(DeviceOption):
    checkpoint: Annotated[PathArgument, Option("A SAM 2 model's hub name or directory.", "NAME")] = (
        defaults.SAM_CHECKPOINT
    )


@dataclass(frozen=True, kw_only=True)
class ClusterOption(CommandOptions):
    ray: Annotated[str | None, Option("Run on this Ray cluster: HOST:PORT, or auto.", "ADDRESS")] = None


@dataclass(frozen=True, kw_only=True)
class ModelOption(CommandOptions):
    model: Annotated[str | None, Option("Any model in the lake; by default the current one.", "ID")] = None


@dataclass(frozen=True, kw_only=True)
class EncoderOptions(DeviceOption):
    encoder: Annotated[
        PathArgument | EncoderFunction | None,
        Option(
            "A timm or transformers model's name or directory, an .onnx file, a pretrain run, or a .parquet or .npz "
            "file of embeddings; in Python, also a function. "
            "By default the data set's active encoder, which is initially DINOv2-small.",
            "NAME",
        ),
    ] = None
    precision: Annotated[
        str, Option("auto picks the fastest that passes the fidelity check.", "auto|int8-merged|int8|bf16|fp16|fp32")
    ] = defaults.PRECISION


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(DeviceOption):
    minutes: Annotated[float | None, Option("Time budget; 10 unless --epochs is given.", "M")] = None
    epochs: Annotated[int | None, Option("Maximum number of passes over the images.", "N")] = None
    size: Annotated[int | None, Option("Longer side of the input; by default chosen from the data.", "PX")] = None
    batch: Annotated[int | None, Option("Images per step on each device.", "N")] = None
    devices: Annotated[int, Option("Number of GPUs to use.", "N")] = 1
    tensorboard: Annotated[PathArgument | None, Option("Write the training curves here for TensorBoard.", "DIR")] = None
    mlflow: Annotated[str | None, Option("Log the training curves to this MLflow tracking server.", "URI")] = None
