"""The form that imports another model's predictions as a background job."""

import streamlit as st

from siftlake.commands.models import ImportPredictionsOptions
from siftlake.dashboards.pages.job_status import launch_job
from siftlake.dashboards.services.dataset_view import DatasetView

COMMAND = "import_predictions"


def render_import_form(view: DatasetView) -> None:
    with st.form("import predictions"):
        st.markdown("**Import predictions**")
        st.caption(
            "COCO results JSON, a directory of YOLO text files or of masks, or a table of class probabilities. "
            "They are stored as a model, and never as labels."
        )
        with st.container(horizontal=True, vertical_alignment="bottom"):
            path = st.text_input("File or directory on the server", placeholder="/runs/val/predictions.json").strip()
            name = st.text_input("Name of the model", placeholder="yolo-small", width=220).strip()
            is_submitted = st.form_submit_button("Import", type="primary")
        with st.expander("Class ids and image ids"):
            descriptions = {field.name: option.help for field, option in ImportPredictionsOptions.list_options()}
            options = {
                option_name: st.text_input(title, placeholder=descriptions[option_name]).strip() or None
                for option_name, title in (("classes", "Classes"), ("annotations", "COCO annotations"))
            }
        is_current = st.checkbox(descriptions["current"])
        if is_submitted and not (path and name):
            st.error("Enter the path of the predictions, and a name for their model.")
        elif is_submitted:
            launch_job(
                view.reader.lake,
                COMMAND,
                file=path,
                model=name,
                current=is_current,
                **options,
                **view.get_job_options(COMMAND),
            )
