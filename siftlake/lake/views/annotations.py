"""Views of boxes and masks."""

from siftlake.lake.schema import BASE_RUN_SEPARATOR
from siftlake.lake.views.fragments import LATEST, rename_struct_labels, select_latest
from siftlake.lake.views.tags import STORED_TAGS_SQL


def _round_coordinates(prefix: str) -> str:
    """Return the SQL list of a box's coordinates in hundredths of a pixel, with -1 for one that is not finite."""
    return ", ".join(f"coalesce(try_cast(100 * {prefix}{name} AS BIGINT), -1)" for name in ("x1", "y1", "x2", "y2"))


VIEWS = {
    # The key of each current annotation: the latest review, else the latest. Only the narrow columns are sorted.
    # `manual_run` is the run of that annotation. A proposal that was accepted in bulk replaces it, for as long as it is
    # the one that the proposal was made for, or was imported with, and never in val or test.
    "_annotated": f"""
        WITH manual AS MATERIALIZED (
            SELECT sample_id, label_set, task, usable, run, written_at, run AS manual_run
            FROM _annotations SEMI JOIN _present ON id = sample_id WHERE source IS DISTINCT FROM 'model'
            QUALIFY row_number() OVER (
                PARTITION BY sample_id, label_set, task
                ORDER BY usable DESC, source = 'review' DESC, seq DESC, written_at DESC) = 1
        ), accepted AS MATERIALIZED (
            SELECT sample_id, label_set, task, usable, run, written_at, manual_run
            FROM (FROM _annotations WHERE source = 'model') SEMI JOIN _present ON id = sample_id
            ANTI JOIN (FROM _current_splits WHERE split IN ('val', 'test')) USING (sample_id)
            LEFT JOIN (SELECT sample_id, label_set, task, manual_run FROM manual) USING (sample_id, label_set, task)
            WHERE coalesce(manual_run, '') IN (split_part(origin, '{BASE_RUN_SEPARATOR}', 2), run)
            QUALIFY row_number() OVER (PARTITION BY sample_id, label_set, task {LATEST}) = 1
        )
        FROM manual ANTI JOIN accepted USING (sample_id, label_set, task) UNION ALL FROM accepted""",
    "_every_annotation": """
        SELECT a.*, dataset, c.run IS NOT NULL AS current
        FROM _annotations a JOIN (SELECT id, dataset FROM _located) ON id = a.sample_id
        LEFT JOIN _annotated c USING (sample_id, label_set, task, run, written_at)""",
    "annotations": f"""
        SELECT sample_id, label_set, task, current AND usable AS current, objects, _in_lake(mask) AS uri, source,
               annotator, written_at AS created_at, origin, run, if(task = 'tag', {STORED_TAGS_SQL}, NULL) AS tags
        FROM _every_annotation""",
    "_renamed_annotations": f"""
        SELECT a.* REPLACE ({rename_struct_labels("objects")}, {rename_struct_labels("legend")})
        FROM _every_annotation a LEFT JOIN _name_maps USING (dataset, label_set)""",
    # One row for each box of a current annotation, including invalid boxes, which have a `fault`.
    # `object_id` depends only on the sample, the label set, the coordinates and the number of earlier equal boxes.
    "_objects": f"""
        SELECT * EXCLUDE (box_hashes, box_hash),
               left(md5(concat_ws(' ', sample_id, label_set, {_round_coordinates("")},
                   if(list_position(box_hashes, box_hash) > object_index, 0,
                      len(list_filter(box_hashes[:object_index], lambda other: other = box_hash))))), 16) AS object_id
        FROM (
            SELECT sample_id, label_set, source, annotator, run, unnest(objects, recursive := true),
                   unnest(range(len(objects))) AS object_index, unnest(box_hashes) AS box_hash, box_hashes
            FROM (
                SELECT *, list_transform(objects, lambda shape: hash({_round_coordinates("shape.")})) AS box_hashes
                FROM _renamed_annotations WHERE current
            )
        )""",
    "_current_tracks": f"SELECT object_id, track_id FROM {select_latest('object_tracks', 'object_id')}",
    # A track id from `propose` is an attribute, like an imported one, which takes precedence.
    "_tracked_objects": """
        SELECT o.* REPLACE (
            if(track_id IS NULL, attributes,
               json_merge_patch(json_object('track_id', track_id), coalesce(attributes, '{}'))::VARCHAR) AS attributes)
        FROM _objects o LEFT JOIN _current_tracks USING (object_id)""",
    "boxes": """
        SELECT sample_id, label, x1, y1, x2, y2, outline::JSON AS outline, iscrowd,
               coalesce(attributes, '{}')::JSON AS attributes, label_set, source, annotator, run, object_id,
               attributes->>'track_id' AS track_id
        FROM _tracked_objects WHERE fault IS NULL""",
    "masks": """
        SELECT sample_id, _in_lake(mask) AS uri, legend, label_set, source, annotator, run
        FROM _renamed_annotations WHERE current AND task = 'segment' """,
}
