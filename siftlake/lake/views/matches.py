"""The `matches` view: each prediction against the current ground truth.

Boxes are matched by COCO's rule. In descending order of confidence, a predicted box takes the unmatched ground-truth
box of its class with the highest IoU, if that is at least MATCH_IOU.
"""

from siftlake.defaults import MATCH_IOU

MIN_LOCALISATION_IOU = 0.1  # a false positive with less IoU against every box of its class is background


def build_box_match_query(predicted: str, ground_truth: str) -> str:
    """Return a query for the true positives, false positives and false negatives of two relations of boxes.

    Both have `model`, `sample_id`, `label_set`, `label`, `x1`, `y1`, `x2` and `y2`. `predicted` also has `confidence`
    and `box_index`, its rank in the image. `ground_truth` also has the text `object_id`, and `iscrowd`. An unmatched
    prediction inside a crowd region of its class has no row.
    """
    return f"""
        WITH box_pairs AS (
            SELECT p.*, t.object_id, t.label AS true_label, t.iscrowd, (p.x2 - p.x1) * (p.y2 - p.y1) AS box_area,
                   (least(p.x2, t.x2) - greatest(p.x1, t.x1)) * (least(p.y2, t.y2) - greatest(p.y1, t.y1))
                       AS shared_area,
                   shared_area / (box_area + (t.x2 - t.x1) * (t.y2 - t.y1) - shared_area) AS iou
            FROM {predicted} p LEFT JOIN {ground_truth} t ON t.model = p.model AND t.sample_id = p.sample_id
                AND p.x1 < t.x2 AND t.x1 < p.x2 AND p.y1 < t.y2 AND t.y1 < p.y2
        ), described_boxes AS (
            SELECT model, sample_id, label_set, box_index, label, confidence, x1, y1, x2, y2,
                   coalesce(list_reverse_sort(
                       list(struct_pack(iou, object_id, true_label))
                       FILTER (iou >= {MIN_LOCALISATION_IOU} AND NOT iscrowd)), []) AS nearby,
                   coalesce(bool_or(iscrowd AND true_label = label AND iou > 0
                                    AND shared_area >= {MATCH_IOU} * box_area), false) AS is_in_crowd
            FROM box_pairs GROUP BY model, sample_id, label_set, box_index, label, confidence, x1, y1, x2, y2
        ), image_boxes AS (
            SELECT model, sample_id, label_set, list_sort(list(struct_pack(
                box_index, label, confidence, x1, y1, x2, y2, is_in_crowd, nearby,
                candidate_ids := [other.object_id FOR other IN nearby
                                  IF other.true_label = label AND other.iou >= {MATCH_IOU}]))) AS ranked
            FROM described_boxes GROUP BY model, sample_id, label_set
        ), assigned_boxes AS (
            SELECT model, sample_id, label_set, unnest(ranked, max_depth := 2), unnest(list_reduce(
                [entry.candidate_ids FOR entry IN ranked],
                lambda taken, ids: list_append(
                    taken, list_filter(ids, lambda candidate: NOT list_contains(taken, candidate))[1]),
                []::VARCHAR[])) AS matched_id
            FROM image_boxes
        ), explained_boxes AS (
            SELECT *, coalesce(
                list_filter(nearby, lambda other: other.object_id = coalesce(matched_id, candidate_ids[1]))[1],
                list_filter(nearby, lambda other: other.iou >= {MATCH_IOU} OR other.true_label = label)[1]) AS closest
            FROM assigned_boxes WHERE matched_id IS NOT NULL OR NOT is_in_crowd
        ), all_boxes AS (
            SELECT model, sample_id, closest.object_id AS object_id,
                   if(matched_id IS NULL, 'false_positive', 'true_positive') AS outcome, closest.iou AS iou,
                   closest.true_label AS label, e.label AS predicted_label, confidence,
                   CASE WHEN matched_id IS NOT NULL THEN NULL WHEN closest IS NULL THEN 'background'
                        WHEN closest.true_label <> e.label THEN 'class'
                        WHEN closest.iou >= {MATCH_IOU} THEN 'duplicate' ELSE 'localisation' END AS cause,
                   box_index, x1, y1, x2, y2, label_set
            FROM explained_boxes e
            UNION ALL BY NAME
            SELECT model, sample_id, object_id, 'false_negative' AS outcome, label, x1, y1, x2, y2, label_set
            FROM {ground_truth} WHERE NOT iscrowd
        ), reported_boxes AS (
            -- A false negative is explained by the best false positive that was confused with it.
            SELECT *, if(outcome = 'false_negative',
                         max(struct_pack(is_aligned := cause = 'class', confidence, iou, predicted_label, cause))
                             FILTER (outcome = 'false_positive') OVER same_object,
                         NULL) AS confused
            FROM all_boxes WINDOW same_object AS (PARTITION BY model, sample_id, object_id)
            QUALIFY outcome <> 'false_negative' OR NOT bool_or(outcome = 'true_positive') OVER same_object
        )
        SELECT model, sample_id, object_id, outcome, coalesce(iou, confused.iou) AS iou, label,
               coalesce(predicted_label, confused.predicted_label) AS predicted_label,
               coalesce(confidence, confused.confidence) AS confidence,
               if(outcome = 'false_negative', coalesce(confused.cause, 'miss'), cause) AS cause,
               box_index, x1, y1, x2, y2, label_set
        FROM reported_boxes"""


VIEWS = {
    # The boxes of every detector on the samples that have ground truth, and that ground truth for each detector.
    "_judged_boxes": """
        SELECT * EXCLUDE (outline) FROM predicted_boxes
        SEMI JOIN (FROM _annotated WHERE usable AND task = 'detect') USING (sample_id, label_set)""",
    "_expected_boxes": """
        SELECT model, sample_id, label_set, object_id, label, x1, y1, x2, y2, iscrowd
        FROM (SELECT model, sample_id, label_set FROM _full_outputs JOIN _detectors USING (model))
        JOIN boxes USING (sample_id, label_set)""",
    # A wrong class is a false positive of the predicted class and a false negative of the true one.
    "_class_matches": """
        SELECT model, sample_id, l.label, p.label AS predicted_label, confidence, label_set,
               if(l.label = p.label, NULL, 'class') AS cause,
               unnest(if(l.label = p.label, ['true_positive'], ['false_positive', 'false_negative'])) AS outcome
        FROM all_predictions p JOIN _class_labels l USING (sample_id, label_set)
        WHERE p.task = 'classify' AND l.source <> 'model' """,
    "matches": f"""
        FROM ({build_box_match_query("(FROM _judged_boxes WHERE confident)", "_expected_boxes")})
        UNION ALL BY NAME FROM _class_matches""",
}
