"""Views of classes, and of the current class labels after renames, voting and `clean`."""

from siftlake.lake.schema import TAG_ISSUE_KIND
from siftlake.lake.views.fragments import LATEST, join_class_map, select_latest

VIEWS = {
    "_renames": f"SELECT * FROM {select_latest('class_maps', 'dataset, label_set, label')} WHERE _in_scope(dataset)",
    "_name_maps": "SELECT dataset, label_set, map(list(label), list(becomes)) AS names FROM _renames GROUP BY ALL",
    "label_history": """
        SELECT sample_id, label_set, label, source, annotator, written_at AS created_at, origin, run
        FROM _labels SEMI JOIN _located s ON s.id = sample_id
        UNION ALL SELECT sample_id, label_set, label, 'clean', NULL, written_at, NULL, run
        FROM _verdicts SEMI JOIN _located s ON s.id = sample_id WHERE action = 'relabel' """,
    # Each annotator's latest label for each `standing`, the source's precedence. Classes have their current names.
    "_votes": f"""
        SELECT l.* REPLACE (coalesce(becomes, label) AS label),
               CASE l.source WHEN 'review' THEN 0 WHEN 'model' THEN 2 ELSE 1 END AS standing
        FROM _labels l JOIN (SELECT id, dataset FROM _present) ON id = sample_id {join_class_map("label")}
        QUALIFY row_number() OVER (PARTITION BY sample_id, label_set, standing, annotator {LATEST}) = 1""",
    # The latest review, else the annotators' majority vote (the latest on a tie), else a model's latest label.
    "_voted": """
        WITH counted AS (
            SELECT *, if(standing = 1, count(*) OVER (PARTITION BY sample_id, label_set, standing, label), 0) AS votes
            FROM _votes
        )
        SELECT sample_id, label_set, label, source, annotator, written_at AS created_at, run FROM counted
        QUALIFY row_number() OVER (
            PARTITION BY sample_id, label_set ORDER BY standing, votes DESC, seq DESC, written_at DESC) = 1""",
    # The latest verdicts. `later_label` is a label that an annotator gave afterwards, which supersedes the verdict.
    # A verdict on tags is superseded only by later tags, for which `later_label` is the name of the task.
    "_last_verdicts": f"""
        SELECT v.* REPLACE (coalesce(names[v.label], v.label) AS label), later.label AS later_label
        FROM {select_latest("verdicts", "sample_id, kind, label_set")} v
        JOIN (SELECT id, dataset FROM _present) ON id = sample_id
        LEFT JOIN _name_maps USING (dataset, label_set)
        LEFT JOIN (
            SELECT sample_id, label_set, false AS is_tag, max(seq) AS seq, arg_max(label, (seq, written_at)) AS label
            FROM _votes SEMI JOIN _verdicts USING (sample_id) WHERE source <> 'model' GROUP BY ALL
            UNION ALL SELECT sample_id, label_set, true, max(seq), task
            FROM _annotations SEMI JOIN _verdicts USING (sample_id) WHERE task = 'tag' GROUP BY ALL
        ) later ON (later.sample_id, later.label_set, is_tag) = (v.sample_id, v.label_set, kind = '{TAG_ISSUE_KIND}')
            AND later.seq > v.seq AND kind <> 'bad_box'
        WHERE action <> 'release' """,
    # The verdicts that still apply: not superseded, and permitted in the split that the sample is in now.
    "_active_verdicts": """
        SELECT v.* FROM _last_verdicts v LEFT JOIN _current_splits USING (sample_id)
        WHERE later_label IS NULL AND CASE WHEN action IN ('withhold', 'relabel') THEN split = 'train'
                                      WHEN action = 'consensus' THEN split <> 'test' ELSE true END""",
    # The voted labels with those verdicts applied.
    "_cleaned_labels": f"""
        WITH decisions AS (
            SELECT sample_id, label_set, bool_or(action = 'withhold') AS withheld,
                   arg_max(v, action) FILTER (action IN ('consensus', 'relabel')) AS chosen
            FROM _active_verdicts v WHERE kind <> '{TAG_ISSUE_KIND}' GROUP BY ALL
        )
        SELECT v.sample_id, v.label_set, coalesce(chosen.label, label) AS label,
               CASE chosen.action WHEN 'relabel' THEN 'clean' WHEN 'consensus' THEN 'consensus'
                   ELSE source END AS source,
               if(chosen IS NULL, annotator, NULL) AS annotator, coalesce(chosen.written_at, created_at) AS created_at,
               coalesce(chosen.run, run) AS run, coalesce(withheld, false) AS withheld
        FROM _voted v
        LEFT JOIN decisions d ON (d.sample_id, d.label_set) = (v.sample_id, v.label_set) AND source <> 'review' """,
    # A generated sample's label is withheld if the label of its source sample is withheld or has changed.
    "_class_labels": """
        SELECT l.* REPLACE (withheld OR stale IS NOT NULL AS withheld) FROM _cleaned_labels l LEFT JOIN (
            SELECT DISTINCT p.sample_id, f.label_set, true AS stale
            FROM _parents p JOIN _cleaned_labels f USING (sample_id)
            JOIN _cleaned_labels s ON (s.sample_id, s.label_set) = (parent, f.label_set)
            WHERE s.withheld OR s.label <> f.label
        ) USING (sample_id, label_set)""",
    "annotators": """
        SELECT dataset, label_set, annotator, labels, quality, agreement, run FROM _annotators
        WHERE _in_scope(dataset) QUALIFY seq = max(seq) OVER (PARTITION BY dataset, label_set)""",
    "consensus": """
        SELECT sample_id, label_set, coalesce(names[label], label) AS label, confidence, agreement, annotators, run
        FROM _consensus SEMI JOIN annotators USING (run, label_set)
        JOIN (SELECT id, dataset FROM _present) ON id = sample_id
        LEFT JOIN _name_maps USING (dataset, label_set)""",
    # Stored names are numbered over undone runs too, so that an undo never changes a class id.
    # A class is `live` if a visible run uses or declares it. `class_index` numbers the classes of all tasks together.
    "_numbered_classes": """
        WITH occurrences AS (
            SELECT label_set, task, label, value, colour, native, run, written_at AS listed_at FROM _stored_class_lists
            UNION ALL BY NAME SELECT DISTINCT label_set, 'classify' AS task, label, run FROM _stored_labels
        )
        SELECT r.dataset, label_set, task, label, bool_or(visible) AS live,
               row_number() OVER (
                   PARTITION BY r.dataset, label_set, task ORDER BY min((seq, listed_at)), label) - 1 AS class_id,
               row_number() OVER (
                   PARTITION BY r.dataset, label_set ORDER BY min((seq, listed_at)), task, label) - 1 AS class_index,
               arg_min({'value': value, 'colour': colour, 'native': native}, (NOT visible, seq, listed_at))
                   AS properties
        FROM occurrences JOIN _runs r ON r.id = run
        WHERE (r.status <> 'unfinished' OR visible) AND _in_scope(r.dataset)
        GROUP BY r.dataset, label_set, task, label""",
    "_classes": f"""
        SELECT dataset, label_set, class_id, coalesce(becomes, c.label) AS label, task, unnest(properties),
               class_index, c.label AS stored_as, bool_or(live) OVER merged AS live
        FROM _numbered_classes c {join_class_map("c.label")}
        WINDOW merged AS (PARTITION BY dataset, label_set, task, coalesce(becomes, c.label))
        QUALIFY row_number() OVER (merged ORDER BY keeper DESC NULLS LAST, class_id) = 1""",
    "classes": "SELECT dataset, label_set, class_id, label, task FROM _classes",
    # Every class that a sample currently has, as its label, as a tag, in a box or in its mask.
    "_class_uses": """
        SELECT sample_id, label_set, 'classify' AS task, label, withheld FROM _class_labels
        UNION ALL SELECT sample_id, label_set, 'tag', label, withheld FROM _tag_labels WHERE label IS NOT NULL
        UNION ALL SELECT sample_id, label_set, 'detect', label, false FROM _objects WHERE fault IS NULL
        UNION ALL SELECT sample_id, label_set, 'segment', unnest(legend).label, false FROM masks""",
}
