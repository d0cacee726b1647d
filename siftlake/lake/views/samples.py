"""Views of samples, videos, splits and embeddings."""

from siftlake.lake.views.fragments import URI_SQL, select_latest

# The columns that a data set can be split by, besides the keys of `meta`, with their SQL expressions.
GROUPING_COLUMNS = {
    "domain": "domain",
    "video": "video",
    "folder": "parse_dirpath(if(video IS NULL, path, parse_dirpath(path)))",
    "top_folder": "split_part(path, '/', 1)",
    "run": "s.run",
}


def get_group_value_sql(column: str) -> str:
    """Return SQL for a sample's normalised value of the grouping column whose name is the SQL expression `column`."""
    return f"""lower(trim(coalesce(
        meta->>('/' || replace(replace({column}, '~', '~0'), '/', '~1')),
        CASE {column} {" ".join(f"WHEN '{name}' THEN {value}" for name, value in GROUPING_COLUMNS.items())} END)))"""


REVISED_COLUMNS = ", ".join(
    f"coalesce(r.{name}, s.{name}) AS {name}"
    for name in ("content_hash", "brightness", "highlight", "sharpness", "scaling")
)

VIEWS = {
    # Every sample with its latest location and revision, including samples whose file is missing.
    "_located": f"""
        SELECT s.* REPLACE ({REVISED_COLUMNS}), l.source, l.path, l.origin, l.copy, l.bytes, l.stamp, l.gone
        FROM (SELECT * FROM _samples QUALIFY row_number() OVER (PARTITION BY id ORDER BY seq, written_at) = 1) s
        JOIN {select_latest("locations", "sample_id")} l ON l.sample_id = s.id
        LEFT JOIN {select_latest("revisions", "sample_id")} r ON r.sample_id = s.id AND r.seq >= s.seq
        ANTI JOIN (FROM _fill_status WHERE status <> 'used') f ON f.sample_id = s.id
        WHERE _in_scope(s.dataset)""",
    "_fill_status": f"SELECT sample_id, status FROM {select_latest('fill_verdicts', 'sample_id')}",
    # The source samples of each generated sample.
    "_parents": "SELECT sample_id, unnest(sources) AS parent FROM _fills WHERE sample_id IS NOT NULL",
    "fills": """
        SELECT sample_id, r.dataset, label_set, label, sources,
               coalesce(f.settings->>'name', r.settings->>'method') AS method, model,
               f.settings::JSON AS settings, f.seed, coalesce(fault, s.status) AS status, _in_lake(copy) AS uri, f.run
        FROM _fills f JOIN _runs r ON r.id = f.run LEFT JOIN _fill_status s USING (sample_id)
        LEFT JOIN (SELECT sample_id, any_value(copy) AS copy FROM _locations GROUP BY 1) USING (sample_id)
        WHERE _in_scope(r.dataset)""",
    # Samples marked unusable, and generated samples whose source is unusable or has left the train split.
    "_excluded": """
        FROM _unusable UNION SELECT sample_id FROM _parents
        WHERE parent IN (FROM _unusable UNION ALL SELECT sample_id FROM _current_splits WHERE split <> 'train')""",
    # The samples whose image is available. If the only original is missing, its path may now hold another image.
    "_present": "SELECT * FROM _located WHERE copy IS NOT NULL OR NOT gone",
    "_content_hash_history": """
        SELECT id AS sample_id, content_hash FROM _samples UNION SELECT sample_id, content_hash FROM _revisions""",
    "_current_contents": f"SELECT * EXCLUDE (run, written_at, seq) FROM {select_latest('contents', 'sample_id')}",
    # Samples that are not video frames. `content_hash` is of the source files, `image_hash` of the rendered image.
    "_still_images": """
        SELECT s.* REPLACE (coalesce(file_hash, source_hash, content_hash) AS content_hash),
               s.content_hash AS image_hash, pixel_hash, pixel_format, original_copy
        FROM _located s LEFT JOIN _current_contents c ON c.sample_id = id
        LEFT JOIN (SELECT DISTINCT sample_id, source_hash FROM _prepared) p ON p.sample_id = id WHERE video IS NULL""",
    # The source files of the samples whose image is an 8-bit rendering without other preprocessing.
    "_scaled_originals": """
        SELECT id, coalesce(_in_lake(original_copy), origin) AS uri, content_hash AS file_hash FROM _still_images
        ANTI JOIN (
            SELECT dataset FROM _preparations
            WHERE (steps->>'crop') <> '[]' OR (steps->>'views') <> '[]' OR (steps->>'depth') <> '[]'
        ) USING (dataset)
        WHERE pixel_format IS NOT NULL AND copy IS NOT NULL""",
    "_video_files": f"SELECT * FROM {select_latest('videos', 'id')} WHERE _in_scope(dataset)",
    "_plan": f"SELECT * FROM {select_latest('split_plans', 'dataset')} WHERE _in_scope(dataset)",
    # A declared split takes precedence over an assigned one, unless the split plan ignores declared splits.
    "_current_splits": """
        SELECT * FROM _splits
        WHERE NOT (declared AND run IN (SELECT id FROM _runs SEMI JOIN (FROM _plan WHERE own) USING (dataset)))
        QUALIFY row_number() OVER (PARTITION BY sample_id ORDER BY declared DESC, seq DESC, written_at DESC) = 1""",
    "_hold_out": f"FROM {select_latest('hold_outs', 'dataset')} WHERE _in_scope(dataset) AND by_column IS NOT NULL",
    # A sample's video, its value of the column that its data set is split by, and whether it is to be held out.
    "_group_keys": f"""
        SELECT id, video, {get_group_value_sql("p.by_column")} AS shared,
               coalesce({get_group_value_sql("h.by_column")} = lower(trim(h.value)), false) AS held_out
        FROM _present s LEFT JOIN _plan p USING (dataset) LEFT JOIN _hold_out h USING (dataset)
        LEFT JOIN _merged_meta ON id = sample_id""",
    "_merged_meta": """
        SELECT sample_id,
               list_reduce(list(patch::JSON ORDER BY seq, written_at), lambda a, b: json_merge_patch(a, b)) AS meta
        FROM _meta GROUP BY sample_id""",
    "_skipped": f"SELECT * FROM {select_latest('skips', 'sample_id, label_set')} WHERE skipped",
    "_unusable": "SELECT sample_id FROM _skipped WHERE label_set IS NULL",
    "skips": """
        SELECT sample_id, label_set, label_set IS NULL AS unusable, annotator, written_at AS created_at, run
        FROM _skipped SEMI JOIN _present s ON s.id = sample_id""",
    "samples": f"""
        SELECT s.id, dataset, domain, path, {URI_SQL} AS uri, content_hash, width, height,
               brightness, highlight, sharpness, scaling,
               if(video IS NULL, NULL, regexp_replace(path, '/[^/]*$', '')) AS video, frame, time_s,
               coalesce(g.group_id, s.video, s.id) AS group_id,
               if(u.sample_id IS NULL, split, 'excluded') AS split, synthetic,
               coalesce(meta, '{{}}'::JSON) AS meta, s.run
        FROM _present s
        LEFT JOIN _current_splits p ON p.sample_id = s.id
        LEFT JOIN _excluded u ON u.sample_id = s.id
        LEFT JOIN {select_latest("groups", "sample_id")} g ON g.sample_id = s.id
        LEFT JOIN _merged_meta m ON m.sample_id = s.id""",
    "videos": f"""
        SELECT id, dataset, path, {URI_SQL} AS uri, content_hash, len(times) AS frames,
               times[-1] AS last_time_s, fps, skip_idle, damage, run
        FROM _video_files WHERE copy IS NOT NULL OR NOT gone""",
    "encoders": f"""
        SELECT dataset, encoder, model, dim FROM {select_latest("encoders", "dataset")} WHERE _in_scope(dataset)""",
    # Duplicate rows are found on the narrow columns, so that the vectors are streamed rather than materialised.
    "_unique_vectors": """
        SELECT content_hash, encoder, vector, file_index, file_row_number FROM _vectors
        SEMI JOIN (
            SELECT content_hash, encoder, min(written_at) AS written_at FROM _vectors GROUP BY ALL
        ) USING (content_hash, encoder, written_at)""",
    # One row for each sample and each encoder that has embedded its image.
    "_embedded_samples": """
        SELECT id, encoder, content_hash, dataset, path, origin, copy FROM _present
        JOIN (
            SELECT DISTINCT content_hash, encoder FROM _vectors SEMI JOIN _present USING (content_hash)
        ) USING (content_hash)""",
    "embeddings": """
        SELECT s.id AS sample_id, encoder, vector
        FROM _present s JOIN encoders USING (dataset) JOIN _unique_vectors USING (content_hash, encoder)""",
    "rejects": f"""
        SELECT uri, reason, dataset, run FROM {select_latest("rejects", "dataset, uri")}
        WHERE reason IS NOT NULL AND _in_scope(dataset)""",
}
