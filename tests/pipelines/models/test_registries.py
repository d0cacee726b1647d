"""The registries of tasks and architectures agree with the tables that depend on them."""

import pytest

from siftlake import SiftlakeError
from siftlake.pipelines.models.architectures import ARCHITECTURES, check_trainable
from siftlake.pipelines.models.targets import TARGET_BUILDERS
from siftlake.tasks import DETECT, SEGMENT, TASK_SPECS
from siftlake.training.networks.base import HEADS
from siftlake.training.networks.temporal_heads import TEMPORAL_HEADS
from siftlake.training.tasks import TASK_ALGORITHMS


@pytest.mark.parametrize("table", [TASK_ALGORITHMS, HEADS, TARGET_BUILDERS])
def test_table_has_an_entry_for_every_task(table):
    assert table.keys() == TASK_SPECS.keys()


def test_trainable_architectures_match_the_heads():
    assert {name for name, entry in ARCHITECTURES.items() if entry.is_temporal} == TEMPORAL_HEADS.keys()
    for task, heads in HEADS.items():
        names = {name for name, entry in ARCHITECTURES.items() if task in entry.trainable_tasks}
        assert names - TEMPORAL_HEADS.keys() == heads.keys()


def test_only_detection_accepts_an_unregistered_architecture():
    check_trainable("hustvl/yolos-tiny", DETECT)
    with pytest.raises(SiftlakeError, match="Choose one of 'light', 'deeplabv3'"):
        check_trainable("hustvl/yolos-tiny", SEGMENT)
    with pytest.raises(SiftlakeError, match="Unknown architecture for --task detect 'probe'"):
        check_trainable("probe", DETECT)
