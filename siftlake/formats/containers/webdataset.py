"""The sidecar files of a WebDataset shard, in which the files that share a key form one sample."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from siftlake.formats.annotation_file import detect_format
from siftlake.formats.containers.shard_table import LABEL_COLUMN, ShardTable
from siftlake.formats.paths.listing import MEDIA_SUFFIXES, get_suffix
from siftlake.formats.text_decoding import decode_text

CLASS_SUFFIXES = ("cls", "class", "label")
MAX_SIDECAR_BYTES = 2**20
MASK_EXTENSION_PATTERN = re.compile(r"(?i)\.(mask|seg|label|gt|annotation)\w*\.\w+$")
YOLO_ROW_PATTERN = re.compile(r"(\d+([ \t]+[-+.\deE]+){4,})?")


def read_sidecars(root: Path, paths: Iterable[str], table: ShardTable, is_shard: bool) -> dict[str, str]:
    """Move the sidecars among `paths`, which are relative to `root`, into `table`. Return the unreadable ones' reasons.

    Class files always count. JSON and text files count only if `is_shard`, and unless they are annotation files.
    """
    paths_by_key = defaultdict(list)
    for path in paths:
        directory, separator, name = path.rpartition("/")
        paths_by_key[directory + separator + name.partition(".")[0]].append(path)
    problems = {}
    for key, sample_paths in paths_by_key.items():
        images = [path for path in sample_paths if get_suffix(path) in MEDIA_SUFFIXES]
        values: dict[str, Any] = {}
        for path in sorted(sample_paths, key=lambda path: get_suffix(path) in CLASS_SUFFIXES) if images else ():
            try:
                if (sidecar_values := _read_sidecar(root / path, path[len(key) + 1 :], is_shard)) is not None:
                    values |= sidecar_values
                    (root / path).unlink()
            except (ValueError, RecursionError) as error:
                problems[path] = f"a sidecar file that cannot be read: {error}"
                (root / path).unlink()
        for path in images if values else ():
            if not MASK_EXTENSION_PATTERN.search(path):
                table.add_row(path, values)
    return problems


def _read_sidecar(path: Path, extension: str, is_shard: bool) -> dict[str, Any] | None:
    """Return the columns in the file at `path`, or None if it is not a sidecar."""
    suffix = get_suffix(path.name)
    is_candidate = suffix in CLASS_SUFFIXES or (is_shard and suffix in ("json", "txt"))
    if not is_candidate or path.stat().st_size > MAX_SIDECAR_BYTES or (suffix == "json" and detect_format(path)):
        return None
    text = decode_text(path.read_bytes()).strip()
    if suffix == "json":
        value = json.loads(text)
        return value if isinstance(value, dict) else {extension: value}
    name = extension.lower().removesuffix(".txt")
    if name in CLASS_SUFFIXES or suffix in CLASS_SUFFIXES:
        return {LABEL_COLUMN if name in CLASS_SUFFIXES else name: None if text == "-1" else text}
    is_yolo_file = all(YOLO_ROW_PATTERN.fullmatch(line.strip()) for line in text.splitlines())
    return None if is_yolo_file else {"caption" if name == "txt" else name: text}
