"""`torch_dataset`: the samples that a query selects, as a PyTorch data set that reads the original files."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import torch
from torch.utils.data import Dataset
from torchvision import tv_tensors

from siftlake.commands.data import TorchDatasetOptions
from siftlake.commands.definition import define_command
from siftlake.errors import InvalidImageError, SiftlakeError, get_choice
from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.schema import VOID_NAMES, ImageAnnotation
from siftlake.formats.task_conversion import has_task_annotation
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike
from siftlake.media.files import read_original
from siftlake.media.image import decode_image
from siftlake.media.mask import remap_values
from siftlake.pipelines.datasets.annotation_loading import ImageFile, load_annotations, load_classes
from siftlake.pipelines.datasets.dataset_scope import build_selection_filter, open_dataset
from siftlake.pipelines.datasets.object_corrections import apply_verdicts, load_object_verdicts
from siftlake.pipelines.datasets.usability import describe_exclusions, drop_unusable
from siftlake.pipelines.datasets.user_sql import execute_user_sql
from siftlake.tasks import ANNOTATION_TASK_SPECS, CLASSIFY, DETECT, INSTANCE, SEGMENT, TAG, TASK_SPECS

IGNORE_INDEX = -100  # the target of void pixels, and the default `ignore_index` of PyTorch's losses
IMAGES_ONLY = "images"  # the `task` whose target is the sample id

type ClassIndices = dict[str, int]


def _build_class_target(item: ImageAnnotation, class_indices: ClassIndices) -> int:
    return class_indices[str(item.label)]


def _build_tag_target(item: ImageAnnotation, class_indices: ClassIndices) -> torch.Tensor:
    target = torch.zeros(len(class_indices))
    target[[class_indices[tag] for tag in item.tags or ()]] = 1
    return target


def _build_box_target(item: ImageAnnotation, class_indices: ClassIndices) -> dict[str, torch.Tensor]:
    shapes = item.shapes or []
    boxes_xyxy = torch.tensor([[shape.x1, shape.y1, shape.x2, shape.y2] for shape in shapes]).reshape(-1, 4)
    return {
        "boxes": tv_tensors.BoundingBoxes(boxes_xyxy, format="XYXY", canvas_size=(item.height, item.width)),
        "labels": torch.tensor([class_indices[shape.label] for shape in shapes], dtype=torch.int64),
        "iscrowd": torch.tensor([shape.iscrowd for shape in shapes], dtype=torch.bool),
    }


def _build_instance_target(item: ImageAnnotation, class_indices: ClassIndices) -> dict[str, torch.Tensor]:
    """An object that has only a box gets the mask of that box, and `has_outline` false."""
    shapes = item.shapes or []
    masks = np.zeros((len(shapes), item.height, item.width), np.uint8)
    for mask, shape in zip(masks, shapes, strict=True):
        rectangle = geometry.create_rectangle(shape.x1, shape.y1, shape.x2, shape.y2)
        outline = geometry.parse_outline(shape.outline) if shape.outline else [rectangle]
        mask[:] = geometry.rasterise_outline(outline, item.width, item.height)
    has_outline = torch.tensor([bool(shape.outline) for shape in shapes], dtype=torch.bool)
    return _build_box_target(item, class_indices) | {"masks": tv_tensors.Mask(masks), "has_outline": has_outline}


def _build_mask_target(item: ImageAnnotation, class_indices: ClassIndices) -> Any:
    assert item.mask is not None
    void_index = len(class_indices)
    value_mapping = {value: class_indices.get(label, void_index) for value, label in item.mask.legend.items()}
    target = torch.from_numpy(remap_values(item.mask.load(), value_mapping).astype("int64"))
    return tv_tensors.Mask(target.masked_fill(target == void_index, IGNORE_INDEX))


def _get_sample_id(item: ImageAnnotation, class_indices: ClassIndices) -> str:
    return str(item.sample_id)


TARGET_BUILDERS: dict[str, Callable[[ImageAnnotation, ClassIndices], Any]] = {
    CLASSIFY: _build_class_target,
    TAG: _build_tag_target,
    DETECT: _build_box_target,
    SEGMENT: _build_mask_target,
    INSTANCE: _build_instance_target,
    IMAGES_ONLY: _get_sample_id,
}


@dataclass(repr=False, eq=False)
class LakeDataset(Dataset[tuple[Any, Any]]):
    """Pairs of a uint8 image (3, height, width) and its target.

    It holds no connection to the lake, so the workers of a DataLoader can share it.
    """

    task: str  # classify, tag, detect, segment, instance or images
    classes: list[str]  # class names; targets are indices into this list
    sample_ids: list[str]  # the sample at each index
    excluded: dict[str, int]  # exclusion reason -> number of omitted samples
    transform: Callable[..., Any] | None  # applied to the image, and to its boxes or mask
    _items: dict[str, ImageAnnotation]
    _originals: dict[str, ImageFile]

    def __post_init__(self) -> None:
        self._class_indices = {label: index for index, label in enumerate(self.classes)}

    def __len__(self) -> int:
        return len(self.sample_ids)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        sample_id = self.sample_ids[index]
        uri, content_hash = self._originals[sample_id]
        try:
            pixels = decode_image(read_original(uri, content_hash)).rgb
            target = TARGET_BUILDERS[self.task](self._items[sample_id], self._class_indices)
        except InvalidImageError as error:
            raise SiftlakeError(f"The image or mask of {uri} is {error}. Run `siftlake check`.") from error
        image = tv_tensors.Image(torch.tensor(pixels).permute(2, 0, 1))
        if self.transform and self.task != IMAGES_ONLY and TASK_SPECS[self.task].is_spatial:
            image, target = self.transform(image, target)
        elif self.transform:
            image = self.transform(image)
        return image, target


def validate_torch_dataset_options(options: TorchDatasetOptions) -> None:
    """Raise SiftlakeError for an unknown `task`."""
    if options.task:
        get_choice("task", options.task, TARGET_BUILDERS)


@define_command(TorchDatasetOptions, validate_torch_dataset_options)
def torch_dataset(lake: LakeLike, options: TorchDatasetOptions) -> LakeDataset:
    """Return a PyTorch data set of the samples that `query` selects, that match `where` and that have a target.

    `query` is a SELECT with an `id` or `sample_id` column; the samples keep its order. `task` is classify, tag,
    detect, segment, instance, or images for every sample with its id as the target. The default is the first of these
    that any of the samples has. Samples that `train` would not use, or with a withheld tag, are omitted and counted in
    `excluded`, unless `include_excluded` is set.
    """
    lake, dataset = open_dataset(lake, options.dataset)
    snapshot = Snapshot(lake, read_runs(lake), dataset)
    selected_ids = _query_sample_ids(snapshot, options.query).filter(build_selection_filter(snapshot, options.where))
    items, originals = load_annotations(snapshot, selected_ids["id"].unique(maintain_order=True), options.label_set)
    task = options.task or _infer_task(items)
    spec = None if task == IMAGES_ONLY else TASK_SPECS[task]
    items_by_id = {str(item.sample_id): item for item in items if not spec or has_task_annotation(item, task)}
    if not items_by_id:
        target_description = spec.description if spec else "an image"
        raise SiftlakeError(f"The query returns no sample of {dataset!r} with {target_description}.")
    exclusion_counts = dict[str, int]()
    if not options.include_excluded:
        candidates = pl.DataFrame({"id": list(items_by_id)})
        usable, exclusion_counts = drop_unusable(
            snapshot, candidates, options.label_set, requires_class_label=bool(spec and spec.has_class_label)
        )
        withheld_ids = [sample_id for sample_id in usable["id"] if task == TAG and items_by_id[sample_id].suspect_tags]
        if withheld_ids:
            usable = usable.remove(pl.col("id").is_in(withheld_ids))
            exclusion_counts["withheld_label"] = len(withheld_ids)
        if usable.is_empty():
            raise SiftlakeError(
                f"Every selected sample is excluded: {describe_exclusions(exclusion_counts)}. "
                "Pass include_excluded=True to load them."
            )
        items_by_id = {sample_id: items_by_id[sample_id] for sample_id in usable["id"]}
        apply_verdicts(items_by_id.values(), load_object_verdicts(snapshot, options.label_set))
    all_classes = load_classes(snapshot, options.label_set)
    classes = [class_info.label for class_info in all_classes if spec and class_info.task == spec.annotation_task]
    if spec and spec.has_mask:
        classes = [label for label in classes if label.lower() not in VOID_NAMES]
    sample_ids = [sample_id for sample_id in selected_ids["id"] if sample_id in items_by_id]
    return LakeDataset(task, classes, sample_ids, exclusion_counts, options.transform, items_by_id, originals)


def _query_sample_ids(snapshot: Snapshot, query: str | None) -> pl.DataFrame:
    rows = execute_user_sql(snapshot, query or "SELECT id FROM samples ORDER BY path, id")
    for column in ("sample_id", "id"):
        if column in rows.columns:
            return rows.select(id=pl.col(column).cast(pl.String))
    raise SiftlakeError("The query must have a column called `id` or `sample_id`.")


def _infer_task(items: list[ImageAnnotation]) -> str:
    for task in ANNOTATION_TASK_SPECS:
        if any(has_task_annotation(item, task) for item in items):
            return task
    return IMAGES_ONLY
