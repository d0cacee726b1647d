"""The unpacked containers of one source: cached in a directory tree, and listed like the source's own files."""

import hashlib
import json
import os
import shutil
from collections import Counter
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path

import polars as pl
from filelock import FileLock

from siftlake import s3
from siftlake.cache_files import write_atomically
from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.formats.containers.archives import iterate_archive_members
from siftlake.formats.containers.members import ContainerAccessError, ContainerError, Member, translate_reader_errors
from siftlake.formats.containers.naming import (
    choose_directories,
    get_container_stem,
    has_own_directory,
    is_archive_name,
)
from siftlake.formats.containers.shard_table import FILE_COLUMN
from siftlake.formats.containers.unpacking import Unpacker, is_container, normalise_member_name, open_container
from siftlake.formats.paths.listing import MEDIA_SUFFIXES, FileListing, FileRow, get_suffix, is_hidden_path, list_files
from siftlake.media.files import open_file
from siftlake.progress import Progress

STATE_DIRECTORY = ".state"
TABLE_NAME = "shards.parquet"
PROBED_MEMBER_COUNT = 64
PROBED_BYTES = 2**20
UNSUPPORTED_SUFFIXES = ("7z", "rar")


@dataclass
class _ContainerState:
    """The record of a completely unpacked container. It is stored as JSON."""

    version: list[str | int]  # its path, size and stamp, and its directory in the tree
    problems: dict[str, str] = field(default_factory=dict)  # see Unpacker
    ignored_count: int = 0
    totals: list[int] = field(default_factory=list)  # from `_count_files`, to detect a damaged cache


type _Unpacked = tuple[_ContainerState, FileListing]


class SourceTree:
    """The directory under `cache_directory` into which the containers at `location` are unpacked."""

    def __init__(self, cache_directory: Path, location: str, progress: Progress) -> None:
        self.root = cache_directory / hashlib.sha256(location.encode()).hexdigest()[:16]
        self._location = location
        self._progress = progress
        self._state_directory = self.root / STATE_DIRECTORY

    def add_members(self, listing: FileListing, lake_marker: str) -> None:
        """Unpack the new and changed containers of `listing`, and add the members of all of them to it."""
        containers = self._select_containers(listing)
        if not containers and not self.root.exists():
            return
        directories = self._choose_directories(listing, containers)
        try:
            self._state_directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self._state_directory / "lock"):
                (self._state_directory / "source").write_text(self._location, "utf-8")
                self._delete_orphaned_trees()
                versions: dict[FileRow, list[str | int]] = {
                    row: [row[0], row[2], row[3], directories[row[0]]] for row in containers
                }
                cached = self._load_intact_containers(list(versions.values()), lake_marker)
                unpacked = {
                    row: cached.get(row[0]) or self._unpack(row, version, lake_marker)
                    for row, version in versions.items()
                }
                listing.member_table = self._combine_tables([row[0] for row in containers])
        except OSError as error:
            raise SiftlakeError(f"Could not unpack {self._location} into {self.root}: {error.strerror}.") from error
        if containers:
            self._extend_listing(listing, unpacked)

    def _select_containers(self, listing: FileListing) -> list[FileRow]:
        has_loose_media = not (listing.files.is_empty() and listing.videos.is_empty())
        containers = []
        for row in listing.containers:
            path, origin, _, _ = row
            if get_suffix(path) in UNSUPPORTED_SUFFIXES and not has_loose_media:
                listing.unreadable[origin] = "only zip and tar archives are read; extract it first"
            elif has_loose_media and is_archive_name(path) and _is_extracted(origin, listing):
                listing.extracted_archive_count += 1
                listing.other_file_count -= 1
            elif is_container(origin):
                containers.append(row)
        return containers

    def _choose_directories(self, listing: FileListing, containers: list[FileRow]) -> dict[str, str]:
        paths = [path for path, *_ in containers]
        if [origin for _, origin, *_ in containers] == [self._location] and not has_own_directory(paths[0]):
            return {paths[0]: ""}
        return choose_directories(paths, [*listing.files["path"], *listing.videos["path"], *listing.documents, *paths])

    def _delete_orphaned_trees(self) -> None:
        """Delete the trees of local sources that no longer exist, so that a moved archive is recognised as moved."""
        for source_file in self.root.parent.glob(f"*/{STATE_DIRECTORY}/source"):
            location = source_file.read_text("utf-8")
            if location and not s3.is_url(location) and not os.path.exists(location):
                shutil.rmtree(source_file.parents[1], ignore_errors=True)

    def _load_intact_containers(self, versions: list[list[str | int]], lake_marker: str) -> dict[str, _Unpacked]:
        """Return the unpacked containers that have one of `versions`, by path, and delete all others."""
        current_versions = set(map(tuple, versions))
        containers = {}
        for state_file in list(self._state_directory.glob("*.json")):
            state = _ContainerState(**json.loads(state_file.read_bytes()))
            directory = self.root / str(state.version[3])
            is_current = tuple(state.version) in current_versions and directory.is_dir()
            if is_current and _count_files(members := list_files(directory, lake_marker)) == state.totals:
                containers[str(state.version[0])] = state, members
            else:
                state_file.unlink()
                _clear_directory(directory)
        return containers

    def _unpack(self, row: FileRow, version: list[str | int], lake_marker: str) -> _Unpacked:
        path, origin, size, _ = row
        prefix = f"{version[3]}/".lstrip("/")
        directory = self.root / prefix
        staging_directory = self._state_directory / "staging"
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by an interrupted run
        staging_directory.mkdir()
        table_file = self._get_state_file(path, ".parquet")
        table_file.unlink(missing_ok=True)
        self._progress(f"Unpacking {path}", 0, 0)
        unpacker = Unpacker(staging_directory, size)
        try:
            with open_container(origin) as file:
                unpacker.unpack(file, path.rpartition("/")[2], get_container_stem(path) if prefix else None)
            _clear_directory(directory)
            directory.mkdir(parents=True, exist_ok=True)
            for entry in staging_directory.iterdir():
                entry.rename(directory / entry.name)
        except (ContainerAccessError, ContainerError) as error:  # it could not be opened, so no state is stored
            _clear_directory(staging_directory)
            return _ContainerState(version, {"": str(error)}), list_files(staging_directory, lake_marker)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        if unpacker.tables:
            rows = pl.concat(unpacker.tables, how="diagonal")
            rows.with_columns((prefix + pl.col(FILE_COLUMN)).alias(FILE_COLUMN)).write_parquet(table_file)
        members = list_files(directory, lake_marker)
        state = _ContainerState(version, unpacker.problems, unpacker.ignored_count, _count_files(members))
        with write_atomically(self._get_state_file(path, ".json")) as state_file:
            state_file.write(json.dumps(asdict(state)).encode())
        return state, members

    def _get_state_file(self, container_path: str, suffix: str) -> Path:
        return self._state_directory / (hashlib.sha256(container_path.encode()).hexdigest()[:16] + suffix)

    def _combine_tables(self, container_paths: list[str]) -> Path | None:
        table_files = [self._get_state_file(path, ".parquet") for path in container_paths]
        tables = [pl.scan_parquet(file, glob=False) for file in table_files if file.exists()]
        if not tables:
            return None
        with write_atomically(self._state_directory / TABLE_NAME) as file:
            pl.concat(tables, how="diagonal").sink_parquet(file)
        return self._state_directory / TABLE_NAME

    def _extend_listing(self, listing: FileListing, containers: dict[FileRow, _Unpacked]) -> None:
        images, videos = [listing.files], [listing.videos]
        for (_, origin, _, stamp), (state, members) in containers.items():
            prefix = f"{state.version[3]}/".lstrip("/")
            directory = self.root / prefix
            listing.unreadable |= {f"{origin}/{path}".rstrip("/"): reason for path, reason in state.problems.items()}
            listing.unpacked_origins[str(directory)] = origin
            listing.other_file_count += state.ignored_count - 1
            # A member changes only with its container, whereas its own timestamps change whenever it is unpacked.
            columns = {"path": prefix + pl.col("path"), "stamp": pl.lit(stamp, pl.Int64)}
            images.append(members.files.with_columns(**columns))
            videos.append(members.videos.with_columns(**columns))
            listing.documents += [prefix + path for path in members.documents]
            listing.other_file_count += members.other_file_count
        listing.files, listing.videos = (pl.concat(frames).sort("path") for frames in (images, videos))
        listing.documents = sorted(set(listing.documents) - {path for path, *_ in containers})
        listing.unpacked_root = self.root


def _count_files(members: FileListing) -> list[int]:
    return [len(members.documents), int(members.files["bytes"].sum()), int(members.videos["bytes"].sum())]


def _clear_directory(directory: Path) -> None:
    """Delete the unpacked files in `directory`, which may be the root of a tree."""
    for entry in directory.iterdir() if directory.is_dir() else ():
        if entry.name != STATE_DIRECTORY:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _is_extracted(origin: str, listing: FileListing) -> bool:
    """Return whether most of the first members of the archive `origin` are among the files of `listing`.

    Images and videos are compared by name and content. An archive of only annotations is compared by name.
    """
    media = pl.concat([listing.files, listing.videos])
    document_names = {path.rpartition("/")[2] for path in listing.documents}
    media_matches, document_matches = Counter[bool](), Counter[bool]()
    with (
        suppress(ContainerAccessError, ContainerError, InvalidImageError),
        open_container(origin) as file,
        closing(iterate_archive_members(file, float("inf"))) as members,
    ):
        for member in islice(members, PROBED_MEMBER_COUNT):
            path = normalise_member_name(member.name)
            if not path or is_hidden_path(path):
                continue
            name = path.rpartition("/")[2]
            if get_suffix(name) in MEDIA_SUFFIXES:
                namesakes = media.filter(bytes=member.size).filter(("/" + pl.col("path")).str.ends_with(f"/{name}"))
                media_matches[_has_same_start(member, namesakes["origin"].head(PROBED_MEMBER_COUNT))] += 1
            else:
                document_matches[name in document_names] += 1
    matches = media_matches or document_matches
    return matches[True] > matches[False]


def _has_same_start(member: Member, origins: pl.Series) -> bool:
    if origins.is_empty():
        return False
    with translate_reader_errors(), member.open() as stream:
        expected_bytes = stream.read(PROBED_BYTES)
    for origin in origins:
        with open_file(origin) as file:
            if file.read(PROBED_BYTES) == expected_bytes:
                return True
    return False
