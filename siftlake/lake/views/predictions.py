"""Views of models and their predictions."""

from siftlake.lake.schema import IMPORTED_ARCHITECTURE
from siftlake.lake.views.fragments import LATEST, join_class_map, select_latest

VIEWS = {
    # A trained model's id is that of its run. An imported model's id is its name, and its latest row applies.
    "_all_models": f"""
        WITH versions AS (
            SELECT if(architecture = '{IMPORTED_ARCHITECTURE}', source, run) AS model_id, m.*, architecture, card,
                   folder, promoted, inputs
            FROM _models m LEFT JOIN _model_cards USING (run) JOIN _runs r ON r.id = run
        )
        SELECT model_id AS id, dataset, task, label_set, encoder, classes, metrics::JSON AS metrics, run,
               model_id IS NOT DISTINCT FROM (
                   arg_max(model_id, seq) FILTER (promoted IS NOT false) OVER (PARTITION BY dataset, task, label_set)
               ) AS current,
               coalesce(architecture, 'probe') AS architecture, card::JSON AS card, _in_lake(folder) AS folder,
               inputs::JSON AS data_versions
        FROM versions QUALIFY seq = max(seq) OVER (PARTITION BY model_id)""",
    "models": "FROM _all_models WHERE _in_scope(dataset)",
    "_detectors": """
        SELECT id AS model, label_set, (card->>'threshold')::DOUBLE AS threshold
        FROM _all_models WHERE task IN ('detect', 'instance')""",
    # The latest prediction for each model and sample, from the current table or that of formats 1 and 2.
    # `said` includes the boxes below the model's threshold.
    "_full_outputs": f"""
        WITH stored AS (
            SELECT model, sample_id, doubt, said, mask, run, seq, written_at FROM _outputs
            UNION ALL SELECT run, sample_id, 1 - confidence, [{{'label': label, 'confidence': confidence}}], NULL,
                             run, seq, written_at
            FROM _predictions
        )
        SELECT model, sample_id, doubt, said, mask, a.run, dataset
        FROM (FROM stored QUALIFY row_number() OVER (PARTITION BY model, sample_id {LATEST}) = 1) a
        JOIN _present s ON s.id = sample_id""",
    "_detailed_outputs": f"""
        SELECT a.*, outlines, probabilities FROM _full_outputs a
        LEFT JOIN {select_latest("output_details", "model, sample_id")} USING (model, sample_id, run)""",
    "_model_outputs": """
        SELECT model, sample_id, doubt,
               if(threshold IS NULL, said, list_filter(said, lambda entry: entry.confidence >= threshold)) AS said,
               mask, dataset
        FROM _full_outputs LEFT JOIN _detectors USING (model)""",
    "all_predictions": f"""
        WITH unnested AS (
            SELECT sample_id, model, a.dataset, label_set, task, doubt, mask,
                   unnest(if(said = [], [NULL], said)) AS entry
            FROM _model_outputs a JOIN _all_models m ON m.id = model
        )
        SELECT sample_id, model, coalesce(becomes, entry.label) AS label, entry.confidence, label_set, task, doubt,
               entry.x1, entry.y1, entry.x2, entry.y2, _in_lake(mask) AS mask
        FROM unnested {join_class_map("entry.label")}""",
    "predictions": """
        SELECT p.* FROM all_predictions p JOIN _present s ON s.id = sample_id
        SEMI JOIN models m ON m.id = model AND m.dataset = s.dataset AND m.current""",
    "predicted_boxes": f"""
        WITH unnested AS (
            SELECT model, sample_id, dataset, label_set, threshold, unnest(said) AS entry, unnest(outlines) AS outline,
                   unnest(range(1, len(said) + 1)) AS box_index
            FROM _detailed_outputs JOIN _detectors USING (model)
        )
        SELECT model, sample_id, box_index, coalesce(becomes, entry.label) AS label, entry.confidence, entry.x1,
               entry.y1, entry.x2, entry.y2, outline::JSON AS outline, label_set,
               entry.confidence >= threshold AS confident
        FROM unnested {join_class_map("entry.label")}""",
}
