"""What a container's file name says about it, and the directory that its members appear in."""

import re
from collections.abc import Iterable

from siftlake.formats.paths.annotation_matcher import find_split_in_name
from siftlake.formats.paths.listing import SPLITS, get_suffix

TABLE_SUFFIXES = ("parquet", "arrow")
ARCHIVE_SUFFIX_PATTERN = re.compile(r"(?i)\.(zip|tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz)$")
SHARD_STEM_PATTERN = re.compile(r"(^|[-_.]|shard)\d{3,}$|shard[-_]?\d+$|(train|val|test)\w*-\d+$")


def is_archive_name(name: str) -> bool:
    return bool(ARCHIVE_SUFFIX_PATTERN.search(name))


def get_container_stem(path: str) -> str:
    """Return the file name in `path` without its suffix, which may be double as in `.tar.gz`."""
    name = path.rpartition("/")[2]
    return ARCHIVE_SUFFIX_PATTERN.sub("", name) if is_archive_name(name) else name.rpartition(".")[0]


def is_shard_name(path: str) -> bool:
    """Return whether `path` is one of a numbered series, such as `train-000017.tar`. A zip archive never is."""
    return get_suffix(path) != "zip" and bool(SHARD_STEM_PATTERN.search(get_container_stem(path)))


def has_own_directory(path: str) -> bool:
    """Return whether the members of the container `path` are in a directory even if it is the whole source."""
    return is_shard_name(path) or get_suffix(path) in TABLE_SUFFIXES


def choose_directories(containers: Iterable[str], all_paths: Iterable[str]) -> dict[str, str]:
    """Map each of `containers` to a directory beside it that is not among `all_paths` or their parents.

    The directory has the container's stem, or its whole name if that is in use. A shard whose name has a split is
    placed in a directory of that split: `data/train-001.tar` gives `data/train/train-001`.
    """
    used_paths = {path.casefold() for path in all_paths}
    used_paths |= _list_ancestors(used_paths)
    directories = {}
    for path in sorted(containers, key=lambda path: (not has_own_directory(path), path)):
        parent = path[: path.rfind("/") + 1]
        is_in_split_directory = parent.rstrip("/").rpartition("/")[2].lower() in SPLITS
        if has_own_directory(path) and not is_in_split_directory and (split := find_split_in_name(path)):
            parent += f"{split}/"
        stem = get_container_stem(path)
        is_usable = stem[:1] not in ("", ".") and (parent + stem).casefold() not in used_paths
        directories[path] = parent + stem if is_usable else path
        used_paths |= {directories[path].casefold(), *_list_ancestors([directories[path].casefold()])}
    return directories


def _list_ancestors(paths: Iterable[str]) -> set[str]:
    parents = {path.rpartition("/")[0] for path in paths} - {""}
    return parents | _list_ancestors(parents) if parents else parents
