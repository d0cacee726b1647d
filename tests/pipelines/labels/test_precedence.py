import numpy as np

import siftlake
from tests.support.basics import query_rows


def test_annotate_counts_exactly_the_labels_that_do_not_become_current(small_lake):
    random = np.random.default_rng(0)
    sample_ids = [sample_id for (sample_id,) in query_rows(small_lake, "SELECT id FROM samples ORDER BY path")]
    outranked_counts = []
    for step in range(10):
        is_review = step in (5, 8)
        chosen_ids = random.choice(sample_ids, 3 if is_review else 9, replace=False).tolist()
        labels = {sample_id: "abc"[random.integers(3)] for sample_id in chosen_ids}
        result = siftlake.annotate(small_lake, f"annotator {step % 4}", labels=labels, review=is_review)
        current_labels = dict(query_rows(small_lake, "SELECT sample_id, label FROM labels"))
        assert result.outranked == sum(current_labels[sample_id] != label for sample_id, label in labels.items())
        outranked_counts.append(result.outranked)
    assert sum(outranked_counts[:5]) > 0
