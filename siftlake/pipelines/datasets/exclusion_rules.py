"""The rules that exclude a sample by its split and its copies, for training pools and for `usability`."""

import polars as pl

from siftlake.arrays import Mask
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS

EXCLUDED_SPLIT = "excluded"


def get_exclusion_reason(is_held_out_copy: pl.Expr) -> pl.Expr:
    """Return an expression for the reason that a row is excluded, which is null for a usable row.

    The `samples` view reports the split `excluded` for a sample that is marked unusable.
    """
    return pl.coalesce(
        pl.when(pl.col("split") == EXCLUDED_SPLIT).then(pl.lit("excluded_split")),
        pl.when(pl.col("synthetic") & pl.col("split").is_in(HOLDOUT_SPLITS)).then(pl.lit("synthetic_held_out")),
        pl.when(is_held_out_copy).then(pl.lit("held_out_copy")),
    )


def mark_trainable(samples: pl.DataFrame, is_held_out_copy: Mask) -> pl.DataFrame:
    """Add `trainable` to rows of `load_samples`, and move unusable val and test rows to the split `excluded`.

    A trainable sample is in the train split and has no duplicate in val or test. `is_held_out_copy` is the result of
    `DuplicateGraph.find_leaks` for these rows.
    """
    is_usable = get_exclusion_reason(pl.lit(pl.Series(is_held_out_copy))).is_null()
    split = pl.col("split")
    return samples.with_columns(
        trainable=split.eq_missing("train") & is_usable,
        split=pl.when(split.is_in(HOLDOUT_SPLITS) & ~is_usable).then(pl.lit(EXCLUDED_SPLIT)).otherwise(split),
    )
