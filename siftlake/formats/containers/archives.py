"""Streaming of the members of zip and tar archives."""

import io
import posixpath
import stat
import tarfile
import zipfile
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any

from siftlake.formats.containers.members import (
    MAX_MEMBERS,
    BoundedReader,
    ContainerError,
    ContainerLimitError,
    Member,
    translate_reader_errors,
)

MAX_ZIP_DIRECTORY_BYTES = 2**28
MAX_HEADER_BYTES = 2**20  # of a tar member's long name or extended header, and of a link's target
MAX_TAR_PADDING_BYTES = 2**26  # of consecutive zero blocks
ZIP_ENCRYPTED_FLAG, ZIP_UTF8_FLAG = 0x1, 0x800
ZIP_DEFLATE64 = 9


def iterate_archive_members(file: IO[bytes], max_unpacked_bytes: float) -> Generator[Member, None, None]:
    """Yield the files and links of the zip or tar archive `file`, whose format is detected from its content.

    A zip archive that declares more than `max_unpacked_bytes` is refused before its first member.
    """
    with translate_reader_errors():
        is_zip = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08")
        file.seek(0)
        yield from _iterate_zip_members(file, max_unpacked_bytes) if is_zip else _iterate_tar_members(file)


def create_size_error(max_unpacked_bytes: float) -> ContainerLimitError:
    return ContainerLimitError(f"it unpacks to more than {max_unpacked_bytes / 2**30:.1f} GiB, the limit for its size")


def create_member_count_error() -> ContainerLimitError:
    return ContainerLimitError(f"it has more than {MAX_MEMBERS:,} members")


def _iterate_zip_members(file: IO[bytes], max_unpacked_bytes: float) -> Iterator[Member]:
    with (
        BoundedReader(file, MAX_ZIP_DIRECTORY_BYTES, "its list of members") as reader,
        zipfile.ZipFile(reader) as archive,
    ):
        entries = archive.infolist()
        if len(entries) > MAX_MEMBERS:
            raise create_member_count_error()
        if sum(entry.file_size for entry in entries) > max_unpacked_bytes:
            raise create_size_error(max_unpacked_bytes)
        for entry in entries:
            name = _decode_zip_name(entry)
            if name.endswith(("/", "\\")):
                continue
            if entry.flag_bits & ZIP_ENCRYPTED_FLAG:
                raise ContainerError("it is encrypted; extract it first")
            if entry.compress_type == ZIP_DEFLATE64:
                raise ContainerError("it is compressed with Deflate64, which is not supported; extract it first")
            link_target = None
            if stat.S_ISLNK(entry.external_attr >> 16):
                with archive.open(entry) as link:
                    link_target = _resolve_symlink(name, link.read(MAX_HEADER_BYTES).decode(errors="replace"))
            yield Member(name, entry.file_size, partial(archive.open, entry), link_target)


def _decode_zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without the flag that declares them."""
    if not entry.flag_bits & ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


class _StrictTarInfo(tarfile.TarInfo):
    """tarfile treats a damaged header as the end of the archive, and loads an extended header of any size."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        last_member = getattr(archive, "last_member", None)
        if archive.offset - (last_member.offset_data + last_member.size if last_member else 0) > MAX_TAR_PADDING_BYTES:
            raise ContainerError(f"damaged: more than {MAX_TAR_PADDING_BYTES >> 20} MiB of it are blank")
        try:
            member = super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            reason = f"damaged or truncated: {error}" if archive.offset else "not a zip or tar archive"
            raise ContainerError(reason) from error
        archive.last_member = member  # type: ignore[attr-defined]
        return member

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's source names this method as the hook for subclasses."""
        is_header = self.type in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, b"x", b"g", b"X")
        if is_header and self.size > MAX_HEADER_BYTES:
            raise ContainerLimitError(f"a member's header is larger than {MAX_HEADER_BYTES >> 20} MiB")
        return super()._proc_member(archive)  # type: ignore[misc]


def _iterate_tar_members(file: IO[bytes]) -> Iterator[Member]:
    # `ignore_zeros` reads concatenated archives, and reaches the checksum at the end of a compressed one.
    with tarfile.open(fileobj=file, tarinfo=_StrictTarInfo, ignore_zeros=True) as archive:
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            if entry.issym() or entry.islnk():
                target = _resolve_symlink(entry.name, entry.linkname) if entry.issym() else entry.linkname
                yield Member(entry.name, 0, io.BytesIO, target)
            elif entry.isreg():
                yield Member(entry.name, entry.size, partial(archive.extractfile, entry))  # type: ignore[arg-type]
            else:
                yield Member(".", entry.size, io.BytesIO)  # a directory or a device: it only counts toward the limits


def _resolve_symlink(name: str, target: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), target))
