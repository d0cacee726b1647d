"""Options of the commands that train and use models."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from siftlake import defaults
from siftlake.commands.base import Option, PathArgument, PathArguments
from siftlake.commands.data import DataFrameLike
from siftlake.commands.shared import (
    ClusterOption,
    DatasetOption,
    DeviceOption,
    DryRunOption,
    ModelOption,
    SeedOption,
    SelectionOptions,
    TrainingOptions,
    WhereOption,
)
from siftlake.tasks import TASK_SPECS

ENCODER_FLAGS = ("--encoder", "--backbone")
TASK_NAMES = "|".join(TASK_SPECS)
Names = Sequence[str] | str
ModelTask = Annotated[str | None, Option("The model's task, if there are current models for several.", TASK_NAMES)]


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(SeedOption, SelectionOptions, TrainingOptions):
    """The options of `pretrain`."""

    method: Annotated[
        str | None,
        Option("How to train the network; by default with nnclr, if time allows.", "nnclr|simclr|swav|byol|mocov3"),
    ] = None
    backbone: Annotated[
        PathArgument | None,
        Option("Train this timm model or earlier run as the whole encoder.", "NAME", ENCODER_FLAGS[::-1]),
    ] = None
    scratch: Annotated[bool, Option("Train the whole encoder from random weights.")] = False
    preset: Annotated[str, Option("The augmentation preset.", "auto|photo|sensor|overhead")] = "auto"
    learning_rate: Annotated[float | None, Option("Peak learning rate of the backbone's last layer.", "RATE")] = None
    judge: Annotated[str | None, Option("Skip training, and compare this encoder with the active one.", "RUN")] = None
    domain: Annotated[str | None, Option("Train on every data set of this domain.", "NAME")] = None
    all_datasets: Annotated[bool, Option("Train on every data set.", flags=("--all",))] = False


@dataclass(frozen=True, kw_only=True)
class FillOptions(SeedOption, SelectionOptions, DeviceOption, DryRunOption):
    """The options of `fill`."""

    minutes: Annotated[float, Option("Time budget.", "M")] = defaults.MINUTES
    method: Annotated[
        str | None,
        Option(
            "The generation method; by default chosen by a trial, or paste for boxes and masks.",
            "img2img|augment|paste|inpaint|interpolate|lora",
        ),
    ] = None
    model: Annotated[
        str | None, Option("A diffusers model's hub name or directory; the default depends on the device.", "NAME")
    ] = None
    per_class: Annotated[int | None, Option("Target size of each class; by default the mean class size.", "N")] = None
    restyle: Annotated[
        str | None, Option("Restyle the labelled renders of that data set to look like this one.", "DATASET")
    ] = None
    strength: Annotated[float | None, Option("Noise added to each source image, from 0 to 1.", "FRACTION")] = None
    steps: Annotated[
        int | None, Option("Denoising steps; by default 8 x strength, or 15 for Stable Diffusion.", "N")
    ] = None
    size: Annotated[int | None, Option("Side of the generated images; by default the model's own.", "PX")] = None
    prompt: Annotated[str, Option("The prompt for Stable Diffusion.", "TEXT")] = defaults.PROMPT
    share: Annotated[
        float | None, Option("Use this fraction of the generated images, without testing.", "FRACTION")
    ] = None


@dataclass(frozen=True, kw_only=True)
class TrainOptions(SeedOption, SelectionOptions, TrainingOptions):
    """The options of `train`."""

    task: Annotated[
        str | None, Option("By default the task with the most labels; for objects, as last trained.", TASK_NAMES)
    ] = None
    encoder: Annotated[
        PathArgument | None, Option("A timm model or a pretrain run; by default the active one.", "NAME", ENCODER_FLAGS)
    ] = None
    architecture: Annotated[
        str,
        Option("light; gru or flow for video; deeplabv3 or regions to segment; or a transformers detector.", "NAME"),
    ] = defaults.ARCHITECTURE
    loss: Annotated[str, Option("How the loss compensates for class imbalance.", "weighted|focal")] = defaults.LOSS
    background: Annotated[bool, Option("Treat the masks' void pixels as a class.")] = False
    flips: Annotated[
        bool | None, Option("Flip training images on both axes, or never. By default the data decides.")
    ] = None
    force: Annotated[
        bool, Option("Make it the current model even if the incumbent is significantly better on val.")
    ] = False
    also: Annotated[Sequence[str] | None, Option("Train the same network on this label set too.", "LABEL_SET")] = None


@dataclass(frozen=True)
class StudyOptions(SeedOption, SelectionOptions, DeviceOption):
    """The options of `study`."""

    kind: Annotated[str, Option("The experiment to run.", "noise|transfer|synthetic")]
    _: KW_ONLY
    rates: Annotated[Sequence[float] | str | None, Option("noise: the fractions of labels to corrupt.", "A,B")] = None
    target: Annotated[
        Names | None, Option("noise: these classes against the rest, with signed rates; can be repeated.", "CLASS")
    ] = None
    encoder: Annotated[
        PathArguments | None, Option("By default the active one; noise accepts several.", "NAME", ENCODER_FLAGS)
    ] = None
    init: Annotated[Names | None, Option("noise: the initial weights.", "pretrained,self-supervised,random")] = None
    seeds: Annotated[int | None, Option("noise: repetitions at each rate; by default 10.", "N")] = None
    epochs: Annotated[int | None, Option("noise: fine-tune for N epochs instead of fitting a probe.", "N")] = None
    size: Annotated[int | None, Option("noise: side of the training images.", "PX")] = None
    minutes: Annotated[float | None, Option("noise: budget of each self-supervised start; by default 10.", "M")] = None
    against: Annotated[Names | None, Option("transfer: the other data sets; by default all.", "DATASET")] = None
    by: Annotated[str | None, Option("transfer: compare this column's values instead of data sets.", "COLUMN")] = None
    map: Annotated[PathArgument | None, Option("transfer: a class map with the columns old and new.", "FILE")] = None


@dataclass(frozen=True)
class ImportPredictionsOptions(SelectionOptions):
    """The options of `import_predictions`."""

    file: Annotated[
        PathArgument | DataFrameLike | Mapping[Any, Any] | list[dict[str, Any]],
        Option("COCO results; a directory of YOLO files or masks; or a table of probabilities or boxes.", "FILE"),
    ]
    _: KW_ONLY
    model: Annotated[str, Option("The name to store the model under.", "NAME")]
    classes: Annotated[
        Sequence[str] | PathArgument | None,
        Option("The names of class ids 0, 1, ..., or a data.yaml or classes.csv; by default the lake's.", "A,B|FILE"),
    ] = None
    annotations: Annotated[
        PathArgument | None,
        Option("The COCO file that defines the ids in COCO results; by default the lake's.", "FILE"),
    ] = None
    task: Annotated[str | None, Option("By default inferred from FILE.", TASK_NAMES)] = None
    threshold: Annotated[
        float | None, Option("Minimum confidence of a box or tag; by default a detector's best on val, or 0.5.", "P")
    ] = None
    current: Annotated[bool, Option("Make it the current model even if a trained one is.")] = False


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(DeviceOption, WhereOption, DatasetOption):
    """The options of `evaluate`."""

    model: Annotated[
        Names | None, Option("Any model in the lake; by default the current one. A second is compared with it.", "ID")
    ] = None
    split: Annotated[str | None, Option("By default test, or all of another data set.", "test|val|train|all")] = None
    by: Annotated[str | None, Option("Also score each value of this column, such as a site.", "COLUMN")] = None
    task: ModelTask = None
    label_set: Annotated[str | None, Option("The label set to score against; by default the model's.", "NAME")] = None


@dataclass(frozen=True)
class PredictOptions(DeviceOption, SelectionOptions, ModelOption, ClusterOption):
    """The options of `predict`."""

    source: Annotated[PathArgument | None, Option("Images or videos; by default the lake's samples.", "SOURCE")] = None
    _: KW_ONLY
    out: Annotated[PathArgument | None, Option("A new or empty directory for SOURCE's predictions.", "DIR")] = None
    fps: Annotated[float | None, Option("Frames sampled per second of video; by default 1.", "F")] = None
    smooth: Annotated[float, Option("Minimum length of a video segment, in seconds.", "S")] = defaults.SMOOTHING_SECONDS
    task: ModelTask = None
