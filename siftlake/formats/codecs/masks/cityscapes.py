"""Cityscapes' layout, which has several encodings of each mask, and no class table."""

import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from siftlake.formats.annotations.schema import VOID, ClassInfo, Shape
from siftlake.tasks import SEGMENT

SUFFIX_PATTERN = r"_gt(?:Fine|Coarse)?_(?:label\w*|instance\w*|color|panoptic)"
PREFERRED_SUFFIXES = ("_labelIds", "_labelTrainIds", "_color", "_labelColor")
LABEL_ID_NAMES = (
    "unlabeled", "ego vehicle", "rectification border", "out of roi", "static", "dynamic", "ground", "road",
    "sidewalk", "parking", "rail track", "building", "wall", "fence", "guard rail", "bridge", "tunnel", "pole",
    "polegroup", "traffic light", "traffic sign", "vegetation", "terrain", "sky", "person", "rider", "car", "truck",
    "bus", "caravan", "trailer", "train", "motorcycle", "bicycle",
)  # fmt: skip
EVALUATED_LABEL_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)  # by train id
INSTANCE_SUFFIX = "_instanceIds"
MIN_OBJECT_ID = 1000  # a lower instance id is a label id: a crowd if the class has objects
OBJECT_LABEL_IDS = range(24, 34)
PLACEHOLDER_NAMES = frozenset((*LABEL_ID_NAMES[:4], VOID))  # the only classes in the masks of the test split
_FILE_PATTERN = re.compile(rf"(?i)(?:^|/)([^/]*)({SUFFIX_PATTERN})\.\w+$")


def find_redundant_files(paths: Iterable[str]) -> set[str]:
    """Return those of `paths` that are further encodings of an image's preferred class mask or instance mask."""
    matches = filter(None, map(_FILE_PATTERN.search, paths))
    preferred_paths = dict[tuple[str, bool], str]()
    return {
        match.string
        for match in sorted(matches, key=_get_rank)
        if preferred_paths.setdefault((match[1], match[2].endswith(INSTANCE_SUFFIX)), match.string) != match.string
    }


def _get_rank(match: re.Match[str]) -> tuple[int, bool]:
    suffix_ranks = (rank for rank, suffix in enumerate(PREFERRED_SUFFIXES) if match[2].endswith(suffix))
    return next(suffix_ranks, len(PREFERRED_SUFFIXES)), "Coarse" in match[2]


def is_placeholder(path: str, labels: Iterable[str]) -> bool:
    """Return whether the mask at `path`, which has the classes `labels`, stands in for a withheld one."""
    return _FILE_PATTERN.search(path) is not None and PLACEHOLDER_NAMES.issuperset(labels)


def select_objects(path: str, shapes_by_id: Mapping[int, Shape]) -> list[Shape]:
    """Return the regions of the instance mask at `path` that are objects or crowds: all, unless it is Cityscapes'."""
    if not _FILE_PATTERN.search(path):
        return list(shapes_by_id.values())
    return [
        replace(shape, iscrowd=instance_id < MIN_OBJECT_ID)
        for instance_id, shape in shapes_by_id.items()
        if instance_id >= MIN_OBJECT_ID or instance_id in OBJECT_LABEL_IDS
    ]


def get_class_table(path: str) -> list[ClassInfo]:
    """Return the classes of the mask at `path`, or none unless it has Cityscapes' label ids or train ids."""
    match = _FILE_PATTERN.search(path)
    if match and match[2].endswith("_labelIds"):
        return [ClassInfo(SEGMENT, name, value) for value, name in enumerate(LABEL_ID_NAMES)]
    if match and match[2].endswith("_labelTrainIds"):
        return [
            ClassInfo(SEGMENT, LABEL_ID_NAMES[label_id], value) for value, label_id in enumerate(EVALUATED_LABEL_IDS)
        ]
    return []
