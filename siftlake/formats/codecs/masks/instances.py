"""Recognises masks whose values number the objects of each image, and do not identify classes."""

import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from statistics import median

import numpy as np

from siftlake.formats.annotations.mask_conversion import VOID_VALUE
from siftlake.formats.codecs.masks.summary import MaskSummary
from siftlake.media.mask import MaskValues

INSTANCE_NAME = r"inst|instances?(?:[_ -]?(?:ids?|maps?|masks?))?|SegmentationObject"
INSTANCE_DIRECTORY = rf"(?:[^/]*[_ -])?(?:{INSTANCE_NAME}|PedMasks)(?:[_ -](?:train|val|test))?"
_INSTANCE_PATH_PATTERN = re.compile(rf"(?i)(?:^|/){INSTANCE_DIRECTORY}/|[_ .-](?:{INSTANCE_NAME}|cp_masks)\.\w+$")
MIN_AGREEMENT = 0.8  # the fraction of files that are numbered from 1, and of values that form one region
MIN_VARYING_COUNT = 4  # objects in the fullest image, if their number varies; fewer can be nested or optional classes
MIN_CONSTANT_COUNT = 32  # if it does not vary, as the parts of a body do not
MIN_MEDIAN_COUNT = 5  # objects per image, if their ids have gaps


class ValueMeaning(Enum):
    CLASSES = auto()
    INSTANCES = auto()
    AMBIGUOUS = auto()


def has_instance_name(path: str) -> bool:
    return _INSTANCE_PATH_PATTERN.search(path) is not None


def find_void_value(summary: MaskSummary) -> int | None:
    """In an instance mask, 255 is void unless it continues the ids or is the only one."""
    is_void = (
        VOID_VALUE in summary.values and 2 < len(summary.values) < VOID_VALUE // 2 and summary.values[-1] == VOID_VALUE
    )
    return VOID_VALUE if is_void else None


def infer_value_meaning(value_sets: Sequence[set[int]], inspected_masks: Iterable[MaskValues]) -> ValueMeaning:
    """Judge a set of masks by each file's distinct values, without background and void, and by the pixels of a few.

    Instance ids count from 1 in each image or are numerous, and each of them is one connected region.
    The values of `inspected_masks` must be small, and 0 for the background.
    """
    value_sets = [values for values in value_sets if values]
    counts = list(map(len, value_sets))
    if max(counts, default=0) < 2:
        return ValueMeaning.CLASSES
    is_numbered = sum(max(values) == len(values) for values in value_sets) >= MIN_AGREEMENT * len(value_sets)
    has_many_ids = len(set().union(*value_sets)) >= MIN_CONSTANT_COUNT and median(counts) >= MIN_MEDIAN_COUNT
    if not (is_numbered or has_many_ids) or not _are_single_regions(inspected_masks):
        return ValueMeaning.CLASSES
    does_count_vary = len(set(counts)) > 1
    if has_many_ids or (does_count_vary and max(counts) >= MIN_VARYING_COUNT):
        return ValueMeaning.INSTANCES
    return ValueMeaning.AMBIGUOUS if does_count_vary or max(counts) >= MIN_VARYING_COUNT else ValueMeaning.CLASSES


def _are_single_regions(masks: Iterable[MaskValues]) -> bool:
    from scipy import ndimage

    is_single = [
        ndimage.label(values[window] == value, np.ones((3, 3)))[1] == 1
        for values in masks
        for value, window in enumerate(ndimage.find_objects(values), 1)
        if window
    ]
    return bool(is_single) and sum(is_single) >= MIN_AGREEMENT * len(is_single)
