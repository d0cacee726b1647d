"""Views of objects (boxes, outlines and mask regions) and of their embeddings."""

# The names of void and background classes, as `formats.annotations` recognises them: for any pixel value, and for 0.
NON_OBJECT_NAME_PATTERN = "void|ignored?|unlabell?ed|_*(back[ _-]?grounds?|bg|bkg|bkgd)_*"
ZERO_VALUE_NAME_PATTERN = "0|none|nothing|empty|others?|negative|(no|non|not)[ _-].+"

VIEWS = {
    "_mask_regions": """
        SELECT mask, unnest(regions, recursive := true) FROM _regions
        SEMI JOIN (SELECT mask, min(written_at) AS written_at FROM _regions GROUP BY ALL) USING (mask, written_at)""",
    # The `object_id` of a region depends only on its sample, label set and pixels.
    "_region_objects": f"""
        SELECT left(md5(concat_ws(' ', sample_id, label_set, outline)), 16) AS object_id, *
        FROM (
            SELECT sample_id, label_set, task, source, annotator, run, mask, unnest(legend, recursive := true)
            FROM _renamed_annotations WHERE current AND task = 'segment'
        ) JOIN _mask_regions USING (mask, value)
        WHERE NOT regexp_full_match(label, '{NON_OBJECT_NAME_PATTERN}', 'i')
          AND NOT (value = 0 AND regexp_full_match(label, '{ZERO_VALUE_NAME_PATTERN}', 'i'))""",
    "_all_objects": """
        SELECT object_id, sample_id, label, x1, y1, x2, y2, outline, 'detect' AS task, object_index, label_set, source,
               annotator, run
        FROM _objects WHERE fault IS NULL
        UNION ALL SELECT object_id, sample_id, label, x1, y1, x2, y2, outline, task, NULL, label_set, source,
                         annotator, run
        FROM _region_objects""",
    "all_objects": "SELECT * REPLACE (outline::JSON AS outline) FROM _all_objects",
    # `region_hash` covers the image and the geometry, so objects with the same pixels share one stored vector.
    "_hashed_objects": """
        SELECT o.*, dataset, content_hash, width, height,
               left(md5(concat_ws(' ', content_hash, try_cast(100 * x1 AS BIGINT), try_cast(100 * y1 AS BIGINT),
                                  try_cast(100 * x2 AS BIGINT), try_cast(100 * y2 AS BIGINT), outline)), 16)
                   AS region_hash
        FROM _all_objects o JOIN _present s ON s.id = sample_id""",
    "_unique_object_vectors": """
        SELECT region_hash, encoder, vector, file_index, file_row_number FROM _object_vectors
        SEMI JOIN (
            SELECT region_hash, encoder, min(written_at) AS written_at FROM _object_vectors GROUP BY ALL
        ) USING (region_hash, encoder, written_at)""",
    "object_embeddings": """
        SELECT object_id, sample_id, encoder, vector
        FROM _hashed_objects JOIN encoders USING (dataset) JOIN _unique_object_vectors USING (region_hash, encoder)""",
}
