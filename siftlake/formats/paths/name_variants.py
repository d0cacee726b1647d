"""Comparison keys that undo what labelling tools and web servers do to file names. Each maps a string series."""

import re
from collections.abc import Callable
from urllib.parse import unquote, urlsplit

import polars as pl

from siftlake.formats.paths.listing import MEDIA_SUFFIXES

MEDIA_EXTENSION_PATTERN = rf"(?i)\.({'|'.join(sorted(MEDIA_SUFFIXES))})$"
URL_PATTERN = r"(?i)^(https?://|file://|/data/local-files/)"
# Label Studio prefixes an uploaded file with eight hexadecimal digits; other tools use a whole UUID.
UPLOAD_PREFIX_PATTERN = r"^(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}[-_]|[0-9a-f]{32}[-_]|[0-9a-f]{8}(?:-|__))"
DATE_OR_COUNTER_PATTERN = r"^(?:(?:19|20)\d\d[01]\d[0-3]\d|[0-3]\d[0-3]\d20\d\d|000\d{5})[-_]"
ROBOFLOW_SUFFIX_PATTERN = r"_([A-Za-z0-9]{3,4})\.rf\.[0-9A-Za-z]{16,}(?:\.\w+)?$"  # `a.png` is `a_png.rf.HASH.jpg`
UPLOAD_DIRECTORY = re.compile(r"(?i)(^|/)uploads?(/\d+)?$")
EXTENSION_SYNONYMS = {"jpeg": "jpg", "jpe": "jpg", "jfif": "jpg", "tiff": "tif"}


def normalise_paths(paths: pl.Series) -> pl.Series:
    """Return `paths` in NFC, with single forward slashes and without `.` components."""
    paths = paths.cast(pl.String).fill_null("").str.normalize("NFC").str.replace_all("\\", "/", literal=True)
    return paths.str.replace_all(r"/(\.?/)+", "/").str.strip_prefix("./").str.strip_suffix("/")


def extract_url_paths(names: pl.Series) -> pl.Series:
    """Replace each URL with its decoded path, which for Label Studio's local files is the parameter `d`."""

    def extract_path(url: str) -> str:
        parts = urlsplit(url.replace("[", "%5B").replace("]", "%5D"))
        return unquote(parts.query[2:] if parts.query.startswith("d=") else parts.path)

    return _map_matching(names, URL_PATTERN, extract_path)


def remove_extensions(file_names: pl.Series) -> pl.Series:
    return file_names.str.replace(r"\.[^.]*$", "")


def remove_upload_affixes(file_names: pl.Series) -> pl.Series:
    """Remove a random prefix or a Roboflow suffix. Eight digits that read as a date or a counter are kept."""
    unprefixed_names = file_names.str.replace(UPLOAD_PREFIX_PATTERN, "")
    names = file_names.zip_with(file_names.str.contains(DATE_OR_COUNTER_PATTERN), unprefixed_names)
    return names.str.replace(ROBOFLOW_SUFFIX_PATTERN, ".$1")


def simplify_text(names: pl.Series) -> pl.Series:
    """Remove percent-encoding, case, accents and punctuation. Numbers stay separate: `1_23` is not `12_3`."""
    names = _map_matching(names, "%[0-9A-Fa-f]{2}", unquote).str.normalize("NFKD").str.to_lowercase()
    names = names.str.replace_all(r"[\x{300}-\x{36f}]", "").str.replace_all(r"[^\pL\pN\pM/]+", "_")
    return names.str.replace_all(r"(^|\PN)_", "$1").str.replace_all(r"_(\PN|$)", "$1")


def simplify_file_names(file_names: pl.Series) -> pl.Series:
    """Apply `simplify_text` to the stem, and keep an image or video extension. Return null if nothing is left."""
    extensions = file_names.str.extract(MEDIA_EXTENSION_PATTERN).str.to_lowercase().replace(EXTENSION_SYNONYMS)
    stems = simplify_text(file_names.str.replace(MEDIA_EXTENSION_PATTERN, "")).replace("", None)
    return stems + ("." + extensions).fill_null("")


def _map_matching(texts: pl.Series, pattern: str, function: Callable[[str], str]) -> pl.Series:
    indices = texts.str.contains(pattern).arg_true()
    if indices.is_empty():
        return texts
    return texts.clone().scatter(indices, [function(text) for text in texts.gather(indices)])
