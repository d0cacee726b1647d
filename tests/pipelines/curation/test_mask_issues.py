"""`audit` finds wrong regions of masks without a trained model, and `clean` and reviews act on them."""

import shutil

import numpy as np
import pytest

import siftlake
from siftlake.formats.annotations.geometry import parse_outline, rasterise_outline
from siftlake.pipelines.curation.object_resolution import resolve_object_issues
from siftlake.pipelines.exports.torch_dataset import IGNORE_INDEX
from tests.support.flawed_scenes import (
    ERODED_MASK,
    MASK_CLASSES,
    SWAPPED_MASK,
    create_flawed_lake,
    get_flawed_mask,
    get_path,
    get_true_mask,
    load_issues,
)


@pytest.fixture(scope="module")
def audited_lake(tmp_path_factory, tiny_vit):
    lake = create_flawed_lake(tmp_path_factory.mktemp("masks"), "segment", tiny_vit, scene_count=45)
    siftlake.audit(lake)
    return lake


def load_class_names(lake, index):
    """Return the class name of each pixel that PyTorch gets for a scene, with `void` for the ignored ones."""
    dataset = siftlake.torch_dataset(lake, where=f"path = '{get_path(index)}'")
    target = dataset[0][1].numpy()
    return np.array([*dataset.classes, "void"])[np.where(target == IGNORE_INDEX, -1, target)]


def test_audit_finds_the_swapped_and_the_eroded_region(audited_lake):
    issues = load_issues(audited_lake)
    assert len(issues.keys() - {SWAPPED_MASK, ERODED_MASK}) <= 1
    assert issues[SWAPPED_MASK]["object_id"] in siftlake.sql(audited_lake, "FROM all_objects")["object_id"]
    for index, min_iou in ((SWAPPED_MASK, 0.99), (ERODED_MASK, 0.6)):
        is_wrong = get_true_mask(index) != get_flawed_mask(index)
        region = rasterise_outline(parse_outline(issues[index]["region"]), *is_wrong.shape[::-1])
        region = region & (get_true_mask(index) != MASK_CLASSES.index("void"))  # objects continue under the void rows
        assert (issues[index]["kind"], issues[index]["suggested_label"]) == ("wrong_mask", "red")
        assert (region & is_wrong).sum() / (region | is_wrong).sum() > min_iou


def test_clean_voids_the_region_and_accepting_corrects_it(audited_lake, lake):
    shutil.copytree(audited_lake, lake)
    true_mask = get_true_mask(SWAPPED_MASK)
    assert siftlake.clean(lake).objects.withheld == 2
    assert (load_class_names(lake, SWAPPED_MASK) == np.array(["floor", "void", "blue", "void"])[true_mask]).all()
    resolve_object_issues(lake, [load_issues(lake)[SWAPPED_MASK]["issue_id"]], action="accept", annotator="bo")
    assert (load_class_names(lake, SWAPPED_MASK) == np.array(["floor", "red", "blue", "void"])[true_mask]).all()
    assert load_issues(lake)[ERODED_MASK]["status"] == "withheld"
