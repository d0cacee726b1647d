"""The origin, label set, annotator and source that are stored with every label and annotation."""

from dataclasses import dataclass

import polars as pl

from siftlake import defaults


@dataclass(frozen=True)
class LabelProvenance:
    """Defaults for the rows of one import. The fields are stored in the run's settings."""

    origin: str  # a file name, or `folders`
    label_set: str = defaults.LABEL_SET
    annotator: str | None = None
    review: bool = False

    @property
    def source(self) -> str:
        if self.review:
            return "review"
        return "person" if self.annotator else "import"

    def add_to_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Fill `origin`, `label_set`, `annotator` and `source` where `rows` lack them. A review overrides `source`."""

        def get_column(name: str) -> pl.Expr:
            return pl.col(name) if name in rows.columns else pl.lit(None, pl.String)

        annotator_source = pl.when(get_column("annotator").is_not_null()).then(pl.lit("person"))
        source = pl.coalesce(get_column("source"), annotator_source, pl.lit(self.source))
        filled_columns = {
            name: get_column(name).fill_null(pl.lit(getattr(self, name), pl.String))
            for name in ("origin", "label_set", "annotator")
        }
        return rows.with_columns(**filled_columns, source=pl.lit("review") if self.review else source)
