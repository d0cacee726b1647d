"""The SQL views that derive a lake's current state from its append-only tables.

For each stored table `name`, `_stored_name` has all of its rows, and `_name` has the visible ones plus `seq`, the
index of their run in the history. Other views that begin with an underscore are internal. The macro `_in_scope(name)`
tests for the snapshot's data set, and `_in_lake(name)` turns a lake-relative path into a URI.
"""

from siftlake.lake.views import (
    annotations,
    labels,
    matches,
    object_issues,
    objects,
    predictions,
    proposals,
    samples,
    subsets,
    tags,
    work,
)

VIEWS = samples.VIEWS | labels.VIEWS | annotations.VIEWS | tags.VIEWS | objects.VIEWS | work.VIEWS | subsets.VIEWS
VIEWS |= predictions.VIEWS | matches.VIEWS | object_issues.VIEWS | proposals.VIEWS
