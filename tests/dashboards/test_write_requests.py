"""`apply_write` stores what the user meant, once, and reports what really changed."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.writes.log import apply_write, list_recent_writes
from siftlake.dashboards.writes.schema import WriteRequest
from siftlake.lake.store import Lake
from tests.support.basics import query_rows, query_value

BOX = {"label": "dent", "x1": 1, "y1": 1, "x2": 9, "y2": 9}


class Client:
    """An annotator's page, which shows the lake as of its last `reload`."""

    def __init__(self, lake, annotator):
        self.reader = CachedReader(Lake.open(lake))
        self.annotator = annotator
        self.reload()

    def reload(self):
        self.reader.refresh()
        self.view = DatasetView(self.reader, "photos", "default")
        self.ids = self.view.load_table()["id"].to_list()

    def write(self, action, samples=(), **fields):
        scope = {"dataset": "photos", "label_set": "default", "annotator": self.annotator}
        fields = {"request_id": uuid.uuid4().hex, "version": self.view.version, **scope, **fields}
        return apply_write(self.reader, WriteRequest(action=action, samples=list(samples), **fields))


@pytest.fixture
def ann(small_lake):
    return Client(small_lake, "ann")


@pytest.fixture
def bob(small_lake):
    return Client(small_lake, "bob")


def query_labels(lake):
    return dict(query_rows(lake, "SELECT sample_id, label FROM labels"))


def test_a_repeated_request_writes_one_run_and_one_undo_reverts_it(small_lake, ann):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: ann.write("annotate", ann.ids, label="cat", request_id="same"), range(2))
    assert first == second
    assert first.message == "Labelled 12 samples cat."
    repeat = ann.write("annotate", ann.ids, label=" Cat")
    assert (repeat.run, repeat.message) == (None, "12 samples were not changed: already labelled cat.")
    assert query_value(small_lake, "SELECT count(*) FROM runs WHERE verb = 'annotate'") == 1

    assert ann.write("undo", run=first.run).message == "Undone: Labelled 12 samples cat."
    assert ann.write("undo", run=first.run).message == "Already undone: Labelled 12 samples cat."
    assert query_labels(small_lake) == {}
    assert [write["status"] for write in list_recent_writes(ann.view, "ann")] == ["undone"]
    assert list_recent_writes(ann.view, "bob") == []


def test_another_persons_change_is_kept_until_it_is_overruled(small_lake, ann, bob):
    bob.write("annotate", ann.ids[:3], label="dog")
    bob.write("annotate", ann.ids[3:4], label="cat")
    bob.write("unusable", ann.ids[4:5])
    bob.write("annotate", ann.ids[5:6], boxes=[BOX])
    result = ann.write("annotate", ann.ids[:8], label="cat")
    assert (result.changed, result.unchanged) == (ann.ids[5:8], ann.ids[3:4])
    assert result.conflicts == [*ann.ids[:3], ann.ids[4]]
    assert "4 samples were not changed: changed by bob in the meantime." in result.message
    assert [query_labels(small_lake).get(sample_id) for sample_id in ann.ids[:5]] == ["dog"] * 3 + ["cat", None]
    assert ann.write("unusable", ann.ids[:1]).conflicts == ann.ids[:1]
    assert ann.write("annotate", ann.ids[5:6], boxes=[]).conflicts == ann.ids[5:6]

    overruling = ann.write("annotate", ann.ids[:3], label="cat", version=result.version, review=True)
    assert overruling.changed == ann.ids[:3]
    assert set(query_labels(small_lake).values()) == {"cat"}


def test_a_restored_run_and_an_import_are_conflicts_too(small_lake, ann, tmp_path):
    run_id = siftlake.annotate(small_lake, "bob", labels={ann.ids[0]: "dog"}).run
    undo_id = siftlake.undo(small_lake, run_id).run
    ann.reload()
    siftlake.undo(small_lake, undo_id)
    (tmp_path / "labels.csv").write_text(f"sample_id,label\n{ann.ids[1]},dog\n")
    siftlake.label(small_lake, tmp_path / "labels.csv")
    result = ann.write("annotate", ann.ids[:2], label="cat")
    assert (result.run, result.message) == (
        None,
        "2 samples were not changed: changed by an import, bob in the meantime.",
    )


def test_an_outranked_label_is_not_reported_as_applied(small_lake, ann):
    siftlake.annotate(small_lake, "bob", labels={ann.ids[0]: "dog"}, review=True)
    for annotator in ("bob", "eve"):
        siftlake.annotate(small_lake, annotator, labels={ann.ids[1]: "dog"})
    siftlake.annotate(small_lake, "bob", labels={ann.ids[2]: "dog"})
    ann.reload()
    result = ann.write("annotate", ann.ids[:4], label="cat")
    assert (result.changed, result.outranked) == (ann.ids[2:4], ann.ids[:2])
    assert result.summary == "Labelled 2 samples cat."
    assert query_labels(small_lake) == dict(zip(ann.ids, ["dog", "dog", "cat", "cat"], strict=False))

    siftlake.annotate(small_lake, "bob", labels={ann.ids[3]: "cow"})
    assert ann.write("undo", run=result.run).unchanged == ann.ids[3:4]


def test_corrected_boxes_replace_an_earlier_review(small_lake, ann):
    siftlake.annotate(small_lake, "bob", boxes={ann.ids[0]: [BOX]}, review=True)
    ann.reload()
    assert ann.write("annotate", ann.ids[:1], boxes=[BOX, BOX | {"x2": 20}]).summary.startswith("Saved 2 boxes of ")
    assert query_value(small_lake, "SELECT count(*) FROM boxes") == 2


def test_exclusion_counts_only_the_samples_that_it_changes(ann):
    ann.write("unusable", ann.ids[:2])
    assert (
        ann.write("unusable", ann.ids[:5]).message
        == "Excluded 3 samples. 2 samples were not changed: already excluded."
    )
    assert ann.write("restore", ann.ids).changed == ann.ids[:5]


def test_an_invalid_request_changes_nothing(small_lake, ann):
    for samples, fields, expected_error in (
        ([], {"label": "cat"}, "at least one sample"),
        ([*ann.ids, "nope"], {"label": "cat"}, "no sample with the id"),
        (ann.ids, {"label": " "}, "needs a name"),
        (ann.ids, {"label": "cat", "version": None}, "needs the version"),
        (ann.ids, {"label": "cat", "annotator": " "}, "your name"),
        (ann.ids, {"boxes": []}, "one sample at a time"),
        (ann.ids, {}, "exactly one of"),
    ):
        with pytest.raises(SiftlakeError, match=expected_error):
            ann.write("annotate", samples, **fields)
    assert query_value(small_lake, "SELECT count(*) FROM runs") == 1
