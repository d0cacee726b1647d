"""Reading and writing annotation files, with size limits and without resolving external references."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from lxml import etree

from siftlake.errors import SiftlakeError, get_first_line
from siftlake.formats.annotations.schema import ParsedAnnotations
from siftlake.formats.text_decoding import decode_text

MIB = 2**20
# With these limits, an import stays under 4 GiB of memory.
MAX_BYTES_BY_SUFFIX = {".json": 512 * MIB, ".parquet": 512 * MIB, ".xml": 96 * MIB, ".yaml": 4 * MIB, ".yml": 4 * MIB}
MAX_TEXT_BYTES = 16 * MIB  # YOLO files and class lists
MAX_JSON_OBJECT_COUNT = 3_000_000
MAX_XML_DEPTH = 256  # libxml2's own limit
HEAD_BYTES = 2**16  # how much of a file is read to detect its format
XML_ENCODING_PATTERN = re.compile(rb"\s*<\?xml[^>]*encoding")
INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")

type Element = Any  # lxml has no type stubs


@dataclass(frozen=True)
class Document:
    """An annotation file. Reading it adds it to the digest and the consumed files of `parsed`."""

    root: Path
    name: str  # relative to `root`, with `/` as separator
    parsed: ParsedAnnotations  # where a reader appends its results

    @property
    def path(self) -> Path:
        return self.root / self.name

    def read_bytes(self, max_bytes: int | None = None) -> bytes:
        """`max_bytes` replaces the limit for the file's extension."""
        check_file_size(self.name, self.path.stat().st_size, max_bytes)
        content = self.path.read_bytes()
        self.parsed.digest.update(self.name.encode())
        self.parsed.digest.update(content)
        self.parsed.consumed_uris.add(str(self.path))
        return content

    def read_lines(self) -> list[str]:
        """Return the non-blank lines, stripped of surrounding whitespace."""
        return [line for line in map(str.strip, decode_text(self.read_bytes()).splitlines()) if line]

    def read_numeric_lines(self) -> list[str]:
        """Return the non-blank lines of a file of numbers, which is the same in every code page."""
        content = self.read_bytes()
        return [line for line in content.decode(json.detect_encoding(content)).splitlines() if line.strip()]

    def read_json(self, object_hook: Callable[[dict[str, Any]], Any] | None = None, max_bytes: int = 128 * MIB) -> Any:
        """Parse the file. A higher `max_bytes` needs an `object_hook` that makes the objects compact."""
        text = decode_text(self.read_bytes(max_bytes))
        if text.count("{") > MAX_JSON_OBJECT_COUNT:
            raise ValueError(f"it has more than the limit of {MAX_JSON_OBJECT_COUNT:,} JSON objects; split it")
        return json.loads(text, object_hook=object_hook)

    def read_xml(self) -> Element:
        return parse_xml(self.read_bytes())


def read_file_head(path: Path) -> str:
    """Return the first HEAD_BYTES of a file as text, decoded as `json.loads` would: UTF-8, UTF-16 or UTF-32."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    return head.decode(json.detect_encoding(head), errors="replace")


def check_file_size(name: str, byte_count: int, max_bytes: int | None = None) -> None:
    """Raise ValueError if `byte_count` exceeds `max_bytes`, by default the limit for the extension of `name`."""
    max_bytes = max_bytes or MAX_BYTES_BY_SUFFIX.get(Path(name).suffix.lower(), MAX_TEXT_BYTES)
    if byte_count > max_bytes:
        raise ValueError(f"it is larger than the limit of {max_bytes // MIB:,} MiB; split it")


def parse_xml(content: bytes) -> Element:
    """Return the root element. Raise ValueError for malformed XML, or XML that defines entities."""
    has_undeclared_encoding = not content.isascii() and not XML_ENCODING_PATTERN.match(content)
    if has_undeclared_encoding:
        content = decode_text(content).encode()
    encoding = "utf-8" if has_undeclared_encoding else None
    parser = etree.XMLParser(
        encoding=encoding, resolve_entities=False, no_network=True, load_dtd=False, remove_comments=True
    )
    try:
        root = etree.fromstring(content.lstrip(), parser)
    except etree.XMLSyntaxError as error:
        is_too_deep = "Excessive depth" in error.msg
        raise ValueError(f"it is nested deeper than {MAX_XML_DEPTH} levels" if is_too_deep else error.msg) from error
    dtd = root.getroottree().docinfo.internalDTD
    if dtd is not None and dtd.entities():
        raise ValueError("it defines XML entities, which no labelling tool writes")
    return root


def add_xml_element(parent: Element | None, tag: str, text: object = None, /, **attributes: object) -> Element:
    """Append an element to `parent`, or create a root element, and return it. None attributes are omitted."""
    attribute_texts = {name: _format_xml_value(value) for name, value in attributes.items() if value is not None}
    element = etree.Element(tag, attribute_texts) if parent is None else etree.SubElement(parent, tag, attribute_texts)
    element.text = None if text is None else _format_xml_value(text)
    return element


def _format_xml_value(value: object) -> str:
    return INVALID_XML_CHARACTERS.sub("\ufffd", value if isinstance(value, str) else json.dumps(value))


def serialise_xml(root: Element) -> bytes:
    return bytes(etree.tostring(root, encoding="utf-8", xml_declaration=False, pretty_print=True))


def serialise_json(content: object) -> bytes:
    """Return compact JSON in ASCII, because many tools open JSON in the system's default encoding."""
    return json.dumps(content, separators=(",", ":")).encode()


def write_file(path: Path, content: bytes | str) -> None:
    """Write `content` to `path`, as UTF-8 if it is text, and create any missing parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def translate_parse_errors(file_name: str, format_name: str) -> Iterator[None]:
    """Convert the exceptions that a reader raises for a malformed file to a SiftlakeError that names the file."""
    try:
        yield
    except (ValueError, KeyError, OverflowError, RecursionError, OSError, msgspec.MsgspecError) as error:
        causes = {
            KeyError: f"{error} is missing",
            RecursionError: "it is nested too deeply",
        }
        cause = causes.get(type(error), get_first_line(error))
        raise SiftlakeError(f"{file_name} cannot be read as {format_name}: {cause}.") from error
