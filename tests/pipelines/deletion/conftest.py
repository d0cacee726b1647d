import shutil

import pytest

from tests.support.private_lake import create_private_lake


@pytest.fixture(scope="session")
def private_root(tmp_path_factory):
    """The directory with the sources and the template of `private_lake`."""
    root = tmp_path_factory.mktemp("private")
    create_private_lake(root / "lake", root)
    return root


@pytest.fixture
def private_lake(private_root, lake):
    return shutil.copytree(private_root / "lake", lake)
