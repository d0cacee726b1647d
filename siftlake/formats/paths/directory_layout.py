"""Infers splits and classes from directory names. The name of a structural directory is never a class."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import polars as pl

from siftlake.formats.paths.escaping import unescape_path_part
from siftlake.formats.paths.listing import SPLITS

UNLABELLED_DIRECTORY_NAMES = {"unlabelled", "unlabeled", "_unlabelled", "_unlabeled"}
# Names that only say which kind of file a directory holds.
STRUCTURAL_NAME = re.compile(
    r"(?:(?:jpe?g|png|raw|all|original|resized)?(?:images|imgs)|annotations|imagesets|objtraindata|groundtruth"
    r"|segmentation(?:class|object)|leftimg8bit|gtfine)\d*"
)
# Names that are structural too, unless they have a sibling that is not: `mask` beside `no_mask` is a class.
GENERIC_NAME = re.compile(
    r"(?:(?:image|img|photo|picture|pic|frame|video|file|mask|label|annotation|dataset|set|folder|dir)s?"
    r"|data|raw|all|jpe?g|png|gt)"
)
# One of several numbered archives or shards, such as `train-000017`, `shard_1` or `photos-20240101T000000Z-001`.
SHARD_NAME = re.compile(r"(?i)(?:train|val|test|data)[a-z]*-\d{3,}(?:-.*)?|.*shard[-_]?\d+|.*-\d{8}T\d{6}Z(?:-\d+)+")
PART_NAME = re.compile(r"(?i)(?:.*[-_ ])?(?:part|chunk)[-_ ]?\d+")  # structural only if it has subdirectories
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(sorted(SPLITS, key=len, reverse=True))})(?=sets?|data|[^a-z]|$)")

type PathParts = tuple[str, ...]


def infer_directory_layout(paths: pl.Series) -> pl.DataFrame:
    """Return each relative `path` with the `split` and the `class_name` that its directories declare, or null.

    The class is the first directory that is not a split, not structural, and not a wrapper around all the others.
    """
    parents = paths.str.replace(r"/?[^/]*$", "")
    parts_by_parent = {parent: tuple(filter(None, parent.split("/"))) for parent in parents.unique()}
    child_names = defaultdict[PathParts, set[str]](set)
    for parts in parts_by_parent.values():
        for depth, part in enumerate(parts):
            child_names[parts[:depth]].add(part)
    roles = {directory: _classify_children(directory, child_names) for directory in list(child_names)}
    # `test/mask` is a class, although it has no sibling, if `train/mask` is one.
    known_classes = {name for parent, names in child_names.items() for name in names - roles[parent].keys()}
    for sibling_roles in roles.values():
        for name in sibling_roles.keys() & known_classes:
            if GENERIC_NAME.fullmatch(name.lower()):
                del sibling_roles[name]
    splits = {}
    class_parts = {}
    for parent, parts in parts_by_parent.items():
        splits[parent], class_parts[parent] = _remove_structure(parts, roles, child_names)
    while _have_common_wrapper([parts for parts in class_parts.values() if _get_class_name(parts)]):
        class_parts = {parent: parts[1:] if _get_class_name(parts) else () for parent, parts in class_parts.items()}
    class_names = {parent: _get_class_name(parts) for parent, parts in class_parts.items()}
    return pl.DataFrame(
        {
            "path": paths,
            "split": parents.replace_strict(splits, return_dtype=pl.String),
            "class_name": parents.replace_strict(class_names, return_dtype=pl.String),
        }
    )


@cache
def is_structural_name(name: str) -> bool:
    """Return whether a directory called `name` may be a split, or may only say which kind of file it holds."""
    split, remainder = _parse_split(name)
    is_bare_split = split is not None and not remainder
    return is_bare_split or any(pattern.fullmatch(remainder) for pattern in (STRUCTURAL_NAME, GENERIC_NAME))


def is_reserved_name(name: str) -> bool:
    """Return whether a class directory called `name` would be read as a split or as structure."""
    return name.lower() in SPLITS.keys() | UNLABELLED_DIRECTORY_NAMES or _is_always_structural(name, has_children=False)


def find_directory_splits(names: Iterable[str]) -> set[str]:
    """Return the splits that directory or file names such as `valid` and `train_images` mention."""
    return {split for split, _ in map(_parse_split, names) if split}


@cache
def _parse_split(name: str) -> tuple[str | None, str]:
    """Return the split in `name`, if it has exactly one, and the other letters and digits in lower case.

    Digits beside a split are dropped: `train2017` gives `train` and ''.
    """
    name = name.lower()
    if "%" in name:  # an export's escaped class name
        return None, name
    splits = SPLIT_WORD.findall(name)
    if len(splits) != 1:
        return None, re.sub(r"[\W_]", "", name)
    return SPLITS[splits[0]], re.sub(r"[\W\d_]", "", SPLIT_WORD.sub("", name))


def _is_always_structural(name: str, *, has_children: bool) -> bool:
    is_part = SHARD_NAME.fullmatch(name) or (has_children and PART_NAME.fullmatch(name))
    return bool(is_part or STRUCTURAL_NAME.fullmatch(_parse_split(name)[1]))


def _classify_children(directory: PathParts, child_names: dict[PathParts, set[str]]) -> dict[str, str | None]:
    """Map each child of `directory` that is not a class to its split, or to None if it declares none."""
    names = {name for name in child_names[directory] if name.lower() not in UNLABELLED_DIRECTORY_NAMES}
    splits_by_remainder = defaultdict[str, set[str]](set)
    for split, remainder in map(_parse_split, names):
        if split:
            splits_by_remainder[remainder].add(split)
    has_images_directory = any(STRUCTURAL_NAME.fullmatch(_parse_split(name)[1]) for name in names)
    has_only_structure = all(map(is_structural_name, names))
    roles: dict[str, str | None] = {}
    for name in names:
        split, remainder = _parse_split(name)
        if split and (len(splits_by_remainder[remainder]) > 1 or (has_only_structure and name.lower() in SPLITS)):
            roles[name] = split  # a `train` beside `bus` and `car` is a class
        elif _is_always_structural(name, has_children=(*directory, name) in child_names) or (
            (has_only_structure or has_images_directory) and remainder and GENERIC_NAME.fullmatch(remainder)
        ):
            roles[name] = None
    # Beside splits that contain the class directories, `pred` or `extra` is another part of the data set.
    class_names = {child for name, split in roles.items() if split for child in child_names.get((*directory, name), ())}
    return dict.fromkeys(names - class_names) | roles if class_names else roles


def _remove_structure(
    parts: PathParts, roles: dict[PathParts, dict[str, str | None]], child_names: dict[PathParts, set[str]]
) -> tuple[str | None, PathParts]:
    """Return the first split that a directory path declares, and its components that may be classes."""
    declared_split: str | None = None
    class_parts = []
    for depth, part in enumerate(parts):
        sibling_roles = roles[parts[:depth]]
        if depth and child_names[parts[:depth]] == {parts[depth - 1]}:
            continue  # extracting `train.zip` gives `train/train`
        is_class_in_split = bool(declared_split) and part.lower() in SPLITS  # as in `test/train`
        if part in sibling_roles and not is_class_in_split:
            declared_split = declared_split or sibling_roles[part]
        else:
            class_parts.append(part)
    return declared_split, tuple(class_parts)


def _get_class_name(parts: PathParts) -> str | None:
    return unescape_path_part(parts[0]) if parts and parts[0].lower() not in UNLABELLED_DIRECTORY_NAMES else None


def _have_common_wrapper(directories: list[PathParts]) -> bool:
    return all(len(parts) > 1 for parts in directories) and len({parts[0] for parts in directories}) == 1
