"""The evaluation report shows no score that rests on too few labels."""

from pathlib import Path

import siftlake
from siftlake.pipelines.score_formatting import describe_too_few_samples
from tests.support.clustered_lake import list_images_in_split


def test_report_hides_scores_of_few_samples(labelled_lake):
    siftlake.train(labelled_lake, minutes=0)
    assert "<b>100.0%</b>AUROC" in Path(siftlake.evaluate(labelled_lake).report).read_text()

    indices_by_class = {index % 3: index for index in list_images_in_split(labelled_lake, "test")}
    paths = f"{indices_by_class[0]:03}.png", f"{indices_by_class[1]:03}.png"
    result = siftlake.evaluate(labelled_lake, where=f"path IN {paths}", by="label")
    assert (result.score.samples, result.score.auroc) == (2, 1)
    page = Path(result.report).read_text()
    assert describe_too_few_samples(2) in page
    assert page.count(describe_too_few_samples(1)) == len(result.slices) == 2
    assert "100.0%" not in page
