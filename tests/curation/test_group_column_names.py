import pytest

from siftlake.curation.group_columns import match_group_column

IDENTIFIER_NAMES = [
    "patient_id", "PatientID", "PATIENTID", "id_patient", "subject", "lot no", "Lot #", "Lot No.", "batch", "wafer",
    "lesion_id", "case", "video", "video_name", "session", "StudyInstanceUID", "source_video", "cow_id", "MRN",
]  # fmt: skip
OTHER_NAMES = [
    "weather", "width", "id", "site", "patient_age", "batch_size", "num_of_patients", "has_lesion", "edge_case",
    "pilot", "class_id", "annotator_id", "camera_id", "frame_id", "frame_number", "humid", "lesion_type", "split", "#",
]  # fmt: skip


@pytest.mark.parametrize("name", IDENTIFIER_NAMES)
def test_identifier_column_matches(name):
    assert match_group_column(name)


@pytest.mark.parametrize("name", OTHER_NAMES)
def test_attribute_column_does_not_match(name):
    assert match_group_column(name) is None


def test_spellings_of_one_column_share_a_key():
    assert len({match_group_column(name).key for name in ("patient", "Patient ID", "patient_id", "PatientId")}) == 1
