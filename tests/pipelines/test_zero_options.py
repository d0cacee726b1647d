"""An option given as 0 is used or rejected, and never replaced by its default."""

import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.pipelines.studies.noise_classifiers import SELF_SUPERVISED


def test_a_study_keeps_zero_minutes(labelled_lake):
    siftlake.study(labelled_lake, "noise", rates=[0.2], seeds=2, minutes=0)
    assert siftlake.history(labelled_lake).runs[-1].settings["minutes"] == 0
    with pytest.raises(SiftlakeError, match="--minutes must be above 0"):
        siftlake.study(labelled_lake, "noise", init=SELF_SUPERVISED, minutes=0)


@pytest.mark.parametrize(
    ("command", "arguments", "options"),
    [
        ("study", ["noise"], ["seeds", "epochs", "size"]),
        ("train", [], ["epochs", "size", "batch", "devices"]),
        ("fill", [], ["per_class", "steps", "size", "strength", "share"]),
        ("simulate", [], ["n", "seeds"]),
        ("predict", [], ["fps"]),
    ],
)
def test_zero_is_rejected_where_it_has_no_meaning(lake, command, arguments, options):
    for option in options:
        with pytest.raises(SiftlakeError, match=f"-{option.replace('_', '-')} must be"):
            getattr(siftlake, command)(lake, *arguments, **{option: 0})
