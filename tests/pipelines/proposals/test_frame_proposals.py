import json
import shutil

import pytest

import siftlake
from siftlake.cli.summaries import format_summary
from siftlake.pipelines.datasets.annotation_loading import load_mask
from siftlake.pipelines.proposals import store
from tests.support.basics import create_image, query_rows, query_value, write_file
from tests.support.moving_scenes import CLASS_NAMES, create_boxes, draw_frame, get_corners, write_frames
from tests.support.videos import write_video

FRAME_NUMBER = "regexp_extract(path, '[0-9]+')::INT"


def annotate_frames(lake, *indices, **options):
    boxes = {f"{index}.png": create_boxes(get_corners(index)[:: -1 if index else 1]) for index in indices}
    return siftlake.annotate(lake, annotator="ann", boxes=boxes, **options)


def get_statuses(lake):
    return dict(query_rows(lake, f"SELECT {FRAME_NUMBER}, status FROM proposals JOIN samples ON id = sample_id"))


def get_sources(lake):
    return dict(query_rows(lake, f"SELECT {FRAME_NUMBER}, source FROM boxes JOIN samples ON id = sample_id"))


def import_splits(lake, splits):
    rows = "".join(f"{index}.png,{split}\n" for index, split in splits.items())
    siftlake.label(lake, write_file(lake.parent / "splits.csv", f"path,split\n{rows}"))


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    """Frames 0 to 12, of which 0 and 6 have boxes in opposite orders. Another scene starts at frame 10."""
    root = tmp_path_factory.mktemp("frames")
    write_frames(root / "frames", range(10, 13), scene=1)
    siftlake.ingest(root / "labelled", write_frames(root / "frames", range(10)))
    annotate_frames(root / "labelled", 0, 6)
    siftlake.propose(shutil.copytree(root / "labelled", root / "proposed"), source="frames")
    return root


@pytest.fixture
def proposed_lake(templates, lake):
    return shutil.copytree(templates / "proposed", lake)


def test_objects_keep_their_tracks_up_to_the_frame_that_select_asks_for(proposed_lake, tmp_path):
    lake = proposed_lake
    assert get_statuses(lake) == dict.fromkeys((1, 2, 3, 4, 5, 7, 8, 9), "pending") | {10: "unsure"}
    assert get_sources(lake) == {0: "person", 6: "person"}
    assert siftlake.propose(lake, source="frames").run is None
    assert [pick.path for pick in siftlake.select(lake).picks] == ["10.png"]

    with pytest.raises(siftlake.SiftlakeError, match="--from frames"):
        siftlake.accept(lake)
    result = siftlake.accept(lake, source="frames", annotator="bob")
    assert "8 samples (16 objects)" in format_summary("accept", result, {"lake": None})
    query = "SELECT DISTINCT annotator, origin FROM annotations WHERE source = 'model'"
    assert query_rows(lake, query) == [("bob", query_value(lake, "SELECT DISTINCT run FROM proposals"))]
    assert siftlake.propose(lake, source="frames").run is None

    exported = siftlake.export(lake, tmp_path / "coco", format="coco")
    assert any("accepted in bulk" in description for description in exported.lost)
    document = json.loads(next((tmp_path / "coco").rglob("*.json")).read_text())
    indices = {image["id"]: int(image["file_name"].split("/")[-1].removesuffix(".png")) for image in document["images"]}
    assert len(document["annotations"]) == 20
    for entry in document["annotations"]:
        expected_corner = get_corners(indices[entry["image_id"]])[int(entry["attributes"]["track_id"]) - 1]
        assert entry["bbox"][:2] == pytest.approx(expected_corner, abs=1)


def test_a_persons_annotation_outdates_proposals_and_continues_their_tracks(proposed_lake):
    lake = proposed_lake
    annotate_frames(lake, 0, 8)
    assert [get_statuses(lake)[index] for index in (1, 7, 8)] == ["outdated", "pending", "outdated"]
    assert siftlake.accept(lake, source="frames").proposals.decided == 4  # frames 4, 5, 7 and 9
    siftlake.propose(lake, source="frames")
    assert get_statuses(lake)[1] == "pending"
    query = "SELECT round(y1), track_id FROM boxes UNION SELECT round(y1), track_id FROM proposed_boxes ORDER BY 1"
    assert query_rows(lake, query) == [(10, "1"), (60, "2")]
    annotate_frames(lake, 7)
    assert get_sources(lake)[7] == "person"


def test_accepted_proposals_are_never_in_val_or_test(proposed_lake):
    lake = proposed_lake
    import_splits(lake, {1: "val", 6: "test"})
    counts = siftlake.accept(lake, source="frames").proposals
    assert (counts.decided, counts.held_out) == (2, 1)  # the test frame's objects must not reach train either
    import_splits(lake, {2: "test"})
    assert get_sources(lake) == {0: "person", 3: "model", 6: "person"}


def test_rejected_proposals_do_not_return(proposed_lake):
    assert siftlake.accept(proposed_lake, source="frames", reject=True, dry_run=True).run is None
    siftlake.accept(proposed_lake, source="frames", reject=True, where="path <> '1.png'")
    assert siftlake.propose(proposed_lake, source="frames").run is None
    assert siftlake.accept(proposed_lake, source="frames").proposals.decided == 1


def test_an_interrupted_run_resumes_after_its_finished_gaps(templates, lake, monkeypatch):
    shutil.copytree(templates / "labelled", lake)
    monkeypatch.setattr(store, "COMMIT_SECONDS", 0)
    totals = set()

    def interrupt(step, done, total):
        if done > 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        siftlake.propose(lake, source="frames", progress=interrupt)
    assert get_statuses(lake) == {}
    result = siftlake.propose(lake, source="frames", progress=lambda step, done, total: totals.add(total))
    assert (totals, result.proposals.samples, result.proposals.unsure) == ({6}, 8, 1)
    assert "unsure of 1 frame" in format_summary("propose", result, {"lake": None})
    assert query_rows(lake, "SELECT DISTINCT track_id FROM proposed_boxes ORDER BY 1") == [("1",), ("2",)]


def test_masks_are_propagated_through_a_video_and_deleted_with_their_source(lake, tmp_path):
    frames, masks = zip(*(draw_frame(get_corners(index)) for index in range(5)), strict=True)
    siftlake.ingest(lake, write_video(tmp_path / "clip.mp4", list(frames)), fps=10)
    labelled = {f"clip.mp4/{index:06}.jpg": (masks[index], CLASS_NAMES) for index in (1, 4)}
    siftlake.annotate(lake, annotator="ann", masks=labelled)
    assert siftlake.propose(lake, source="frames").proposals.masks == 3
    siftlake.accept(lake, source="frames", where="frame < 3")
    rows = query_rows(lake, "SELECT frame, m.uri FROM masks m JOIN samples ON id = sample_id WHERE source = 'model'")
    assert len(rows) == 2
    for index, uri in rows:
        assert (load_mask(uri) != masks[index]).sum() < (masks[1] != masks[index]).sum() / 2
    siftlake.delete(lake, where="frame = 4", yes=True)
    assert query_rows(lake, "SELECT frame FROM proposals JOIN samples ON id = sample_id") == [(0,)]


def test_numbered_photos_are_no_sequence(lake, tmp_path):
    for index in range(3):
        write_file(tmp_path / f"photos/{index}.png", create_image(index))
    siftlake.ingest(lake, tmp_path / "photos")
    with pytest.raises(siftlake.SiftlakeError, match="Annotate one frame"):
        siftlake.propose(lake, source="frames")
    siftlake.annotate(lake, annotator="ann", boxes={"1.png": create_boxes([(10, 10)])})
    siftlake.propose(lake, source="frames")
    assert get_statuses(lake) == {}
