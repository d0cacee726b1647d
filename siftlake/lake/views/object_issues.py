"""Views of the issues of boxes and masks, and of the decisions on them."""

from siftlake.lake.schema import OBJECT_EDIT_ORIGIN
from siftlake.lake.views.fragments import select_latest


def _select_latest_renamed(table: str) -> str:
    """Return a query for the latest row of each issue in `table`, with the current names of its classes.

    Rows are omitted if their sample has lost its annotation, as after an undo.
    """
    return f"""
        SELECT t.* REPLACE (
            coalesce(names[label], label) AS label,
            coalesce(names[suggested_label], suggested_label) AS suggested_label)
        FROM {select_latest(table, "issue_id")} t JOIN (SELECT id, dataset FROM _present) ON id = sample_id
        LEFT JOIN _name_maps USING (dataset, label_set)
        WHERE task IS NULL OR (sample_id, label_set, task) IN (SELECT (sample_id, label_set, task) FROM _annotated)"""


def _format_box(prefix: str) -> str:
    corners = ", ".join(prefix + name for name in ("x1", "y1", "x2", "y2"))
    return f"format('{{:.0f}}, {{:.0f}} to {{:.0f}}, {{:.0f}}', {corners})"


VIEWS = {
    "_audited_objects": f"FROM ({_select_latest_renamed('object_issues')}) WHERE status IS NOT NULL",
    "_last_object_verdicts": f"FROM ({_select_latest_renamed('object_verdicts')}) WHERE action <> 'release'",
    # The latest annotation of a whole image that took effect. It supersedes the earlier issues and verdicts.
    # Accepting proposed outlines does not, because nobody has checked the boxes.
    "_annotation_revisions": f"""
        SELECT sample_id, label_set, task, max(seq) AS seq FROM _annotations
        LEFT JOIN (
            SELECT sample_id, label_set, task, coalesce(manual_run, run) AS run, true AS is_current FROM _annotated)
        USING (sample_id, label_set, task, run)
        WHERE origin IS DISTINCT FROM '{OBJECT_EDIT_ORIGIN}' AND (source = 'review' OR is_current) GROUP BY ALL""",
    # The verdicts of `clean` that are not superseded, and are permitted in the split that the sample is in now.
    "_active_object_verdicts": """
        SELECT v.* FROM _last_object_verdicts v LEFT JOIN _current_splits p ON p.sample_id = v.sample_id
        ANTI JOIN _annotation_revisions r
        ON (r.sample_id, r.label_set, r.task) = (v.sample_id, v.label_set, v.task) AND r.seq > v.seq
        WHERE action = 'queue' OR (action IN ('withhold', 'relabel') AND split = 'train')""",
    # An answer is permanent, except for a duplicate, whose object id passes to the next copy.
    "object_issues": f"""
        SELECT issue_id, sample_id, label_set, kind, score,
               CASE WHEN sample_id IN (FROM _unusable) THEN 'excluded'
                    WHEN last_action = 'dismiss' THEN 'dismissed'
                    WHEN revision_seq > seq THEN 'answered'
                    WHEN last_action = 'answer' AND (kind <> 'duplicate_box' OR verdict_seq > seq) THEN 'answered'
                    WHEN action = 'withhold' THEN 'withheld' WHEN action = 'relabel' THEN 'relabelled'
                    WHEN action = 'queue' THEN 'queued' ELSE 'open'
               END AS status,
               CASE kind WHEN 'missing_box' THEN 'add ' || suggested_label || ' at ' || {_format_box("suggested_")}
                    WHEN 'misplaced_box'
                        THEN 'move ' || label || ' from ' || {_format_box("")} || ' to ' || {_format_box("suggested_")}
                    ELSE if(suggested_label IS NULL, 'remove ', 'relabel ') || label || ' at ' || {_format_box("")}
                        || coalesce(' as ' || suggested_label, '')
               END AS suggestion,
               object_id, label, x1, y1, x2, y2, suggested_label, suggested_x1, suggested_y1, suggested_x2,
               suggested_y2, region, model, task, run
        FROM _audited_objects
        LEFT JOIN (SELECT issue_id, action AS last_action, seq AS verdict_seq FROM _last_object_verdicts)
        USING (issue_id)
        LEFT JOIN (SELECT issue_id, action FROM _active_object_verdicts) USING (issue_id)
        LEFT JOIN (SELECT sample_id, label_set, task, seq AS revision_seq FROM _annotation_revisions)
        USING (sample_id, label_set, task)""",
}
