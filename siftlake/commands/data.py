"""Options of the commands that import, embed, search and export data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Protocol

from siftlake import defaults
from siftlake.commands.base import CommandOptions, Option, PathArgument, PathArguments
from siftlake.commands.shared import (
    BatchSize,
    ClusterOption,
    DatasetFilterOption,
    DatasetOption,
    EncoderOptions,
    LabelSetOption,
    SeedOption,
    SelectionOptions,
    StrategyName,
    WhereOption,
)
from siftlake.tasks import TASK_SPECS


class DataFrameLike(Protocol):
    """A Polars or pandas data frame."""

    @property
    def columns(self) -> Any: ...


class ImageLike(Protocol):
    """A PIL image, a NumPy array or a PyTorch tensor."""

    @property
    def size(self) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class LabelImportOptions(LabelSetOption):
    column: Annotated[str | None, Option("The table column that holds the labels.", "NAME")] = None
    task: Annotated[
        str | None, Option("Whether the labels are one class per image or tags; by default inferred.", "classify|tag")
    ] = None
    separator: Annotated[str | None, Option("Split table cells into tags at this text.", "TEXT")] = None
    blank_is_empty: Annotated[bool, Option("A blank cell means that the image has no tags, not unlabelled.")] = False
    margin: Annotated[
        float | None, Option("Exclude hand-washing frames within S seconds of a label change; by default 0.5.", "S")
    ] = None
    keep_disputed: Annotated[bool, Option("Keep hand-washing frames on which annotators disagree.")] = False


@dataclass(frozen=True)
class SourceOptions(ClusterOption, LabelImportOptions):
    source: Annotated[
        PathArgument, Option("A directory of images and videos, an archive, or one file; also on s3://.", "SOURCE")
    ]
    _: KW_ONLY
    dataset: Annotated[str | None, Option("The data set to add to; by default the directory's name.", "NAME")] = None
    domain: Annotated[str | None, Option("The kind of images, such as sonar.", "NAME")] = None
    labels: Annotated[
        PathArgument | DataFrameLike | None,
        Option(
            "Take labels from subdirectory names, a table, or an annotation file or directory. "
            "Annotations inside SOURCE are detected without this; none ignores them.",
            "folders|PATH|none",
        ),
    ] = None
    fps: Annotated[
        float | None, Option("Frames sampled per second of video; by default the previous rate, initially 1.", "F")
    ] = None
    skip_idle: Annotated[bool, Option("Keep a sampled frame only if the scene has changed.")] = False
    copy: Annotated[bool, Option("Also store the originals in the lake.")] = False
    prune: Annotated[bool, Option("Remove samples whose file is no longer in the directory.")] = False
    bands: Annotated[
        str | None, Option("The bands of TIFF files to use as red, green and blue, or as grey; from 1.", "R,G,B|BAND")
    ] = None
    crop: Annotated[str | None, Option("Keep this region, or this much of the centre.", "X1,Y1,X2,Y2|W,H|FRACTION")] = (
        None
    )
    views: Annotated[str | None, Option("Join two cameras' files, whose paths contain these words.", "A,B")] = None
    depth: Annotated[
        str | None, Option("Extract objects using depth images, whose paths have B where the photo's has A.", "A,B")
    ] = None
    background: Annotated[PathArguments | None, Option("A depth image of the empty scene, one per view.", "FILE")] = (
        None
    )


@dataclass(frozen=True, kw_only=True)
class IngestOptions(SourceOptions):
    """The options of `ingest`."""

    synthetic: Annotated[bool, Option("Mark the images as renders, which never enter val or test.")] = False
    restore_deleted: Annotated[bool, Option("Also add the files whose samples `delete` has removed.")] = False


@dataclass(frozen=True, kw_only=True)
class RunOptions(SeedOption, EncoderOptions, SourceOptions):
    """The options of `run`."""

    n: BatchSize = defaults.SELECTION_BATCH_SIZE
    strategy: StrategyName = defaults.STRATEGY


@dataclass(frozen=True, kw_only=True)
class DemoOptions(CommandOptions):
    """The options of `demo`."""

    n: BatchSize = defaults.SELECTION_BATCH_SIZE


@dataclass(frozen=True)
class LabelOptions(DatasetOption, LabelImportOptions):
    """The options of `label`."""

    file: Annotated[
        PathArgument | DataFrameLike,
        Option("A table; a COCO, CVAT or Label Studio file; or a directory of annotations.", "FILE"),
    ]
    _: KW_ONLY
    annotator: Annotated[str | None, Option("Who made these labels.", "NAME")] = None
    review: Annotated[bool, Option("Import them as reviews, which take precedence over all other labels.")] = False
    accept_suggestions: Annotated[
        bool, Option("Import a model's scored predictions and unedited suggestions as checked by a person.")
    ] = False
    queued: Annotated[bool, Option("Import only the rows of samples that are in the queue.")] = False


@dataclass(frozen=True)
class AnnotateOptions(LabelSetOption, DatasetOption):
    """The options of `annotate`."""

    annotator: Annotated[str, Option("Who made these annotations.")]
    _: KW_ONLY
    labels: Annotated[Mapping[str, str] | None, Option("The class of each sample, by id or path.")] = None
    tags: Annotated[
        Mapping[str, Collection[str]] | None,
        Option("All tags of each sample. An empty list confirms that it has none."),
    ] = None
    boxes: Annotated[
        Mapping[str, Sequence[Mapping[str, Any]]] | None,
        Option("Each sample's boxes, with `label`, `x1`, `y1`, `x2` and `y2`. An empty list confirms an empty image."),
    ] = None
    masks: Annotated[
        Mapping[str, tuple[Any, Sequence[str]]] | None,
        Option("Each sample's mask: an integer array of the image's size, and the class name of each value."),
    ] = None
    review: Annotated[bool, Option("Store them as reviews, which take precedence over all other labels.")] = False
    hand_picked: Annotated[bool, Option("The person chose these samples, so they are not a random sample.")] = False
    proposal: Annotated[
        str | None, Option("The run of `propose` whose proposal the person accepted or corrected; stored as `origin`.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class ClassesOptions(LabelSetOption, DatasetOption):
    """The options of `classes`."""

    map: Annotated[PathArgument | None, Option("A table with the columns old and new.", "FILE")] = None
    rename: Annotated[Sequence[str] | Mapping[str, str] | None, Option("Can be repeated.", "OLD=NEW")] = None


@dataclass(frozen=True, kw_only=True)
class EmbedOptions(WhereOption, DatasetOption, ClusterOption, EncoderOptions):
    """The options of `embed`."""

    objects: Annotated[
        bool, Option("Also embed boxes, outlines and mask regions, unless --no-objects.", flags=(" /--no-objects",))
    ] = True


@dataclass(frozen=True)
class SearchOptions(WhereOption, LabelSetOption, DatasetFilterOption):
    """The options of `search`."""

    image: Annotated[
        PathArgument | ImageLike | Sequence[float] | None,
        Option("An image file, or a sample's or object's id.", "IMAGE"),
    ] = None
    _: KW_ONLY
    objects: Annotated[bool, Option("Search the boxes, outlines and mask regions instead of the samples.")] = False
    text: Annotated[str | None, Option("Search by this description instead of an image.", "WORDS")] = None
    text_model: Annotated[str, Option("A SigLIP model's hub name or directory.", "NAME")] = defaults.TEXT_MODEL
    n: Annotated[int, Option("Number of matches.", flags=("-n", "-k"))] = defaults.SEARCH_RESULT_COUNT


@dataclass(frozen=True, kw_only=True)
class IncludeExcludedOption(CommandOptions):
    include_excluded: Annotated[
        bool, Option("Also include unusable samples, copies of held-out samples and withheld labels.")
    ] = False


@dataclass(frozen=True)
class ExportOptions(SelectionOptions, IncludeExcludedOption):
    """The options of `export`."""

    folder: Annotated[PathArgument, Option("A new or empty directory.", "DIR")]
    _: KW_ONLY
    format: Annotated[
        str,
        Option(
            "coco, yolo, yolo-seg, yolo-obb, voc, masks, folders, csv, parquet, cvat or label-studio; "
            "onnx for a model or an encoder; timm for an encoder.",
            "NAME",
        ),
    ]
    queue: Annotated[bool, Option("Only the samples in the queue, in queue order.")] = False
    task: Annotated[
        str | None, Option("The task for a labelling tool, or of the model to export.", "|".join(TASK_SPECS))
    ] = None
    images: Annotated[
        bool, Option("Copy the image files; --no-images writes only the annotations.", flags=(" /--no-images",))
    ] = True
    accepted: Annotated[bool, Option("Also write the labels that `accept` took from a model.")] = False
    as_of: Annotated[str | None, Option("Export the lake as it was just after this run.", "RUN")] = None
    model: Annotated[
        str | None,
        Option("For onnx, by default the current model. In a format for samples, the data of this model.", "ID"),
    ] = None
    encoder: Annotated[PathArgument | None, Option("Export this encoder, such as a pretrain run.", "NAME")] = None


@dataclass(frozen=True)
class TorchDatasetOptions(SelectionOptions, IncludeExcludedOption):
    """The options of `torch_dataset`."""

    query: Annotated[str | None, Option("A SELECT whose `id` or `sample_id` column lists the samples in order.")] = None
    _: KW_ONLY
    task: Annotated[str | None, Option("The task of the targets, or images for every sample with its id.")] = None
    transform: Annotated[Callable[..., Any] | None, Option("A torchvision v2 transform.")] = None
