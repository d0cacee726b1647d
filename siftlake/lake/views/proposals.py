"""Views of the annotations that `propose` has made, and of what people decided about them."""

from siftlake.lake.views.fragments import rename_struct_labels, select_latest

VIEWS = {
    "_last_proposals": f"""
        SELECT p.*, dataset FROM {select_latest("proposals", "sample_id, label_set, task")} p
        JOIN (SELECT id, dataset FROM _present) ON id = sample_id""",
    # A proposal is outdated once a person's annotation of its sample or of one of its sources changes, and once a
    # source is in another split than the sample.
    "_outdated_proposals": """
        WITH dependencies AS (
            SELECT sample_id, label_set, task, unnest([sample_id] || sources) AS dependency_id,
                   unnest([base_run] || source_runs) AS expected_run
            FROM _last_proposals
        )
        SELECT d.sample_id, d.label_set, d.task FROM dependencies d
        LEFT JOIN _annotated a ON (a.sample_id, a.label_set, a.task) = (dependency_id, d.label_set, d.task)
        LEFT JOIN _current_splits own ON own.sample_id = d.sample_id
        LEFT JOIN _current_splits other ON other.sample_id = dependency_id
        WHERE manual_run IS DISTINCT FROM expected_run
           OR (other.split IN ('val', 'test') AND other.split IS DISTINCT FROM own.split)""",
    "_proposal_acceptances": """
        SELECT sample_id, label_set, task, split_part(origin, ' ', 1) AS run
        FROM _annotations SEMI JOIN _annotated USING (sample_id, label_set, task, run, written_at)
        WHERE starts_with(origin, 'propose-')""",
    "_current_proposals": f"""
        SELECT p.* REPLACE (
            {rename_struct_labels("objects")}, {rename_struct_labels("legend")},
            CASE WHEN is_accepted THEN 'accepted' WHEN rejected THEN 'rejected'
                 WHEN is_outdated THEN 'outdated' ELSE status END AS status)
        FROM (FROM _last_proposals WHERE status <> 'unrelated') p LEFT JOIN _name_maps USING (dataset, label_set)
        LEFT JOIN (SELECT *, true AS is_accepted FROM _proposal_acceptances) USING (sample_id, label_set, task, run)
        LEFT JOIN (SELECT DISTINCT *, true AS is_outdated FROM _outdated_proposals)
        USING (sample_id, label_set, task)""",
    "proposals": """
        SELECT sample_id, label_set, task, method, status, confidence, len(objects) AS object_count,
               _in_lake(mask) AS uri, legend, sources, model, run
        FROM _current_proposals""",
    "proposed_boxes": """
        SELECT sample_id, shape.label, shape.x1, shape.y1, shape.x2, shape.y2, shape.outline::JSON AS outline,
               coalesce(shape.attributes, '{}')::JSON AS attributes, shape.attributes->>'track_id' AS track_id,
               label_set, method, status, run
        FROM (SELECT *, unnest(objects) AS shape FROM _current_proposals) WHERE shape.fault IS NULL""",
}
