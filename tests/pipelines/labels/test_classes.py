import pytest
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from tests.support.annotations import (
    create_striped_mask,
    get_boxes,
    get_masks,
    write_coco_file,
    write_images,
    write_voc_file,
)
from tests.support.basics import get_labels_by_path, query_rows, query_value, write_file


def get_class_ids(lake):
    return dict(query_rows(lake, "SELECT label, class_id FROM classes"))


def test_class_map_merges_the_classes_of_two_sources(lake, tmp_path):
    write_coco_file(
        write_images(tmp_path / "one", "a.png") / "a.json", [(0, 2, [1, 1, 5, 5])], categories=["bus", "car"]
    )
    write_voc_file(write_images(tmp_path / "two", "b.png") / "b.xml", [("auto", 1, 1, 6, 6), ("velo", 2, 2, 6, 6)])
    for source in ("one", "two"):
        siftlake.ingest(lake, tmp_path / source, dataset="street")
    table = write_file(tmp_path / "map.csv", "\ufeffClass map\n\nFrom;To\nauto;car\nvelo;=bike\nlater;car\n")
    result = siftlake.classes(lake, map=table)
    assert [(entry.class_id, entry.label, entry.samples) for entry in result.classes] == [
        (0, "bus", 0),
        (1, "car", 2),
        (3, "=bike", 1),
    ]
    assert (result.unknown, get_boxes(lake)["b.png"]) == (["later"], [("=bike", 2, 2, 6, 6), ("car", 1, 1, 6, 6)])
    assert siftlake.classes(lake, map=table).run is None
    siftlake.export(lake, tmp_path / "out", format="yolo", where="label = '=bike'")
    assert [line[0] for line in (tmp_path / "out/labels/train/b.txt").read_text().splitlines()] == ["1", "2"]
    siftlake.undo(lake, result.run)
    assert get_class_ids(lake) == {"bus": 0, "car": 1, "auto": 2, "velo": 3}


def test_class_map_applies_before_voting_to_later_labels_and_to_training(lake, photos, tiny_vit):
    siftlake.run(lake, photos, labels="folders", encoder=tiny_vit)
    siftlake.classes(lake, rename={"blue": "red"})
    siftlake.classes(lake, rename=["red=warm"])
    votes = (
        "file,annotator,label\ngreen/000.png,a,blue\ngreen/000.png,b,Warm\ngreen/000.png,c,red\ngreen/000.png,d,green"
    )
    assert siftlake.label(lake, write_file(lake.parent / "t.csv", votes)).labels.outranked == 1
    assert get_labels_by_path(lake)["green/000.png"] == "warm"
    assert get_class_ids(lake) == {"green": 1, "warm": 2}
    assert query_value(lake, "SELECT count(*) FROM label_history WHERE label = 'blue'") == 5
    assert siftlake.train(lake).classes == ["green", "warm"]
    siftlake.classes(lake, rename=["warm=red"])
    assert get_class_ids(lake) == {"green": 1, "red": 2}


def test_mask_classes_are_merged_without_rewriting_files(lake, tmp_path):
    write_file(write_images(tmp_path / "set", "a.jpg") / "a_mask.png", Image.fromarray(create_striped_mask(4, 5, 6)))
    siftlake.ingest(lake, tmp_path / "set")
    siftlake.classes(lake, rename=["4=6", "5=void"])
    assert get_masks(lake)["a.jpg"][1] == {4: "6", 5: "void", 6: "6"}
    siftlake.export(lake, tmp_path / "out", format="masks")
    assert Image.open(tmp_path / "out/masks/a.png").tobytes() == create_striped_mask(6, 5, 6).tobytes()


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (["red=blue", "blue=red"], "both an old and a new name"),
        (["red=a", "red=b"], "two new names"),
        (["red="], "blank name"),
        (["red"], "OLD=NEW"),
        (["pink=red"], "no class called 'pink'"),
    ],
)
def test_invalid_class_map_is_rejected(lake, photos, rename, message):
    siftlake.ingest(lake, photos, labels="folders")
    with pytest.raises(SiftlakeError, match=message):
        siftlake.classes(lake, rename=rename)
