"""Unpacking of one container into a directory, within the limits on its size and without any path outside it."""

import errno
import os
import re
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import polars as pl

from siftlake import s3
from siftlake.errors import SiftlakeError
from siftlake.formats.containers.archives import create_member_count_error, create_size_error, iterate_archive_members
from siftlake.formats.containers.members import (
    MAX_MEMBERS,
    ContainerAccessError,
    ContainerError,
    ContainerLimitError,
    Member,
    translate_reader_errors,
)
from siftlake.formats.containers.naming import (
    TABLE_SUFFIXES,
    choose_directories,
    get_container_stem,
    is_archive_name,
    is_shard_name,
)
from siftlake.formats.containers.shard_table import FILE_COLUMN, ShardTable
from siftlake.formats.containers.webdataset import CLASS_SUFFIXES, read_sidecars
from siftlake.formats.paths.listing import (
    CONTAINER_SUFFIXES,
    DOCUMENT_SUFFIXES,
    MEDIA_SUFFIXES,
    SIGNATURE_BYTES,
    detect_image_suffix,
    escape_undecodable,
    get_suffix,
    is_hidden_path,
)

MAX_EXPANSION_RATIO = 100
MIN_SIZE_LIMIT_BYTES = 2**30  # any container may unpack to this size
MAX_NESTING_DEPTH = 2  # of containers inside a container
MIN_FREE_BYTES = 2**28  # left on the disk for the lake's tables
CHUNK_BYTES = 2**20
UNPACKED_SUFFIXES = MEDIA_SUFFIXES | DOCUMENT_SUFFIXES | CONTAINER_SUFFIXES | set(CLASS_SUFFIXES)
NAME_ERRNOS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST, errno.EISDIR, errno.EINVAL, errno.EILSEQ)
OUTSIDE_REASON = "its name leads outside the archive"


@dataclass
class Unpacker:
    """Unpacks one container of `container_bytes`, and the containers inside it, into the empty directory `root`."""

    root: Path
    container_bytes: int
    problems: dict[str, str] = field(default_factory=dict)  # a member's path, or "" for the container -> reason
    ignored_count: int = 0  # members that are not images, videos or annotations
    tables: list[pl.DataFrame] = field(default_factory=list)  # see ShardTable; the paths are relative to `root`

    def __post_init__(self) -> None:
        self._max_bytes = max(MIN_SIZE_LIMIT_BYTES, MAX_EXPANSION_RATIO * self.container_bytes)
        self._free_bytes = shutil.disk_usage(self.root).free - MIN_FREE_BYTES
        self._byte_count = 0
        self._member_count = 0

    def unpack(self, file: IO[bytes], name: str, wrapper: str | None) -> None:
        """Unpack `file`, which is called `name`. A top-level directory called `wrapper` is left out of the paths.

        A damaged container keeps the members before the damage. One that exceeds a limit keeps none.
        """
        try:
            self._unpack_container(file, name, "", wrapper, 0)
        except ContainerLimitError as error:
            shutil.rmtree(self.root)
            self.root.mkdir()
            self.problems, self.ignored_count, self.tables = {"": str(error)}, 0, []

    def _unpack_container(self, file: IO[bytes], name: str, prefix: str, wrapper: str | None, depth: int) -> None:
        """Unpack into the directory `prefix`, which is relative to `root`, and is empty or ends with a slash."""
        directory = self.root / prefix
        table = ShardTable()
        paths: dict[str, str | None] = {}  # relative to `directory` -> the target, for a link
        try:
            for member in self._iterate_members(file, name, table):
                self._count_member(member, name)
                self._add_member(member, prefix, wrapper, paths)
        except ContainerLimitError:
            raise
        except ContainerError as error:
            self.problems[prefix[:-1]] = str(error)
        self._create_links(prefix, paths)
        if is_archive_name(name):
            is_shard = is_shard_name(name) or any(get_suffix(path) in CLASS_SUFFIXES for path in paths)
            problems = read_sidecars(directory, paths, table, is_shard) if is_shard else {}
            self.problems |= {prefix + path: reason for path, reason in problems.items()}
        rows = table.build_frame()
        if rows.width > 1:
            self.tables.append(rows.with_columns((prefix + pl.col(FILE_COLUMN)).alias(FILE_COLUMN)))
        self._unpack_nested_containers(prefix, list(paths), depth + 1)

    def _iterate_members(self, file: IO[bytes], name: str, table: ShardTable) -> Iterator[Member]:
        if is_archive_name(name):
            return iterate_archive_members(file, self._max_bytes)
        from siftlake.formats.containers.image_tables import ImageTable  # defers PyArrow

        return ImageTable(file).iterate_members(table)

    def _count_member(self, member: Member, container_name: str) -> None:
        self._member_count += 1
        self._byte_count += member.size
        if self._member_count > MAX_MEMBERS:
            raise create_member_count_error()
        if self._byte_count > self._max_bytes:
            raise create_size_error(self._max_bytes)
        if self._byte_count > self._free_bytes:
            raise SiftlakeError(f"There is not enough disk space to unpack {container_name} into {self.root}.")

    def _add_member(self, member: Member, prefix: str, wrapper: str | None, paths: dict[str, str | None]) -> None:
        path = normalise_member_name(member.name, wrapper)
        if path is None:
            self.problems[prefix + escape_undecodable(member.name).replace("\0", "")] = OUTSIDE_REASON
        elif is_hidden_path(path):
            return
        elif member.link_target is not None:
            paths[path] = normalise_member_name(member.link_target, wrapper) or ""
        else:
            if path in paths:
                self.problems[prefix + path] = "an earlier member with the same name was replaced by this one"
                (self.root / prefix / path).unlink(missing_ok=True)
                del paths[path]
            if self._write_member(member, prefix + path):
                paths[path] = None

    def _write_member(self, member: Member, path: str) -> bool:
        """Write `member` to `path` if it may be an image, a video or an annotation. Return whether it was written."""
        target = f"{self.root}/{path}"
        is_created = False
        try:
            chunks = _read_chunks(member)
            first_chunk = next(chunks, b"")
            if get_suffix(path) not in UNPACKED_SUFFIXES and not detect_image_suffix(first_chunk[:SIGNATURE_BYTES]):
                self.ignored_count += 1
                return False
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with open(target, "xb") as file:
                is_created = True
                file.write(first_chunk)
                file.writelines(chunks)
        except ContainerError as error:
            self.problems[path] = str(error)
            if is_created:
                os.unlink(target)
            return False
        except OSError as error:
            if error.errno not in NAME_ERRNOS:
                raise
            self.problems[path] = f"its name cannot be used: {error.strerror}"
            return False
        return True

    def _create_links(self, prefix: str, paths: dict[str, str | None]) -> None:
        """Replace each link in `paths` by a hard link to its target, or remove it unless that is a file in `paths`."""
        for path, target in [(path, target) for path, target in paths.items() if target is not None]:
            del paths[path]
            link = self.root / prefix / path
            if target in paths and paths[target] is None:
                with suppress(OSError):
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.hardlink_to(self.root / prefix / target)
                    paths[path] = None
            if path not in paths:
                self.problems[prefix + path] = "a link whose target is not an unpacked file of the archive"

    def _unpack_nested_containers(self, prefix: str, paths: list[str], depth: int) -> None:
        candidates = (path for path in paths if get_suffix(path) in CONTAINER_SUFFIXES)
        containers = [path for path in candidates if is_container(str(self.root / prefix / path))]
        if depth > MAX_NESTING_DEPTH:
            reason = f"it is nested in more than {MAX_NESTING_DEPTH} archives"
            self.problems |= {prefix + path: reason for path in containers}
            return
        for path, directory in choose_directories(containers, paths).items():
            name = path.rpartition("/")[2]
            moved_file = (self.root / prefix / path).replace(self.root / f".nested-{depth}")
            with moved_file.open("rb") as file:
                self._unpack_container(file, name, f"{prefix}{directory}/", get_container_stem(name), depth)
            moved_file.unlink()


def is_container(location: str) -> bool:
    """Return whether the local or S3 file at `location` is an archive, or a Parquet or Arrow file with images."""
    if get_suffix(location) not in TABLE_SUFFIXES:
        return is_archive_name(location)
    from siftlake.formats.containers.image_tables import ImageTable  # defers PyArrow

    try:
        with open_container(location) as file:
            return bool(ImageTable(file).image_columns)
    except (ContainerAccessError, ContainerError) as error:
        # A damaged file is reported as a container only if it is not likely to be a label table.
        return isinstance(error, ContainerLimitError) or is_shard_name(location)


def open_container(location: str) -> IO[bytes]:
    with translate_reader_errors():
        return s3.open_object(location) if s3.is_url(location) else open(location, "rb")


def normalise_member_name(name: str, wrapper: str | None = None) -> str | None:
    """Return a member's relative path without the top-level directory `wrapper`, or None if it leads outside."""
    parts = [part for part in escape_undecodable(name.replace("\\", "/")).split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in name or re.match(r"[/\\]|[A-Za-z]:[/\\]", name):
        return None
    return unicodedata.normalize("NFC", "/".join(parts[1:] if len(parts) > 1 and parts[0] == wrapper else parts))


def _read_chunks(member: Member) -> Iterator[bytes]:
    with translate_reader_errors(), member.open() as stream:
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk
