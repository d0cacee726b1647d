"""How many of a project's picks go to val and test, which score a model but do not improve it."""

HOLDOUT_INTERVAL = 10  # one pick in this many comes from val or test, until they have enough labels
TARGET_HOLDOUT_SIZE = 400  # labels per holdout split, which give a score to within 5 points
CLASS_WARM_UP_LABELS = 100  # a tenth of these would be too few for any score, and each one improves a probe
VAL_PRIORITY_LABELS = 20  # val gets these before test gets any, since `outlook` and `train` use only val


def count_holdout_picks(label_count: int, has_class_labels: bool) -> int:
    """Return how many of the first `label_count` picks are drawn from val and test, before TARGET_HOLDOUT_SIZE applies.

    Tags, boxes and masks have no warm-up, because their models need val for thresholds and early stopping.
    """
    return max(0, label_count - CLASS_WARM_UP_LABELS * has_class_labels) // HOLDOUT_INTERVAL
