"""Loading the tags of many samples as one array, and converting between tags and their JSON text."""

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
import polars as pl

from siftlake.arrays import Mask, TagTargets
from siftlake.lake.snapshot import Snapshot


def attach_tags(snapshot: Snapshot, samples: pl.DataFrame, label_set: str) -> pl.DataFrame:
    """Return `samples` with the `tags` and `suspect_tags` of each `id`. Both are null for an unlabelled sample."""
    query = "SELECT sample_id AS id, tags, suspect_tags FROM _tag_sets WHERE label_set = ?"
    return samples.join(snapshot.query_frame(query, label_set), on="id", how="left", maintain_order="left")


def list_tag_names(tags: pl.Series) -> list[str]:
    """Return the sorted distinct names in the lists `tags`."""
    return tags.explode(empty_as_null=False).drop_nulls().unique().sort().to_list()


def encode_tags(tags: pl.Series, classes: Sequence[str]) -> Mask:
    """Return whether each list of `tags` contains each of `classes`, (len(tags), len(classes))."""
    entries = tags.to_frame("tag").with_row_index().explode("tag", empty_as_null=False)
    entries = entries.join(pl.Series("tag", classes, pl.String).to_frame().with_row_index("column"), on="tag")
    is_present = np.zeros((len(tags), len(classes)), bool)
    is_present[entries["index"].to_numpy(), entries["column"].to_numpy()] = True
    return is_present


def build_tag_targets(samples: pl.DataFrame, classes: Sequence[str]) -> TagTargets:
    """Return the (samples, classes) targets of labelled rows of `attach_tags`. Suspect tags are unknown."""
    targets = encode_tags(samples["tags"], classes).astype(np.int8)
    targets[encode_tags(samples["suspect_tags"], classes)] = -1
    return targets


def format_tags(tags: Iterable[str]) -> str:
    """Return `tags` as the JSON text of a suggestion: a sorted list."""
    return msgspec.json.encode(sorted(tags)).decode()


def parse_tags(suggestions: pl.Series) -> pl.Series:
    """Return the list of tags in each text of `format_tags`."""
    return suggestions.str.json_decode(pl.List(pl.String))
