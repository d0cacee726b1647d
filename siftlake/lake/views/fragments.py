"""SQL fragments that several views and queries share."""

LATEST = "ORDER BY seq DESC, written_at DESC"
# The URI of a row of `_present`, `_located` or `_video_files`: the lake's copy if there is one, else the original.
URI_SQL = "coalesce(_in_lake(copy), origin)"


def select_latest(table: str, key: str) -> str:
    """Return a subquery for the latest visible row of `table` for each value of the columns `key`."""
    return f"(SELECT * FROM _{table} QUALIFY row_number() OVER (PARTITION BY {key} {LATEST}) = 1)"


def join_class_map(label: str) -> str:
    """Return a join that adds `becomes`, the current name of the stored class `label` if it has been renamed."""
    return f"""
        LEFT JOIN (
            SELECT dataset AS map_dataset, label_set AS map_label_set, label AS map_label, becomes, keeper FROM _renames
        ) ON (map_dataset = dataset AND map_label_set = label_set AND map_label = {label})"""


def rename_struct_labels(column: str) -> str:
    """Return an expression for the list of structs `column`, with each `label` renamed by the map `names`."""
    renamed = "struct_update(entry, label := coalesce(names[entry.label], entry.label))"
    return f"list_transform({column}, lambda entry: {renamed}) AS {column}"
