"""The built-in suite of `validate`: for each check, a table from the lake and an expectation on it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from siftlake.formats.annotations.schema import VOID_NAMES
from siftlake.lake.queries import get_active_encoder
from siftlake.lake.schema import TAG_ISSUE_KIND
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.curation.audit import AuditResult
from siftlake.pipelines.curation.issue_store import BOX_ISSUE_KINDS
from siftlake.pipelines.models.exposure import find_exposed_held_out
from siftlake.pipelines.models.fitted_images import load_encoder_images
from siftlake.tasks import DETECT, SEGMENT, TASK_SPECS


@dataclass(frozen=True)
class ValidationLimits:
    classes: list[str] | None
    min_per_class: int
    max_noise: float


@dataclass(frozen=True)
class TableExpectation:
    """A Great Expectations `type` and its `kwargs`, with the table that it applies to."""

    name: str
    table: pl.DataFrame
    type: str
    kwargs: dict[str, Any]
    remedy: str | None = None
    fails_if_empty: bool = False
    only_warns: bool = False
    skip_reason: str | None = None  # set if it cannot run


def list_used_classes(snapshot: Snapshot, label_set: str) -> list[str]:
    """Return the classes that any label, box or mask of `label_set` uses."""
    query = "SELECT DISTINCT label FROM _class_uses WHERE label_set = ?"
    return snapshot.query_frame(query, label_set)["label"].to_list()


def build_builtin_expectations(
    snapshot: Snapshot, selected: pl.DataFrame, label_set: str, limits: ValidationLimits, audit_result: AuditResult
) -> Iterator[TableExpectation]:
    """Yield the built-in checks of the samples whose `id` is in `selected`."""

    def query_table(query: str) -> pl.DataFrame:
        """In `query`, `s` is the selected samples and `$1` the label set."""
        return snapshot.query_frame(
            f"WITH s AS (FROM samples SEMI JOIN selected USING (id) WHERE $1 IS NOT NULL) {query} ORDER BY 1",
            label_set,
            selected=selected,
        )

    class_uses = (
        "s JOIN (SELECT DISTINCT sample_id, task, label FROM _class_uses WHERE label_set = $1) ON id = sample_id"
    )
    no_classes_reason = "no --classes were given; after a validation has passed, its classes are the default"
    yield TableExpectation(
        "labels are known",
        query_table(f"SELECT path, label FROM {class_uses}"),
        "expect_column_values_to_be_in_set",
        {"column": "label", "value_set": limits.classes or [""]},
        "Correct them, merge the class with `siftlake classes`, or allow it with --classes.",
        skip_reason=None if limits.classes else no_classes_reason,
    )
    class_sizes = query_table(f"""
        SELECT label, count(DISTINCT id) FILTER (
            split = 'train' AND id NOT IN (SELECT sample_id FROM _class_labels WHERE withheld AND label_set = $1)
            AND NOT synthetic
        ) AS samples FROM {class_uses} GROUP BY label""")
    yield TableExpectation(
        f"each class has {limits.min_per_class} training samples",
        class_sizes.filter(~pl.col("label").str.to_lowercase().is_in(VOID_NAMES)),
        "expect_column_values_to_be_between",
        {"column": "samples", "min_value": limits.min_per_class},
        "Label more with `siftlake select`, or lower --min-per-class.",
        fails_if_empty=True,
    )
    boxes = query_table("""
        SELECT path, CASE WHEN fault IS NOT NULL THEN label || ': ' || fault
                          WHEN NOT (0 <= x1 AND x2 <= width AND 0 <= y1 AND y2 <= height) THEN 'outside' END AS fault
        FROM _objects o JOIN s ON id = sample_id
        ANTI JOIN (FROM issues WHERE kind = 'bad_box' AND status = 'dismissed') USING (sample_id, label_set)
        WHERE label_set = $1""")
    if len(boxes):
        yield TableExpectation(
            "boxes are sound and inside their image",
            boxes,
            "expect_column_values_to_be_null",
            {"column": "fault"},
            "Correct them, or accept their loss with `siftlake clean --dismiss bad_box`.",
        )
    yield from _build_object_expectations(query_table, limits, audit_result)
    yield TableExpectation(
        "samples are on one side of the splits",
        query_table("""
            SELECT s.path, 'like ' || o.path || ' in ' || o.split AS leak FROM s
            LEFT JOIN (FROM issues WHERE kind = 'leak' AND status = 'open') ON s.id = sample_id
            LEFT JOIN samples o ON o.id = other_id"""),
        "expect_column_values_to_be_null",
        {"column": "leak"},
        "Run `siftlake split --redraw`, or accept them with `siftlake clean --dismiss leak`.",
        skip_reason=audit_result.not_run.get("leak"),
    )
    yield from _build_encoder_expectations(snapshot, query_table("SELECT path, id FROM s"))
    yield TableExpectation(
        "val and test samples are real",
        query_table("SELECT path, synthetic FROM s WHERE split IN ('val', 'test')"),
        "expect_column_values_to_be_in_set",
        {"column": "synthetic", "value_set": [False]},
        "Remove the synthetic samples from val and test.",
    )
    vector_norms = query_table(
        "SELECT path, sqrt(list_dot_product(vector, vector)) AS length FROM s LEFT JOIN embeddings ON id = sample_id"
    ).fill_nan(0)
    yield TableExpectation(
        "samples have a vector",
        vector_norms,
        "expect_column_values_to_not_be_null",
        {"column": "length"},
        "Run `siftlake embed`.",
        fails_if_empty=True,
    )
    yield TableExpectation(
        "vectors are finite",
        vector_norms,
        "expect_column_values_to_be_between",
        {"column": "length", "min_value": 0.99, "max_value": 1.01},
        "Undo their `embed`, and embed again.",
    )
    yield TableExpectation(
        f"the estimated share of wrong labels is at most {limits.max_noise:g}",
        pl.DataFrame({"noise_rate": [audit_result.noise_rate]}),
        "expect_column_max_to_be_between",
        {"column": "noise_rate", "max_value": limits.max_noise},
        "Review the suspect labels that `siftlake clean` queues, or raise --max-noise.",
        skip_reason=audit_result.not_run.get("label"),
    )
    if audit_result.tag_noise_rate is not None or TAG_ISSUE_KIND in audit_result.not_run:
        yield TableExpectation(
            f"the estimated share of samples with a wrong tag is at most {limits.max_noise:g}",
            pl.DataFrame({"noise_rate": [audit_result.tag_noise_rate]}),
            "expect_column_max_to_be_between",
            {"column": "noise_rate", "max_value": limits.max_noise},
            "Review the suspect tags that `siftlake clean` queues, or raise --max-noise.",
            skip_reason=audit_result.not_run.get(TAG_ISSUE_KIND),
        )


def _build_object_expectations(
    query_table: Callable[[str], pl.DataFrame], limits: ValidationLimits, audit_result: AuditResult
) -> Iterator[TableExpectation]:
    """Yield the checks of the boxes and masks that the audit has examined."""
    audited_kinds = audit_result.issues.keys() | audit_result.not_run.keys()
    if "duplicate_box" in audited_kinds:
        yield TableExpectation(
            "no box is a duplicate or degenerate",
            query_table("""
                SELECT path, suggestion AS correction FROM s LEFT JOIN (
                    FROM object_issues
                    WHERE label_set = $1 AND status = 'open' AND (kind = 'duplicate_box' OR score = 1)
                ) ON id = sample_id"""),
            "expect_column_values_to_be_null",
            {"column": "correction"},
            "Run `siftlake clean`, which keeps them out of training, or correct them.",
        )
    for task, kind in ((DETECT, "missing_box"), (SEGMENT, "wrong_mask")):
        if kind not in audited_kinds:
            continue
        task_kinds = audited_kinds & ({*BOX_ISSUE_KINDS} - {"duplicate_box"} if task == DETECT else {kind})
        # A mask counts once, however many regions it has; a missing box counts as a box.
        table = query_table(f"""
            SELECT coalesce(sum(score), 0) / greatest(1, count(*) FILTER (kind = 'missing_box') + (
                SELECT sum(coalesce(len(objects), 1)) FROM _every_annotation SEMI JOIN s ON id = sample_id
                WHERE current AND task = '{task}' AND label_set = $1
            )) AS noise_rate
            FROM (
                SELECT any_value(kind) AS kind, max(score) AS score FROM object_issues SEMI JOIN s ON id = sample_id
                WHERE task = '{task}' AND label_set = $1 AND status NOT IN ('dismissed', 'answered', 'excluded')
                GROUP BY if(kind = 'wrong_mask', sample_id, issue_id)
            )""")
        yield TableExpectation(
            f"the share of suspect {TASK_SPECS[task].description} is at most {limits.max_noise:g}",
            table,
            "expect_column_max_to_be_between",
            {"column": "noise_rate", "max_value": limits.max_noise},
            "Review them in the dashboard, or raise --max-noise.",
            skip_reason=audit_result.not_run[kind] if task_kinds <= audit_result.not_run.keys() else None,
        )


def _build_encoder_expectations(snapshot: Snapshot, samples: pl.DataFrame) -> Iterator[TableExpectation]:
    """Yield a leak check if the active encoder was pretrained in this lake. `samples` has `path` and `id`."""
    encoder = get_active_encoder(snapshot)
    if encoder is None:
        return
    pretraining_images = load_encoder_images(snapshot, encoder.key)
    if len(pretraining_images):
        is_leak = pl.col("id").is_in(find_exposed_held_out(snapshot, pretraining_images).implode())
        description = f"in a group that {encoder.model} was fitted on"
        yield TableExpectation(
            "the encoder was fitted on no val or test group",
            samples.select("path", leak=pl.when(is_leak).then(pl.lit(description))),
            "expect_column_values_to_be_null",
            {"column": "leak"},
            "Run `siftlake pretrain` again, or activate another encoder with `siftlake embed --encoder`.",
        )
