import pytest

import siftlake
from siftlake import defaults
from siftlake.cli.summaries import format_summary
from tests.support.basics import query_value

pytest.importorskip("elpv_dataset")


@pytest.mark.long
def test_the_demo_hides_most_labels_and_queues_a_batch(lake, monkeypatch, tiny_vit):
    monkeypatch.setattr(defaults, "ENCODER", str(tiny_vit))
    result = siftlake.demo(lake, n=10)
    assert result.ingest.added == 2624
    assert "Ingested 2,624 new images" in format_summary("demo", result, {"lake": lake})
    assert result.train.classes == ["defective", "functional"]
    assert len(result.select.picks) == 10
    assert 300 < query_value(lake, "SELECT count(*) FROM labels") < 600
