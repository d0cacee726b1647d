"""Groups the files that form one sample: the views of two cameras, and their depth images."""

import re
from collections import defaultdict
from functools import reduce
from operator import xor

import polars as pl

from siftlake.formats.paths.listing import FILE_COLUMNS, FileListing


def group_companion_files(listing: FileListing, views: tuple[str, ...], depth: tuple[str, ...]) -> dict[str, list[str]]:
    """Reduce `listing` to each sample's primary file, and return the origins of its companions by primary origin.

    `views` and `depth` are each empty or a pair of keywords. A companion's path is the primary's with the first
    keyword replaced by the second, and with any extension. A file that belongs to no sample is recorded as unreadable.
    """
    if not (views or depth):
        return {}
    rows = listing.files.rows()
    rows_by_stem = defaultdict(list)
    for row in rows:
        rows_by_stem[_normalise_stem(row[0])].append(row)
    primary_keywords = [keywords[0] for keywords in (views, depth) if keywords]
    primary_rows = []
    companion_origins = {}
    grouped_origins = set()
    for path, origin, *size_and_stamp in rows:
        stem = _normalise_stem(path)
        if not all(_compile_keyword(keyword).search(stem) for keyword in primary_keywords):
            continue
        companion_stems = _derive_companion_stems(stem, views, depth)
        if unmatched_stem := next((name for name in companion_stems if len(rows_by_stem[name]) != 1), None):
            file_count = len(rows_by_stem[unmatched_stem])
            listing.unreadable[origin] = f"{file_count} files are called {unmatched_stem}, and it needs one"
            continue
        companion_rows = [rows_by_stem[name][0] for name in companion_stems]
        sizes, stamps = zip(size_and_stamp, *(row[2:] for row in companion_rows), strict=True)
        primary_rows.append((path, origin, sum(sizes), reduce(xor, map(hash, enumerate(stamps)))))
        companion_origins[origin] = [row[1] for row in companion_rows]
        grouped_origins |= {origin, *companion_origins[origin]}
    keyword_list = " and ".join(map(repr, primary_keywords))
    for origin in listing.files["origin"]:
        if origin not in grouped_origins:
            listing.unreadable.setdefault(origin, f"it belongs to no file with {keyword_list} in its path")
    listing.unreadable |= dict.fromkeys(listing.videos["origin"], "--views and --depth take images, not video")
    listing.files = pl.DataFrame(primary_rows, FILE_COLUMNS, orient="row")
    listing.videos = listing.videos.clear()
    return companion_origins


def _derive_companion_stems(primary_stem: str, views: tuple[str, ...], depth: tuple[str, ...]) -> list[str]:
    """Return the stem of the second view, followed by that of each view's depth image."""
    view_stems = [primary_stem, _replace_keyword(primary_stem, views)] if views else [primary_stem]
    depth_stems = [_replace_keyword(stem, depth) for stem in view_stems] if depth else []
    return view_stems[1:] + depth_stems


def _normalise_stem(path: str) -> str:
    return re.sub(r"\.\w+$", "", path).casefold()


def _compile_keyword(keyword: str) -> re.Pattern[str]:
    """Match `keyword` only as a whole token: not `top` in `laptop`, nor `cam1` in `cam10`."""
    before, after = (r"\d" if character.isdigit() else r"[^\W\d_]" for character in (keyword[0], keyword[-1]))
    return re.compile(f"(?<!{before}){re.escape(keyword.casefold())}(?!{after})")


def _replace_keyword(stem: str, keywords: tuple[str, ...]) -> str:
    return _compile_keyword(keywords[0]).sub(lambda _: keywords[1].casefold(), stem)
