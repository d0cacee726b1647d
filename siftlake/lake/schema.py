"""The stored tables. Only `delete` removes or changes a row, and every row records the run that wrote it.

Table and column names are part of the storage format, and must not be renamed.
"""

import polars as pl
from polars.datatypes import DataTypeClass

FORMAT_VERSION = 5  # earlier formats lack some of the tables, and are otherwise the same

Columns = dict[str, pl.DataType | DataTypeClass]

TEXT, INT, REAL = pl.String, pl.Int64, pl.Float64
TIME = pl.Datetime("us", "UTC")
# The fields of `formats.annotations.schema.Shape`, in its order.
OBJECT = pl.Struct(
    {
        "label": TEXT,
        **dict.fromkeys(("x1", "y1", "x2", "y2"), REAL),
        "outline": TEXT,
        "iscrowd": pl.Boolean,
        "attributes": TEXT,
        "native": TEXT,
        "fault": TEXT,
    }
)
BOX_COLUMNS = ("x1", "y1", "x2", "y2")
SUGGESTED_BOX_COLUMNS = tuple(f"suggested_{name}" for name in BOX_COLUMNS)
# An object as it is annotated and as it should be. It is missing if `label` is null, and is to be removed if
# `suggested_label` is. In a mask, `region` is the COCO RLE of the pixels that should get `suggested_label`.
OBJECT_CORRECTION: Columns = {
    **dict.fromkeys(("issue_id", "sample_id", "label_set", "task", "kind", "object_id"), TEXT),
    **dict.fromkeys(("label", "suggested_label", "region"), TEXT),
    **dict.fromkeys((*BOX_COLUMNS, *SUGGESTED_BOX_COLUMNS, "score"), REAL),
}
# The `origin` of an annotation in which a person changed single objects, without reviewing the rest of the image.
OBJECT_EDIT_ORIGIN = "object edit"
# The `origin` of a proposal that was accepted in bulk is the `propose` run. If the sample had a person's annotation,
# this and that annotation's run follow.
BASE_RUN_SEPARATOR = " after "
_LEGEND = pl.List(pl.Struct({"value": INT, "label": TEXT}))
_PROVENANCE_COLUMNS: Columns = {"source": TEXT, "annotator": TEXT, "origin": TEXT}
# `copy` is relative to the lake.
_LOCATION_COLUMNS: Columns = {
    "source": TEXT,
    "path": TEXT,
    "origin": TEXT,
    "copy": TEXT,
    "bytes": INT,
    "stamp": INT,
    "gone": pl.Boolean,
}

_DATA_COLUMNS: dict[str, Columns] = {
    # One row when a run finishes; a resumable run also has one, with no finish time, from before its first write.
    "runs": {
        "verb": TEXT,
        "dataset": TEXT,
        "settings": TEXT,
        "seed": INT,
        "inputs": TEXT,
        "outputs": TEXT,
        "outcome": TEXT,
        "undoes": TEXT,
        "started_at": TIME,
        "finished_at": TIME,
    },
    # A sample as it was first ingested; `revisions` can override some columns. `video` is an id in `videos`.
    "samples": {
        "id": TEXT,
        "dataset": TEXT,
        "domain": TEXT,
        "content_hash": TEXT,
        "width": INT,
        "height": INT,
        "brightness": REAL,
        "highlight": REAL,
        "sharpness": REAL,
        "scaling": TEXT,
        "video": TEXT,
        "frame": INT,
        "time_s": REAL,
        "synthetic": pl.Boolean,
    },
    # The location of a sample's original file; the latest row applies.
    "locations": {"sample_id": TEXT, **_LOCATION_COLUMNS},
    # A video file and how it was last sampled; the latest row applies. `times` has every frame's timestamp.
    "videos": {
        "id": TEXT,
        "dataset": TEXT,
        "content_hash": TEXT,
        **_LOCATION_COLUMNS,
        "fps": REAL,
        "skip_idle": pl.Boolean,
        "damage": TEXT,
        "times": pl.List(REAL),
    },
    # The hashes of a sample's source file and of its pixels; the latest row applies. An image of more than 8 bits also
    # has its `pixel_format`, its value range and, after `ingest --copy`, the stored `original_copy` of the file.
    "contents": {
        **dict.fromkeys(("sample_id", "file_hash", "pixel_hash", "pixel_format", "original_copy"), TEXT),
        **dict.fromkeys(("low", "high"), REAL),
    },
    # A sample's image after its file was re-saved or its intensity scale was widened; the latest row applies.
    "revisions": {
        **dict.fromkeys(("sample_id", "content_hash", "scaling"), TEXT),
        **dict.fromkeys(("brightness", "highlight", "sharpness"), REAL),
    },
    # The fields of `media.bit_depth.IntensityScale`. The latest row for a data set and pixel format applies.
    "scales": {"dataset": TEXT, "pixel_format": TEXT, "low": REAL, "high": REAL, "exponent": REAL},
    # A data set's preprocessing steps, as JSON. Formats up to 4 have `prepared` in place of `contents`.
    "preparations": {"dataset": TEXT, "steps": TEXT},
    "prepared": {"sample_id": TEXT, "source_hash": TEXT},
    "thumbnails": {"content_hash": TEXT, "jpeg": pl.Binary, "sketch": pl.Binary},
    # A null reason withdraws an earlier row for the same file.
    "rejects": {"dataset": TEXT, "uri": TEXT, "reason": TEXT},
    "labels": {"sample_id": TEXT, "label_set": TEXT, "label": TEXT, **_PROVENANCE_COLUMNS},
    # The tombstones of deleted files, which `ingest` skips unless the latest row is `restored`.
    "deletions": {"fingerprint": INT, "restored": pl.Boolean},
    "imports": {"dataset": TEXT, "digest": TEXT},
    "meta": {"sample_id": TEXT, "patch": TEXT},
    # One annotator's annotation of a sample: its `objects` (task `detect`; none means confirmed empty), or a `mask`
    # file in the lake with the class of each pixel value (task `segment`). Not `usable` if every object has a fault.
    # For the task `tag`, `legend` lists the tags, without values; an empty one confirms that the sample has none.
    "annotations": {
        "sample_id": TEXT,
        "label_set": TEXT,
        "task": TEXT,
        **_PROVENANCE_COLUMNS,
        "usable": pl.Boolean,
        "objects": pl.List(OBJECT),
        "mask": TEXT,
        "legend": _LEGEND,
        "native": TEXT,
    },
    # A complete annotation that `propose` made; the latest row for a sample, label set and task applies. `status` is
    # pending, unsure, or unrelated for a numbered file that is no frame of its neighbour's recording.
    # `base_run` is the run of the person's annotation that the sample had, and `source_runs` are those of `sources`,
    # the samples that it was derived from. `inputs` is a digest by which a later run recognises finished work.
    "proposals": {
        **dict.fromkeys(("sample_id", "label_set", "task", "method", "model", "status", "base_run", "inputs"), TEXT),
        **dict.fromkeys(("sources", "source_runs"), pl.List(TEXT)),
        "rejected": pl.Boolean,
        "confidence": REAL,
        "objects": pl.List(OBJECT),
        "mask": TEXT,
        "legend": _LEGEND,
    },
    # The track of a person's object that has no `track_id` attribute; the latest row applies.
    "object_tracks": dict.fromkeys(("sample_id", "object_id", "track_id"), TEXT),
    # The classes that annotation files declare or use, in their order, with a mask class's pixel value and colour.
    "class_lists": {
        "dataset": TEXT,
        "label_set": TEXT,
        "task": TEXT,
        "label": TEXT,
        "value": INT,
        "colour": INT,
        "native": TEXT,
    },
    # The latest row for a stored `label` applies. A merged class takes the id of the label marked `keeper`.
    "class_maps": {"dataset": TEXT, "label_set": TEXT, "label": TEXT, "becomes": TEXT, "keeper": pl.Boolean},
    # The shortcut `key` and the colour of a class in the dashboard. The latest row for a stored `label` applies.
    "class_styles": {**dict.fromkeys(("dataset", "label_set", "task", "label", "key"), TEXT), "colour": INT},
    # A COCO file's `info` and `licenses`, as JSON.
    "credits": {"dataset": TEXT, "native": TEXT},
    "splits": {"sample_id": TEXT, "split": TEXT, "declared": pl.Boolean},
    "groups": {"sample_id": TEXT, "group_id": TEXT},
    # The latest row for a data set applies. If `own` is true, declared splits are ignored.
    "split_plans": {"dataset": TEXT, "by_column": TEXT, "val": REAL, "test": REAL, "own": pl.Boolean},
    # The samples with this value of this column are the test split. The latest row for a data set applies.
    "hold_outs": {"dataset": TEXT, "by_column": TEXT, "value": TEXT},
    # The decision of `clean` on a sample's issue of one `kind`, or on its `consensus`; the latest row applies.
    # `action` is withhold, queue, relabel, consensus, dismiss or release.
    "verdicts": {"sample_id": TEXT, "kind": TEXT, "label_set": TEXT, "action": TEXT, "label": TEXT, "score": REAL},
    # The rows of the last run that wrote `annotators` for a label set apply, in this table and in `consensus`.
    "annotators": {
        "dataset": TEXT,
        "label_set": TEXT,
        "annotator": TEXT,
        "labels": INT,
        "quality": REAL,
        "agreement": REAL,
    },
    "consensus": {
        "sample_id": TEXT,
        "label_set": TEXT,
        "label": TEXT,
        "confidence": REAL,
        "agreement": REAL,
        "annotators": INT,
    },
    # The latest row for a data set names its active encoder. A null `model` means imported vectors.
    "encoders": {"dataset": TEXT, "encoder": TEXT, "model": TEXT, "dim": INT},
    "vectors": {"content_hash": TEXT, "encoder": TEXT, "vector": pl.List(pl.Float32)},
    # The embedding of an object of the image `content_hash`. The view `_hashed_objects` defines `region_hash`.
    "object_vectors": {"content_hash": TEXT, "region_hash": TEXT, "encoder": TEXT, "vector": pl.List(pl.Float32)},
    # The connected regions of a `mask` file, each with its pixel value, its box and its `outline` as COCO RLE.
    "regions": {
        "mask": TEXT,
        "regions": pl.List(pl.Struct({"value": INT, **dict.fromkeys(("x1", "y1", "x2", "y2"), REAL), "outline": TEXT})),
    },
    # A null status withdraws an earlier row for the same sample, kind and label set.
    "issues": {
        "sample_id": TEXT,
        "kind": TEXT,
        "label_set": TEXT,
        "score": REAL,
        "suggestion": TEXT,
        "other_id": TEXT,
        "status": TEXT,
    },
    # An issue of a box or a mask region. A null status withdraws an earlier row with the same `issue_id`.
    "object_issues": {**OBJECT_CORRECTION, "model": TEXT, "status": TEXT},
    # The decision on such an issue; the latest row applies. `action` is withhold, queue, relabel or release from
    # `clean`, or answer or dismiss from a person.
    "object_verdicts": {**OBJECT_CORRECTION, "action": TEXT},
    "picks": {"sample_id": TEXT, "label_set": TEXT, "round": INT, "rank": INT, "reason": TEXT},
    # The linear probe's prediction for a pick, from the run that picked it or assigned it to an annotator.
    "suggestions": {"sample_id": TEXT, "label": TEXT, "confidence": REAL},
    # The annotator to whom a pick is assigned; the latest row applies.
    "claims": {"sample_id": TEXT, "label_set": TEXT, "annotator": TEXT},
    # The latest row applies. With no `label_set`, the sample is unusable for all of them.
    "skips": {"sample_id": TEXT, "label_set": TEXT, "skipped": pl.Boolean, "annotator": TEXT},
    # Every image that `fill` generated for the class `label`. A rejected one has a `fault` and no sample.
    "fills": {
        **dict.fromkeys(("sample_id", "label_set", "label", "model", "settings", "fault"), TEXT),
        "sources": pl.List(TEXT),
        "number": INT,
        "seed": INT,
    },
    # The latest row applies. A fill that is not `used` is no longer a sample.
    "fill_verdicts": {"sample_id": TEXT, "status": TEXT},
    # One trial of a study. `arm` has the varied parameters and `metrics` the results, both as JSON.
    "trials": {"arm": TEXT, "seed": INT, "samples": INT, "metrics": TEXT},
    "models": {
        "dataset": TEXT,
        "task": TEXT,
        "label_set": TEXT,
        "encoder": TEXT,
        "classes": pl.List(TEXT),
        "metrics": TEXT,
        "weights": pl.List(pl.List(pl.Float32)),
    },
    # Details of the model of the same run; formats 1 and 2 have only linear probes, and none of these rows. `card` is
    # the configuration of the network in `folder`, `source` the name that a probe's encoder is loaded by, `commonest`
    # the majority class, and `seen` the first 60 bits of each training image's hash. A model that was not `promoted`
    # never became current.
    "model_cards": {
        **dict.fromkeys(("architecture", "folder", "card", "source", "commonest"), TEXT),
        "background": pl.Boolean,
        "promoted": pl.Boolean,
        "seen": pl.List(INT),
    },
    # A model's prediction for a sample: its class or boxes in `said`, or a `mask` file in the lake whose values are
    # indices into the model's classes. `doubt` is the uncertainty, from 0 to 1.
    "outputs": {
        "model": TEXT,
        "sample_id": TEXT,
        "doubt": REAL,
        "said": pl.List(pl.Struct({"label": TEXT, **dict.fromkeys(("confidence", "x1", "y1", "x2", "y2"), REAL)})),
        "mask": TEXT,
    },
    # The rest of a row of `outputs`: the outline of each box in `said`, as a COCO `segmentation`, or an imported
    # model's probability of each of its first classes.
    "output_details": {"model": TEXT, "sample_id": TEXT, "outlines": pl.List(TEXT), "probabilities": pl.List(REAL)},
    # The samples that the model of the same run was fitted on (`split` is train) or scored on (val or test).
    "model_samples": {"sample_id": TEXT, "split": TEXT},
    # A named selection; the latest row for a data set and name applies. A live one is defined by the SQL predicate
    # `condition`, and a `frozen` one by the rows of `subset_members` from the same run.
    "subsets": {"dataset": TEXT, "name": TEXT, "condition": TEXT, "frozen": pl.Boolean, "removed": pl.Boolean},
    "subset_members": {"sample_id": TEXT},
    # Formats 1 and 2 have this in place of `outputs`. The run's id is the model's id.
    "predictions": {"sample_id": TEXT, "label": TEXT, "confidence": REAL},
}

TABLES: dict[str, Columns] = {
    name: columns | {"run": TEXT, "written_at": TIME} for name, columns in _DATA_COLUMNS.items()
}

# The `architecture` of a model that is only its imported predictions. Its `source` is its name, which is also its id.
IMPORTED_ARCHITECTURE = "imported"

# Keyed by content, so any data set's run may have written the rows that another one reads.
SHARED_TABLES = ("thumbnails", "vectors", "object_vectors", "regions")

# In issues and verdicts of this kind, the suggestion is the sample's complete list of tags, as JSON.
TAG_ISSUE_KIND = "wrong_tags"

# The stored values of `picks.reason` that request a review of an existing label, by issue kind. Lakes hold these
# strings, so they must not be reworded.
REVIEW_REASONS = {
    "label": "review: its label is probably wrong",
    "disputed": "review: its annotators disagree",
    "label_conflict": "review: a copy has another label",
    TAG_ISSUE_KIND: "review: its tags are probably wrong",
}

# A supervisor run writes no rows and only starts other runs; its outcome stores its `status`. This maps the stored
# `verb` of such runs to the name of their lock, a template over their `settings`. Every release must use these names.
SUPERVISOR_LOCK_NAMES = {"job": "run of the job {file}"}


def conform_rows(table: str, rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with exactly the columns and types of `table`. Columns that `rows` lacks are null."""
    return rows.select(
        (pl.col(name) if name in rows.columns else pl.lit(None)).cast(dtype).alias(name)
        for name, dtype in TABLES[table].items()
    )
