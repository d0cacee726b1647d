"""Matches annotations to images, using the directory of the annotation file to resolve ambiguous names.

`labels/val/1.txt` matches `images/val/1.jpg`, and never `images/train/1.jpg`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

import polars as pl

from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.formats.paths.listing import SPLITS
from siftlake.formats.paths.name_matcher import NameMatcher, split_path

IMAGE_DIRECTORY_PATTERN = r"(?:jpeg|png)?images?|imgs?|data"
MASK_DIRECTORY_PATTERN = (
    r"masks?|labels?|annotations?|annots?|gt|ground[_ -]?truths?|segmentation(?:s|class|object)?|trimaps"
)
_FILE_KIND = rf"(?:{IMAGE_DIRECTORY_PATTERN}|{MASK_DIRECTORY_PATTERN})"
_FILE_KIND_AFFIX = re.compile(rf"^{_FILE_KIND}(?:$|[_ -])|[_ -]?{_FILE_KIND}$")
_SPLIT_TOKEN = re.compile(rf"(?<![a-z])({'|'.join(SPLITS)})(?![a-z])")


@cache
def extract_directory_tokens(directory: str) -> frozenset[str]:
    """Return the components of `directory`, without any affix that only names a kind of file.

    Splits get their standard name. `val_masks/site1` gives `val` and `site1`.
    """
    tokens = (_FILE_KIND_AFFIX.sub("", part.casefold()) for part in split_path(directory))
    return frozenset(SPLITS.get(token.rstrip("0123456789_"), token) for token in tokens if token)


def find_split_in_name(path: str) -> str | None:
    """Return the split in a file name such as `instances_val2017.json`, or None unless it has exactly one."""
    splits = {SPLITS[token] for token in _SPLIT_TOKEN.findall(path.rpartition("/")[2].casefold())}
    return splits.pop() if len(splits) == 1 else None


def _get_parent(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[0]


class AnnotationMatcher:
    """Finds the samples that annotations refer to."""

    def __init__(self, samples: pl.DataFrame, root: Path | None = None) -> None:
        """`samples` has `id`, `path`, `origin` and optionally `split`. Annotation files are relative to `root`."""
        self._name_matcher = NameMatcher(samples)
        self._paths_by_id = dict(zip(self._name_matcher.ids, self._name_matcher.paths, strict=True))
        self._splits_by_id = dict(samples.select("id", "split").drop_nulls().iter_rows()) if "split" in samples else {}
        self._root_tokens = extract_directory_tokens("/".join(root.parts[-2:])) if root else frozenset()

    def match(self, items: Sequence[ImageAnnotation]) -> list[list[str]]:
        """Return, for each of `items`, the ids of the samples that the first of its names with any match refers to."""
        matches = [
            [str(item.sample_id)] if item.sample_id in self._paths_by_id else self._match_by_location(item)
            for item in items
        ]
        located_ids = {ids[0] for ids in matches if len(ids) == 1}
        # A sidecar's own stem comes last: it has failed to match exactly, but may have been altered.
        item_names = [
            (*item.aliases, item.name.rpartition("/")[2]) if item.is_sidecar else (item.name, *item.aliases)
            for item in items
        ]
        for attempt in range(max(map(len, item_names), default=0)):
            unmatched = [index for index, ids in enumerate(matches) if not ids and attempt < len(item_names[index])]
            names = [item_names[index][attempt] for index in unmatched]
            for index, name, ids in zip(unmatched, names, self._name_matcher.match(names), strict=True):
                ids = [match for match in ids if match not in located_ids or self._has_exact_name(match, name)]
                matches[index] = self._filter_candidates(ids, _get_parent(items[index].file), items[index])
        return [ids or self._match_other_extension(item) for ids, item in zip(matches, items, strict=True)]

    def match_sidecar(self, path_stem: str) -> list[str]:
        """Return the ids of the samples that a per-image file could belong to, given its path without extension."""
        return self._match_by_location(ImageAnnotation(path_stem, path_stem, is_sidecar=True))

    def _match_by_location(self, item: ImageAnnotation) -> list[str]:
        """Match a sidecar file by its own name, and any other name as a path relative to its annotation file."""
        parts = split_path(item.name)
        if not item.is_sidecar:
            return self._ids_by_path.get("/".join([*split_path(_get_parent(item.file)), *parts]), [])
        if not parts:
            return []
        stem = parts[-1]
        ids = self._filter_candidates(self._ids_by_stem.get(stem.casefold(), []), _get_parent(item.name), item)
        is_sample_id = stem in self._paths_by_id
        return ids or ([stem] if is_sample_id else [])

    def _has_exact_name(self, sample_id: str, name: str) -> bool:
        """An altered name does not match a sample that another annotation names exactly."""
        file_name = "".join(split_path(name)[-1:])
        own_name = self._paths_by_id[sample_id].rpartition("/")[2].casefold()
        return sample_id in name or file_name.casefold() in (own_name, own_name.rpartition(".")[0])

    def _match_other_extension(self, item: ImageAnnotation) -> list[str]:
        """`a.jpg` matches `a.png` if there is no `a.jpg`."""
        stem = "" if item.is_sidecar or _get_parent(item.name) else item.name.rpartition(".")[0]
        return self._filter_candidates(self._ids_by_stem.get(stem.casefold(), []), _get_parent(item.file), item)

    def _filter_candidates(self, ids: list[str], directory: str, item: ImageAnnotation) -> list[str]:
        """Drop the samples that contradict the annotation's `directory`, then prefer those that agree with it most."""
        annotation_tokens = extract_directory_tokens(directory)
        required_tokens = annotation_tokens & self._all_image_tokens
        annotation_splits = annotation_tokens & {"train", "val", "test"}
        image_tokens = {
            sample_id: extract_directory_tokens(_get_parent(self._paths_by_id[sample_id])) for sample_id in ids
        }
        ids = []
        for sample_id, tokens in image_tokens.items():
            tokens_with_split = tokens | {self._splits_by_id.get(sample_id, "")}
            is_other_split = annotation_splits and tokens & SPLITS.keys() and not annotation_splits & tokens_with_split
            if required_tokens <= tokens_with_split and not is_other_split:
                ids.append(sample_id)
        if len(ids) > 1:
            hints = annotation_tokens | self._root_tokens | {item.split or find_split_in_name(item.file)}
            if required_tokens:
                ids = [sample_id for sample_id in ids if image_tokens[sample_id] == required_tokens] or ids
            ids = [sample_id for sample_id in ids if frozenset() < image_tokens[sample_id] <= hints] or ids
        if len(ids) > 1 and item.is_sidecar:
            ids = [sample_id for sample_id in ids if image_tokens[sample_id] == annotation_tokens] or ids
        return ids

    @cached_property
    def _all_image_tokens(self) -> frozenset[str]:
        directories = {_get_parent(path) for path in self._paths_by_id.values()}
        return frozenset().union(*map(extract_directory_tokens, directories))

    @cached_property
    def _ids_by_path(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for sample_id, path in self._paths_by_id.items():
            index[path].append(sample_id)
        return index

    @cached_property
    def _ids_by_stem(self) -> dict[str, list[str]]:
        """Also indexed by the whole file name, to match `a.jpg.txt`."""
        index = defaultdict(list)
        for sample_id, path in self._paths_by_id.items():
            file_name = path.rpartition("/")[2].casefold()
            for key in {file_name, file_name.rpartition(".")[0] or file_name}:
                index[key].append(sample_id)
        return index
