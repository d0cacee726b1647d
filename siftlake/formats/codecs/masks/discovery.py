"""Distinguishes the masks in a directory from its images: by path first, and then by the pixels of a few files."""

import re
from collections import Counter, defaultdict
from pathlib import PurePosixPath

import polars as pl

from siftlake.arrays import get_evenly_spaced_indices
from siftlake.errors import InvalidImageError
from siftlake.formats.codecs.masks import cityscapes
from siftlake.formats.codecs.masks.instances import INSTANCE_DIRECTORY, INSTANCE_NAME
from siftlake.formats.paths.annotation_matcher import MASK_DIRECTORY_PATTERN, AnnotationMatcher
from siftlake.media.files import read_and_hash_file
from siftlake.media.mask import decode_mask

DIRECTORY_PATTERN = (
    rf"(?i)(?:^|/)((?:[^/]*[_ -]|train|val|test)?(?:{MASK_DIRECTORY_PATTERN})(?:[_ -][^/]*)?"
    rf"|{INSTANCE_DIRECTORY}|panoptic_(?:train|val|test)\d*)/"
)
MASK_SUFFIX_PATTERN = (
    rf"(?i)({cityscapes.SUFFIX_PATTERN}|[_ .-](?:{INSTANCE_NAME}|(?:cp_)?masks?(?:_\d)?"
    r"|gt|ground_?truth|labels?|seg|segmentation|annotation|L))\.\w+$"
)
ANY_SUFFIX_PATTERN = re.compile(r"[_ .-][^\W\d_][^\W_]*$")
LEFT_VIEW_SUFFIXES = [separator + letter for separator in "_ .-" for letter in "Ll"]  # `a_L` is no mask of `a_R`
INSPECTED_FILE_COUNT = 5  # per group of similarly named files
INSPECTED_NAME_COUNT = 100


def find_masks(files: pl.DataFrame, images: pl.DataFrame | None) -> dict[str, str]:
    """Map the path of each mask in `files` to that path without its mask suffix (such as `_mask`) and its extension.

    If `images` is None, the masks belong to the other `files`. Otherwise they belong to `images`, and if no path
    marks a mask, any of `files` may be one.
    """
    path = pl.col("path")
    files = files.with_columns(stem=path.str.replace(r"\.\w+$", ""), suffix=path.str.extract(MASK_SUFFIX_PATTERN))
    suffix = pl.col("suffix")
    files = files.with_columns(marker=pl.coalesce(path.str.extract(DIRECTORY_PATTERN) + suffix.fill_null(""), suffix))
    marked_files = files.drop_nulls("marker")
    unmarked_files = files.filter(pl.col("marker").is_null())
    if images is not None:
        return _match_masks_to_images(marked_files if len(marked_files) else unmarked_files, images)
    marked_masks = _match_masks_to_images(marked_files, unmarked_files.with_columns(id="origin"))
    return marked_masks | _find_same_stem_masks(unmarked_files)


def _match_masks_to_images(candidates: pl.DataFrame, images: pl.DataFrame) -> dict[str, str]:
    """Files with the same marker and extension are classified together, so a mask without its image is still a mask."""
    if candidates.is_empty():
        return {}
    matcher = AnnotationMatcher(images)
    image_suffix = _find_common_suffix(images["path"])
    stems_by_group = defaultdict[tuple[str | None, str], dict[str, str]](dict)
    matched_origins = defaultdict(list)
    for path, origin, stem, suffix, marker in candidates.select("path", "origin", "stem", "suffix", "marker").rows():
        possible_stems = [stem[: -len(suffix)], stem] if suffix else [stem, ANY_SUFFIX_PATTERN.sub("", stem)]
        if image_suffix and suffix not in LEFT_VIEW_SUFFIXES:
            possible_stems += [stem + image_suffix for stem in possible_stems]
        matched_stem = next(filter(matcher.match_sidecar, possible_stems), None)
        group = marker, PurePosixPath(path).suffix.lower()
        stems_by_group[group][path] = matched_stem or possible_stems[0]
        if matched_stem:
            matched_origins[group].append(origin)
    mask_groups = (stems for group, stems in stems_by_group.items() if _are_mostly_masks(matched_origins[group]))
    return {path: stem for stems in mask_groups for path, stem in stems.items()}


def _find_common_suffix(image_paths: pl.Series) -> str:
    """Return the suffix that most images' stems have, such as `_leftImg8bit` or `_sat`, or an empty string."""
    inspected_paths = image_paths.gather(get_evenly_spaced_indices(len(image_paths), INSPECTED_NAME_COUNT))
    matches = (ANY_SUFFIX_PATTERN.search(PurePosixPath(path).stem) for path in inspected_paths)
    suffix_counts = Counter(match[0] for match in matches if match)
    return next((suffix for suffix, count in suffix_counts.items() if 2 * count > len(inspected_paths)), "")


def _find_same_stem_masks(files: pl.DataFrame) -> dict[str, str]:
    """Find each `a.png` beside an `a.jpg`, if the PNG files look like masks and the others do not."""
    is_png = pl.col("path").str.contains(r"(?i)\.png$")
    other_images = files.filter(~is_png).select("stem", image_origin="origin")
    pairs = files.filter(is_png).join(other_images, on="stem").sort("path")
    if _are_mostly_masks(pairs["origin"].to_list()) and not _are_mostly_masks(pairs["image_origin"].to_list()):
        return dict(pairs.select("path", "stem").iter_rows())
    return {}


def _are_mostly_masks(uris: list[str]) -> bool:
    inspected_uris = [uris[index] for index in get_evenly_spaced_indices(len(uris), INSPECTED_FILE_COUNT)]
    return 2 * sum(map(_is_mask, inspected_uris)) > len(inspected_uris)


def _is_mask(uri: str) -> bool:
    try:
        content, _ = read_and_hash_file(uri)
        return decode_mask(content).looks_like_mask()
    except InvalidImageError:
        return False
