"""Views of saved subsets, of the samples that each model was trained and scored on, and of each sample's classes."""

from siftlake.lake.views.fragments import select_latest

VIEWS = {
    "subsets": f"""
        SELECT dataset, name, condition, frozen, written_at AS created_at, run
        FROM {select_latest("subsets", "dataset, name")} WHERE NOT removed AND _in_scope(dataset)""",
    "model_samples": "SELECT run AS model, sample_id, split FROM _model_samples SEMI JOIN _located ON id = sample_id",
    # Stored conditions use this name, because internal views may change between releases.
    "sample_classes": "SELECT DISTINCT sample_id, label_set, task, label, withheld FROM _class_uses",
}
