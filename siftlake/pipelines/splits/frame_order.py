"""Sorts numbered files into sequences, so that the frames of a recording are split by contiguous blocks."""

import numpy as np
import polars as pl

from siftlake.arrays import Floats, Ints
from siftlake.curation.sequences import FileOrder, dissolve_chained_blocks, find_frame_blocks
from siftlake.pipelines.datasets.duplicate_graph import DuplicateGraph

MIN_LABEL_RUN_LENGTH = 10  # mean files between label changes, from which each label is a sequence of its own
NUMBER_WIDTH = 20


def find_blocks(samples: pl.DataFrame, duplicates: DuplicateGraph, seed: int) -> tuple[Ints, Floats]:
    """Return the `leaders` and `priorities` of FrameBlocks for each row of `samples` and `duplicates`.

    `samples` has `path`, `stratum`, `declared_split`, `is_new` and `may_be_frame`.
    """
    leaders, priorities = np.arange(len(samples)), np.full(len(samples), np.nan, np.float32)
    files = _sort_into_sequences(samples)
    if len(files) > 2 and files["is_new"].any():
        rows = files["row"].to_numpy()
        columns = (files[name].to_numpy() for name in ("sequence", "label", "is_next_number", "is_new"))
        blocks = find_frame_blocks(
            FileOrder(duplicates.image_indices[rows], *columns), duplicates.neighbours.rows, seed
        )
        leaders[rows], priorities[rows] = rows[blocks.leaders], blocks.priorities
        leaders = dissolve_chained_blocks(leaders, duplicates.links.get_duplicates())
    return leaders, priorities


def _sort_into_sequences(samples: pl.DataFrame) -> pl.DataFrame:
    """A sequence is the files of one directory and declared split whose names agree up to the first digit.

    A block that spanned declared splits would expose their val and test samples, and leave none to score.
    """
    stem = pl.col("path").str.replace(r"\.[^./]*$", "")
    padded = stem.str.replace_all("([0-9]+)", "0" * NUMBER_WIDTH + "${1}")
    files = samples.with_row_index("row").filter("may_be_frame")
    files = files.select(
        "row",
        "is_new",
        label=(pl.col("stratum").rank("dense").cast(pl.Int64) - 1).fill_null(-1),
        prefix=pl.col("declared_split").fill_null("") + "/" + stem.str.extract("^((?:.*/)?[^/0-9]*)[0-9][^/]*$"),
        number=stem.str.extract("([0-9]+)[^0-9]*$").cast(pl.Int64, strict=False),
        natural_key=padded.str.replace_all(f"0*([0-9]{{{NUMBER_WIDTH}}})", "${1}"),
    )
    files = files.drop_nulls("prefix").sort("prefix", "natural_key", "row").drop("natural_key")
    label, prefix = pl.col("label"), pl.col("prefix")
    run_count = pl.struct(prefix, label).rle_id().n_unique().over(prefix.rle_id())
    has_long_runs = (pl.len().over("prefix") >= MIN_LABEL_RUN_LENGTH * run_count) & (label.min().over("prefix") >= 0)
    files = files.with_columns(run_label=pl.when(has_long_runs).then(label).otherwise(-1))
    return files.sort("prefix", "run_label", maintain_order=True).with_columns(
        sequence=pl.struct("prefix", "run_label").rle_id().cast(pl.Int64),
        # A name that is only a number is usually an index into a shuffled collection.
        is_next_number=(pl.col("number").diff() == 1).fill_null(False) & prefix.str.contains("[^/]$"),
    )
