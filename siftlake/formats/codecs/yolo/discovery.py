"""Finds the YOLO label files in a directory, and the class names and splits that belong to them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from siftlake.formats.annotations.documents import HEAD_BYTES, Document, read_file_head
from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.formats.codecs.annotated_directory import CLASS_LIST_PATTERN, AnnotatedDirectory, find_nearest_file
from siftlake.formats.codecs.yolo.reader import (
    YAML_SUFFIXES,
    YoloConfig,
    infer_row_layout,
    list_classes,
    read_config,
    read_label_file,
)

FORMAT = "YOLO"
ROW_PATTERN = re.compile(r"\s*\d+(\.0*(e\+0+)?)?([ \t]+[-+\d.,eE]+){4}", re.ASCII)  # a class id and four numbers
NAMES_KEY_PATTERN = re.compile(r"(^|[{,] *)\W?names\W? *:", re.MULTILINE | re.ASCII)  # in YAML
RESERVED_NAME_PATTERN = re.compile(
    r"(?i)(^|/)(classes|train|val|valid|test|trainval|labelmap|(readme|licen[cs]e)[^/]*)\.txt$"
)
INSPECTED_FILE_COUNT = 20  # per directory


class LabelDirectory(NamedTuple):
    names: list[str]  # of its label files
    heads: list[str]  # the first rows of its first non-empty files


def read_yolo_files(directory: AnnotatedDirectory) -> None:
    """Read the text files of each subdirectory that has YOLO rows, using the nearest config file."""
    names_by_parent = defaultdict(list)
    for name in directory.listing.documents:
        if name.lower().endswith(".txt") and not _is_other_text_file(directory, name):
            names_by_parent[name.rpartition("/")[0]].append(name)
    if not names_by_parent:
        return
    config_files = _find_config_files(directory)
    heads_by_parent = {parent: _read_heads(directory, names) for parent, names in names_by_parent.items()}
    is_yolo_dataset = bool(config_files) or any(map(_have_yolo_rows, heads_by_parent.values()))
    groups_by_config = defaultdict[str | None, list[LabelDirectory]](list)
    for parent, names in names_by_parent.items():
        heads = heads_by_parent[parent]
        if _have_yolo_rows(heads) or (not heads and (is_yolo_dataset or "labels" in parent.split("/"))):
            groups_by_config[find_nearest_file(names[0], config_files)].append(LabelDirectory(names, heads))
    for config_file, groups in groups_by_config.items():
        with directory.open_document(config_file or groups[0].names[0], FORMAT) as document:
            _read_label_files(directory, document if config_file else None, groups)


def _is_other_text_file(directory: AnnotatedDirectory, name: str) -> bool:
    """A reserved name is not enough: `license_plate.txt` and `train.txt` can be the labels of images."""
    if not RESERVED_NAME_PATTERN.search(name):
        return False
    head = read_file_head(directory.root / name)
    return bool(head.strip()) and not ROW_PATTERN.match(head)


def _find_config_files(directory: AnnotatedDirectory) -> list[str]:
    """Return the YAML files that have class names, with names such as `data.yaml` first, or else the class lists."""
    yaml_files = [name for name in directory.listing.documents if name.lower().endswith(YAML_SUFFIXES)]
    yaml_files = yaml_files or list(_find_parent_config_files(directory.root))
    config_files = [name for name in yaml_files if NAMES_KEY_PATTERN.search(read_file_head(directory.root / name))]
    config_files.sort(key=lambda name: "data" not in Path(name).name.lower())
    return config_files or directory.find_documents(CLASS_LIST_PATTERN)


def _find_parent_config_files(root: Path) -> Iterator[str]:
    for parent in ("..", "../.."):
        with suppress(OSError):
            names = sorted(os.listdir(root / parent))
            yield from (f"{parent}/{name}" for name in names if name.lower() in ("data.yaml", "data.yml"))


def _read_heads(directory: AnnotatedDirectory, names: list[str]) -> list[str]:
    """Return the heads of the first non-empty files, without a last line that may be cut off."""
    heads = islice(filter(str.strip, (read_file_head(directory.root / name) for name in names)), INSPECTED_FILE_COUNT)
    return [head.rpartition("\n")[0] or head if len(head) > HEAD_BYTES // 4 else head for head in heads]


def _have_yolo_rows(heads: list[str]) -> bool:
    """Return whether at least half of `heads` start with a YOLO row."""
    return bool(heads) and 2 * sum(bool(ROW_PATTERN.match(head)) for head in heads) >= len(heads)


def _read_label_files(
    directory: AnnotatedDirectory, config_document: Document | None, groups: list[LabelDirectory]
) -> None:
    config = read_config(config_document) if config_document else YoloConfig()
    parsed = directory.get_parsed(FORMAT)
    first_new_index = len(parsed.items)
    for names, heads in groups:
        with directory.open_document(names[0], FORMAT):  # an ambiguous layout rejects the whole directory
            layout = infer_row_layout(heads, config)
            for name in names:
                with directory.open_document(name, FORMAT) as document:
                    read_label_file(document, config, layout)
    parsed.classes += list_classes(config, parsed.items[first_new_index:])
    if config_document:
        parsed.items += _read_splits(directory, config_document, config)


def _read_splits(
    directory: AnnotatedDirectory, config_document: Document, config: YoloConfig
) -> Iterator[ImageAnnotation]:
    """Yield an item for each image in a split. A configured path is matched by its suffix, beside the config file."""
    prefix = config_document.name.removesuffix(Path(config_document.name).name)
    image_paths = _strip_prefix(directory.listing.files["path"], prefix)
    image_parents = {PurePosixPath(parent) for parent in {path.rpartition("/")[0] for path in image_paths}}
    image_directories = {str(ancestor) for parent in image_parents for ancestor in (parent, *parent.parents)}
    image_lists = {name for name in _strip_prefix(directory.listing.documents, prefix) if name.lower().endswith(".txt")}
    for configured_path, split in config.split_paths:
        local_path = _find_longest_suffix(configured_path, image_directories | image_lists)
        if local_path in image_lists:
            names = Document(directory.root, f"{prefix}{local_path}", config_document.parsed).read_lines()
        else:
            names = [path for path in image_paths if local_path and path.startswith(f"{local_path}/")]
        yield from (ImageAnnotation(name, config_document.name, split=split) for name in names)


def _strip_prefix(paths: Iterable[str], prefix: str) -> list[str]:
    """Return the `paths` that start with `prefix`, without it."""
    return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]


def _find_longest_suffix(path: str, candidates: set[str]) -> str | None:
    """Return the longest suffix of `path`, which may be from another machine, that is one of `candidates`."""
    parts = PurePosixPath(path.replace("\\", "/")).parts
    suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((suffix for suffix in suffixes if suffix in candidates), None)
