"""Trained weights in the lake: content-addressed directories under `models/`."""

import hashlib
import re
from pathlib import Path

from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.lake.runs import read_runs
from siftlake.lake.store import Lake
from siftlake.media.files import hash_file

WEIGHT_DIRECTORY_PATTERN = re.compile(r"models/[0-9a-f]{16}")
PRETRAIN_RUN_PATTERN = re.compile(r"pretrain-[0-9a-f]{10}")


def store_weight_directory(lake: Lake, directory: Path) -> str:
    """Copy `directory` into the lake, and return its lake-relative path."""
    name = f"models/{_hash_directory(directory)}"
    for path in _list_files(directory):
        lake.store_content(f"{name}/{path.relative_to(directory).as_posix()}", path)
    return name


def find_weight_fault(lake: Lake, name: str) -> str | None:
    """Return why the weight directory at the lake-relative path `name` fails its checksum, or None if it is intact."""
    if not WEIGHT_DIRECTORY_PATTERN.fullmatch(name):
        return "not a model directory of the lake"
    try:
        if name == f"models/{_hash_directory(lake.fetch_file(name))}":
            return None
    except InvalidImageError as error:
        return str(error)
    return "changed since it was written" if (lake.root / name).exists() else "missing"


def fetch_verified_weights(lake: Lake, name: str) -> Path:
    """Return the local path of the weight directory `name`. Raise SiftlakeError unless it is intact."""
    if fault := find_weight_fault(lake, name):
        raise SiftlakeError(f"The weights in {lake.get_uri(name)}: {fault}. Restore them from a copy, or train again.")
    return lake.root / name


def resolve_encoder_source(lake: Lake, name: str) -> str:
    """Return the local weight directory if the encoder `name` is the id of a `pretrain` run, and otherwise `name`."""
    if not PRETRAIN_RUN_PATTERN.fullmatch(name):
        return name
    directory_name = next((run.outcome.get("folder") for run in read_runs(lake) if run.id == name), None)
    if not directory_name:
        raise SiftlakeError(f"This lake has no encoder from a run {name!r}. `siftlake history` lists the runs.")
    return str(fetch_verified_weights(lake, directory_name))


def _list_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("[!.]*") if path.is_file())


def _hash_directory(directory: Path) -> str:
    entries = [(path.relative_to(directory).as_posix(), hash_file(str(path))) for path in _list_files(directory)]
    return hashlib.sha256(repr(entries).encode()).hexdigest()[:16]
