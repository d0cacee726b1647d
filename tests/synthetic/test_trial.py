import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from siftlake.synthetic.trial import plan_episodes, score_episodes, select_method, summarise_trial

LABELS = np.repeat([0, 1, 2], [80, 50, 4])


@given(st.integers(0, 99))
def test_episodes_share_no_source_and_score_no_group_that_they_train_on(seed):
    groups = np.random.default_rng(seed).integers(150, size=len(LABELS))
    episodes = plan_episodes(LABELS, groups, 4, seed)
    source_rows = np.concatenate([episode.source_rows for episode in episodes])
    assert len(set(source_rows)) == len(source_rows)
    assert set(LABELS[source_rows]) == {0, 1}
    for sources, train_rows, test_rows in episodes:
        assert set(train_rows[LABELS[train_rows] == LABELS[sources[0]]]) == set(sources)
        assert not set(groups[train_rows]) & set(groups[test_rows])


def test_small_classes_allow_no_trial():
    assert plan_episodes(np.repeat([0, 1], [17, 3]), np.arange(20), 3, 0) == []


def test_the_trial_rewards_correct_predictions_and_not_a_larger_region():
    episodes = plan_episodes(LABELS, np.arange(len(LABELS)), 4, 0)

    def predict_with_half_recall(episode):
        labels = LABELS[episode.test_rows]
        return np.where(episode.test_rows % 2 & (labels == LABELS[episode.source_rows[0]]), 2, labels)

    predictors = {
        "exact": lambda episode: LABELS[episode.test_rows],
        "always": lambda episode: LABELS[episode.source_rows[:1]].repeat(len(episode.test_rows)),
        "unchanged": predict_with_half_recall,
    }
    baseline_scores = score_episodes(episodes, LABELS, predict_with_half_recall)
    scores = [
        summarise_trial(name, 1, score_episodes(episodes, LABELS, predict), baseline_scores)
        for name, predict in predictors.items()
    ]
    assert scores[1].high < 0 < scores[0].low
    assert (select_method(scores), select_method(scores[1:])) == ("exact", None)
