"""Detects the format of a single annotation file, and reads it."""

import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.documents import (
    Document,
    check_file_size,
    parse_xml,
    read_file_head,
    translate_parse_errors,
)
from siftlake.formats.annotations.schema import ParsedAnnotations
from siftlake.formats.codecs import coco, labelme, parquet, voc
from siftlake.formats.codecs.cvat import reader as cvat_reader
from siftlake.formats.codecs.label_studio import reader as label_studio_reader


class FileFormat(NamedTuple):
    """A format in which each file can be read on its own."""

    name_suffix: str
    signature: str  # a regular expression that the file's head matches
    read: Callable[[Document], None]


# Formats are detected by a signature and not by parsing, so that a truncated or malformed file is still recognised
# and reported, and so that a large JSON file of another kind is never loaded.
COCO_SIGNATURE = r'\s*\{.*"(images|annotations)"\s*:\s*\[\s*\{.*"(file_name|coco_url|image_id)"'
COCO_CATEGORIES_SIGNATURE = r'\s*\{.*"categories"'  # a long list of categories can fill the whole head
MIN_CATEGORIES_FILE_BYTES = 60_000
COCO_RESULTS_SIGNATURE = r'\s*\[\s*\{(?=.*"image_id")(?=.*"(category_id|bbox|segmentation)")(?!.*"data"\s*:)'
LABEL_STUDIO_SIGNATURE = (
    r'\s*\[\s*\{.*"(completed_by|to_name|total_annotations|predictions|image"\s*:\s*"/data/local-files)'
)
LABELME_SIGNATURE = r'\s*\{(?=.*"shapes"\s*:\s*\[).*"(imagePath|imageData|shape_type|points)"\s*:'
# If two formats annotate one image, the earlier one is used.
FILE_FORMATS = {
    "Parquet": FileFormat(parquet.SAMPLES_FILE, "PAR1", parquet.read_annotations),
    "COCO": FileFormat(".json", COCO_SIGNATURE, coco.read_annotations),
    "CVAT": FileFormat(".xml", r".*?<annotations[\s>]", cvat_reader.read_annotations),
    "Label Studio": FileFormat(".json", LABEL_STUDIO_SIGNATURE, label_studio_reader.read_annotations),
    "LabelMe": FileFormat(".json", LABELME_SIGNATURE, labelme.read_annotations),
    "Pascal VOC": FileFormat(".xml", r".*?<annotation[\s>/]", voc.read_annotations),
}
# For a JSON file that the user names and that matches no signature, so that a reader can report what is wrong with it.
JSON_FORMATS_BY_FIRST_CHARACTER = {"{": "COCO", "[": "Label Studio"}
CVAT_ARCHIVE_MEMBER = "annotations.xml"
SUPPORTED_FORMATS = (
    "COCO, Label Studio or LabelMe JSON, CVAT or Pascal VOC XML, a CVAT zip, or a directory of annotations"
)


def read_annotation_file(path: Path) -> ParsedAnnotations:
    """Read the annotation file at `path`. Raise SiftlakeError if it is malformed or in no supported format."""
    if path.suffix.lower() == ".zip":
        return _read_cvat_archive(path)
    with translate_parse_errors(path.name, "annotations"):
        check_file_size(path.name, path.stat().st_size)
        head = read_file_head(path) if path.suffix.lower() == ".json" else ""
        format_name = detect_format(path) or JSON_FORMATS_BY_FIRST_CHARACTER.get(head.lstrip()[:1])
    if not format_name:
        raise SiftlakeError(
            f"{path.name} is in no format that Siftlake reads. Pass a label table, {SUPPORTED_FORMATS}."
        )
    if format_name == "Label Studio" and _matches_signature(head, COCO_RESULTS_SIGNATURE):
        raise SiftlakeError(
            f"{path.name} is a COCO results file: a list of a model's predictions, which are not imported as labels. "
            "Correct them in a labelling tool, and pass its export."
        )
    parsed = ParsedAnnotations(format_name)
    with translate_parse_errors(path.name, format_name):
        FILE_FORMATS[format_name].read(Document(path.parent, path.name, parsed))
    return parsed


def detect_format(path: Path) -> str | None:
    """Return the key in FILE_FORMATS that matches the name and the head of the file at `path`, if any."""
    file_name = path.name.lower()
    signatures = {name: spec.signature for name, spec in FILE_FORMATS.items() if file_name.endswith(spec.name_suffix)}
    if not signatures or (path.name == parquet.SAMPLES_FILE and not parquet.is_parquet_export(path)):
        return None
    head = read_file_head(path)
    if "COCO" in signatures and path.stat().st_size >= MIN_CATEGORIES_FILE_BYTES:
        signatures["COCO"] += f"|{COCO_CATEGORIES_SIGNATURE}"
    return next((name for name, signature in signatures.items() if _matches_signature(head, signature)), None)


def _matches_signature(head: str, signature: str) -> bool:
    return re.match(signature, head, re.DOTALL | re.ASCII) is not None


def _read_cvat_archive(path: Path) -> ParsedAnnotations:
    parsed = ParsedAnnotations("CVAT")
    with translate_parse_errors(path.name, "a CVAT export"):
        content = _read_archive_member(path)
        parsed.digest.update(content)
        cvat_reader.read_xml_tree(parse_xml(content), path.name, parsed)
    return parsed


def _read_archive_member(path: Path) -> bytes:
    """Read the annotations into memory; nothing is extracted to disk."""
    try:
        with ZipFile(path) as archive:
            if CVAT_ARCHIVE_MEMBER not in archive.namelist():
                raise ValueError(f"it has no {CVAT_ARCHIVE_MEMBER}; unzip it and pass the directory")
            check_file_size(CVAT_ARCHIVE_MEMBER, archive.getinfo(CVAT_ARCHIVE_MEMBER).file_size)
            return archive.read(CVAT_ARCHIVE_MEMBER)
    except (BadZipFile, RuntimeError, EOFError, zlib.error) as error:
        raise ValueError(error) from error
