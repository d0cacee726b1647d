"""Views of issues, the labelling queue, studies and runs."""

from siftlake.lake.schema import REVIEW_REASONS, TAG_ISSUE_KIND
from siftlake.lake.views.fragments import select_latest

_EXCLUDE_SKIPPED = "ANTI JOIN _unusable USING (sample_id) ANTI JOIN _skipped USING (sample_id, label_set)"
_BAD_BOX_DESCRIPTION = "format('{} at {:g}, {:g} to {:g}, {:g}: {}', label, x1, y1, x2, y2, fault)"
_REVIEW_REASON_LIST = ", ".join(f"'{reason}'" for reason in REVIEW_REASONS.values())

VIEWS = {
    "_audited": f"""
        SELECT sample_id, kind, score, suggestion, other_id, label_set, run, seq
        FROM {select_latest("issues", "sample_id, kind, label_set")} SEMI JOIN _present s ON s.id = sample_id
        WHERE status IS NOT NULL""",
    "issues": f"""
        WITH all_issues AS (
            FROM _audited UNION ALL
            SELECT sample_id, 'bad_box', 1, {_BAD_BOX_DESCRIPTION},
                   NULL, label_set, run, NULL
            FROM _objects WHERE fault IS NOT NULL
        ), reviewed AS (
            SELECT sample_id, label_set, is_tag, max(seq) AS seq FROM (
                SELECT sample_id, label_set, source, seq, false AS is_tag FROM _labels
                UNION ALL SELECT sample_id, label_set, source, seq, task = 'tag' FROM _annotations
            ) WHERE source = 'review' GROUP BY ALL
        )
        SELECT f.sample_id, f.kind, f.score, suggestion, other_id,
               CASE WHEN f.sample_id IN (FROM _unusable) OR other_id IN (FROM _unusable) THEN 'excluded'
                    WHEN greatest(r.seq, o.seq) > f.seq THEN 'answered'
                    WHEN later_label IS NOT NULL THEN if(v.seq >= f.seq, 'answered', 'open')
                    WHEN action = 'withhold' THEN 'withheld' WHEN action = 'relabel' THEN 'relabelled'
                    WHEN action = 'queue' THEN 'queued' WHEN action = 'dismiss' THEN 'dismissed' ELSE 'open'
               END AS status, f.label_set, f.run, NULL::VARCHAR AS object_id, NULL::VARCHAR AS issue_id
        FROM all_issues f LEFT JOIN _last_verdicts v
        ON (v.sample_id, v.kind) = (f.sample_id, f.kind) AND v.label_set IS NOT DISTINCT FROM f.label_set
        LEFT JOIN reviewed r
        ON (r.sample_id, r.label_set, r.is_tag) = (f.sample_id, f.label_set, f.kind = '{TAG_ISSUE_KIND}')
        LEFT JOIN reviewed o ON (o.sample_id, o.label_set, o.is_tag) = (other_id, f.label_set, false)
        UNION ALL SELECT sample_id, kind, score, suggestion, NULL, status, label_set, run, object_id, issue_id
        FROM object_issues""",
    "_unresolved": "FROM issues WHERE status NOT IN ('dismissed', 'answered', 'excluded')",
    # The class labels and tags that `clean` has withheld or queued for review; a sample's class label comes first.
    "_reviews": f"""
        SELECT sample_id, label_set, dataset, label AS suggestion, v.run, task,
               row_number() OVER (PARTITION BY dataset, label_set ORDER BY score DESC, sample_id) AS rank,
               CASE kind WHEN 'label' THEN '{REVIEW_REASONS["label"]}'
                         WHEN 'disputed' THEN '{REVIEW_REASONS["disputed"]}'
                         WHEN '{TAG_ISSUE_KIND}' THEN '{REVIEW_REASONS[TAG_ISSUE_KIND]}'
                         ELSE '{REVIEW_REASONS["label_conflict"]}' END AS reason
        FROM (
            FROM (SELECT *, if(kind = '{TAG_ISSUE_KIND}', 'tag', 'classify') AS task FROM _active_verdicts) SEMI JOIN (
                SELECT sample_id, label_set, 'classify' AS task FROM _voted WHERE source <> 'review'
                UNION ALL SELECT sample_id, label_set, 'tag' FROM _given_tags WHERE source <> 'review'
            ) USING (sample_id, label_set, task)
            WHERE action IN ('withhold', 'queue')
            QUALIFY row_number() OVER (PARTITION BY sample_id, label_set ORDER BY kind <> 'label', kind) = 1
        ) v JOIN (SELECT id, dataset FROM _present) ON id = sample_id""",
    "_last_picks": f"""
        SELECT p.*, reason IN ({_REVIEW_REASON_LIST}) AS is_review,
               CASE WHEN reason = '{REVIEW_REASONS[TAG_ISSUE_KIND]}' THEN 'tag' WHEN is_review THEN 'classify'
                    ELSE task END AS task
        FROM {select_latest("picks", "sample_id, label_set")} p SEMI JOIN _present s ON s.id = sample_id
        LEFT JOIN (SELECT id AS run, settings->>'task' AS task FROM _runs WHERE verb = 'select') USING (run)""",
    # A pick is pending until an annotator skips it, or annotates it for its `task`; without one, for any task.
    # A review is pending for as long as its verdict applies.
    "_pending_picks": f"""
        WITH pending AS (
            FROM _last_picks p ANTI JOIN (
                SELECT sample_id, label_set, 'classify' AS task FROM _labels WHERE source <> 'model'
                UNION ALL SELECT sample_id, label_set, task FROM _annotated WHERE usable
            ) a ON a.sample_id = p.sample_id AND a.label_set = p.label_set AND a.task = coalesce(p.task, a.task)
            WHERE NOT is_review
            UNION ALL FROM _last_picks SEMI JOIN _reviews USING (sample_id, label_set, task) WHERE is_review
        )
        SELECT sample_id, round, rank, reason, label_set, p.run, annotator, c.written_at AS claimed_at,
               c.run AS claim_run, task
        FROM pending p {_EXCLUDE_SKIPPED}
        LEFT JOIN {select_latest("claims", "sample_id, label_set")} c USING (sample_id, label_set)""",
    # The suggestion is from the run that assigned the pick to its annotator, or else from the run that picked it.
    "queue": f"""
        WITH suggested AS (
            SELECT w.*, coalesce(latest.label, original.label) AS label,
                   coalesce(latest.confidence, original.confidence) AS confidence
            FROM _pending_picks w
            LEFT JOIN _suggestions original ON (original.sample_id, original.run) = (w.sample_id, w.run)
            LEFT JOIN _suggestions latest ON (latest.sample_id, latest.run) = (w.sample_id, claim_run)
        )
        SELECT s.sample_id, round, rank, reason, s.label_set, s.run, annotator,
               coalesce(names[s.label], s.label, r.suggestion) AS suggestion, confidence
        FROM suggested s
        LEFT JOIN (SELECT sample_id, label_set, task, suggestion FROM _reviews) r USING (sample_id, label_set, task)
        LEFT JOIN (SELECT id AS run, dataset FROM _runs) USING (run) LEFT JOIN _name_maps USING (dataset, label_set)
        UNION ALL SELECT sample_id, NULL, rank, reason, label_set, run, NULL, suggestion, NULL
        FROM _reviews ANTI JOIN _pending_picks USING (sample_id, label_set) {_EXCLUDE_SKIPPED}
        ORDER BY round NULLS LAST, rank""",
    "picks": """
        SELECT sample_id, label_set, round, rank, reason,
               CASE WHEN is_pending THEN 'waiting' WHEN skipped OR sample_id IN (FROM _unusable) THEN 'skipped'
                    ELSE 'answered' END AS status, p.run
        FROM (FROM _picks SEMI JOIN _present s ON s.id = sample_id) p
        LEFT JOIN (SELECT sample_id, label_set, round, true AS is_pending FROM _pending_picks)
        USING (sample_id, label_set, round)
        LEFT JOIN (SELECT sample_id, label_set, skipped FROM _skipped) USING (sample_id, label_set)""",
    "rounds": """
        SELECT dataset, label_set, round, settings->>'strategy' AS strategy, settings->>'annotator' AS annotator,
               count(*) AS picks, count(*) FILTER (p.status = 'answered') AS answered,
               count(*) FILTER (p.status = 'skipped') AS skipped, finished_at AS created_at, run
        FROM picks p JOIN _runs r ON r.id = run GROUP BY ALL ORDER BY dataset, label_set, round""",
    "studies": """
        SELECT run AS study, settings->>'kind' AS kind, dataset, arm::JSON AS arm, t.seed, samples,
               metrics::JSON AS metrics
        FROM _trials t JOIN _runs r ON r.id = run WHERE _in_scope(dataset) ORDER BY t.seq, written_at""",
    "runs": """
        SELECT id, verb, dataset, status, settings::JSON AS settings, seed, inputs::JSON AS inputs,
               outputs::JSON AS outputs, outcome::JSON AS outcome, undoes, started_at, finished_at
        FROM _runs WHERE _in_scope(dataset) ORDER BY seq""",
}
