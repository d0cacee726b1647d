"""The data that every JavaScript component receives: its scope, the undo stack, and the keys and colours of classes."""

from dataclasses import asdict
from typing import Any

from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.writes.log import list_recent_writes
from siftlake.lake.snapshot import find_referenced_tables
from siftlake.media.mask import get_class_colour
from siftlake.pipelines.labels.class_styles import CLASS_KEYS, STYLES_QUERY, format_colour, resolve_class_styles

SPARE_COLOUR_COUNT = 64  # for classes that are added in the browser


def build_component_data(view: DatasetView, annotator: str) -> dict[str, Any]:
    """`palette` has the colour of each of `class_names`, followed by unused colours."""
    classes = load_class_data(view)
    colours = load_class_colours(view)
    return {
        "scope": {"dataset": view.dataset, "label_set": view.label_set, "annotator": annotator},
        "version": view.version,
        "writes": list_recent_writes(view, annotator),
        "classes": classes,
        "class_names": list(colours),
        "palette": [*colours.values(), *classes["spare_colours"]],
    }


def load_class_data(view: DatasetView) -> dict[str, Any]:
    """Return the class `styles`, the assignable `keys`, and `spare_colours`, as `static/classes.js` reads them."""

    def build_class_data() -> dict[str, Any]:
        rows = view.query_frame(STYLES_QUERY)
        first_spare_index = max(rows["class_index"], default=-1) + 1
        spare_colours = map(get_class_colour, range(first_spare_index, first_spare_index + SPARE_COLOUR_COUNT))
        return {
            "styles": list(map(asdict, resolve_class_styles(rows))),
            "keys": CLASS_KEYS,
            "spare_colours": list(map(format_colour, spare_colours)),
        }

    return view.get_cached("class data", find_referenced_tables(STYLES_QUERY), build_class_data)


def load_class_colours(view: DatasetView) -> dict[str, str]:
    """Return the CSS colour of each class of any task, by name."""
    return {style["name"]: style["colour"] for style in load_class_data(view)["styles"]}
