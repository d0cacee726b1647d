import os
import shutil
import time
from pathlib import Path

import pytest
from hypothesis import settings

import siftlake
from tests.support.basics import create_class_directories
from tests.support.clustered_lake import add_images, import_labels

# They limit the thread pools of PyTorch and BLAS, Polars, deltalake and DuckDB, in that order.
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "POLARS_MAX_THREADS", "TOKIO_WORKER_THREADS", "SLURM_CPUS_ON_NODE")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--deadline", type=float, help="skip the tests that have not started at this Unix time")


def pytest_runtest_setup(item):
    if (deadline := item.config.getoption("deadline")) and time.time() > deadline:
        pytest.skip("--deadline has passed")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Give each worker single-threaded libraries, because the workers already use every core."""
    for name in THREAD_COUNT_VARIABLES:
        os.environ.setdefault(name, "1")


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    os.environ["SIFTLAKE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    for name in [name for name in os.environ if name.startswith("AWS_") or name == "SIFTLAKE_LAKE"]:
        del os.environ[name]
    # No test may load the host's AWS credentials, from files or from the metadata service.
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull
    )


@pytest.fixture(scope="session")
def save_model(tmp_path_factory):
    """Return a function that saves a timm model with seeded random weights to a directory for --encoder."""

    def save(name, seed=0, **arguments):
        import timm
        import torch
        from timm.models import save_for_hf

        torch.manual_seed(seed)
        model = timm.create_model(name, **arguments)
        model.pretrained_cfg["input_size"] = (3, 32, 32)
        directory = tmp_path_factory.mktemp("model")
        save_for_hf(model, directory, model_args=arguments, safe_serialization=True)
        return directory

    return save


@pytest.fixture(scope="session")
def tiny_vit(save_model):
    return save_model("vit_tiny_patch16_224", img_size=32, patch_size=8, depth=2, embed_dim=96)


@pytest.fixture(scope="session")
def tiny_cnn(save_model):
    return save_model("test_resnet")


@pytest.fixture
def lake(tmp_path):
    return tmp_path / "lake"


@pytest.fixture
def photos(tmp_path):
    """Three class directories of four images."""
    return create_class_directories(tmp_path / "photos", 4)


@pytest.fixture
def small_lake(lake, photos):
    siftlake.ingest(lake, photos)
    return lake


@pytest.fixture(scope="session")
def tiny_sam(tmp_path_factory):
    """The directory of a SAM 2 checkpoint with random weights."""
    from tests.support.sam_models import save_tiny_sam

    return save_tiny_sam(tmp_path_factory.mktemp("sam"))


@pytest.fixture(scope="session")
def real_data():
    if not (directory := os.environ.get("SIFTLAKE_DATA")):
        pytest.skip("SIFTLAKE_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def default_encoder():
    from siftlake import defaults
    from siftlake.ssl.encoders import load_encoder

    try:
        return load_encoder(defaults.ENCODER, "cpu")
    except siftlake.SiftlakeError as error:
        if "Could not load the weights" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def _labelled_lake_template(tmp_path_factory):
    root = tmp_path_factory.mktemp("labelled")
    add_images(root / "lake", root / "images", 240)
    import_labels(root / "lake", {index: index for index in range(240)})
    siftlake.split(root / "lake")
    return root / "lake"


@pytest.fixture
def labelled_lake(_labelled_lake_template, lake):
    """240 images with embeddings, ground-truth labels and splits."""
    return shutil.copytree(_labelled_lake_template, lake)
