"""Views of the current tags of each sample, after renames and `clean`, and of labels of both kinds together."""

from siftlake.lake.schema import TAG_ISSUE_KIND


def rename_tags(tags: str) -> str:
    """Return an expression for the sorted distinct names of the list `tags`, after the class map `names`."""
    return f"list_sort(list_distinct(list_transform({tags}, lambda name: coalesce(names[name], name))))"


def parse_tags(json_text: str) -> str:
    """Return an expression for the list of strings in the expression `json_text`."""
    return f"from_json({json_text}, '[\"VARCHAR\"]')"


STORED_TAGS_SQL = "list_transform(legend, lambda entry: entry.label)"  # on a row of the `annotations` table

VIEWS = {
    # The annotators' tags, before any cleaning.
    "_given_tags": f"""
        SELECT sample_id, label_set, dataset, {rename_tags(STORED_TAGS_SQL)} AS tags, source, annotator,
               written_at AS created_at, run
        FROM (FROM _every_annotation WHERE current AND task = 'tag') LEFT JOIN _name_maps USING (dataset, label_set)""",
    # `suspect_tags` are those, present or absent, whose state `clean` withholds from training.
    "_tag_sets": f"""
        WITH decided AS (
            SELECT g.*, action, {rename_tags(parse_tags("v.label"))} AS suggested_tags, v.written_at AS decided_at,
                   v.run AS decision_run, action IS NOT DISTINCT FROM 'relabel' AS is_replaced
            FROM _given_tags g LEFT JOIN _name_maps USING (dataset, label_set)
            LEFT JOIN (FROM _active_verdicts WHERE kind = '{TAG_ISSUE_KIND}') v
            ON (v.sample_id, v.label_set) = (g.sample_id, g.label_set) AND source <> 'review'
        )
        SELECT sample_id, label_set, if(is_replaced, suggested_tags, tags) AS tags,
               if(is_replaced, 'clean', source) AS source, if(is_replaced, NULL, annotator) AS annotator,
               if(is_replaced, decided_at, created_at) AS created_at, if(is_replaced, decision_run, run) AS run,
               if(action = 'withhold', list_filter(
                   tags || suggested_tags, lambda name: list_contains(tags, name) <> list_contains(suggested_tags, name)
               ), []) AS suspect_tags
        FROM decided""",
    # A sample that is confirmed to have no tags has one row, without a label.
    "_tag_labels": """
        SELECT sample_id, label_set, label, source, annotator, created_at, run,
               coalesce(list_contains(suspect_tags, label), len(suspect_tags) > 0) AS withheld
        FROM (SELECT *, unnest(if(len(tags) = 0, [NULL], tags)) AS label FROM _tag_sets)""",
    "labels": """
        SELECT *, 'classify' AS task FROM _class_labels UNION ALL SELECT *, 'tag' FROM _tag_labels""",
}
