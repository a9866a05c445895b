import os

import pytest

from topk.lab.data import datasets
from topk.lab.models import zoo

PUBLIC_DATA = ("mnist", "cifar10")  # Small downloads, as are the CIFAR-10 checkpoints.


@pytest.fixture
def require_data():
    """Skip unless TOPK_DATA is set, or the data is public and the GitHub workflow downloads it."""

    def skip_if_unavailable(name):
        is_downloaded = name in PUBLIC_DATA and os.environ.get("GITHUB_ACTIONS")
        if name and not (os.environ.get("TOPK_DATA") or is_downloaded):
            pytest.skip(f"needs {name} in TOPK_DATA")

    return skip_if_unavailable


@pytest.fixture(scope="session")
def trained():
    """Our CIFAR-10 convnet, and the quick scale's 20 uint8 images."""
    return zoo.load_model("convnet").cpu(), datasets.load_dataset("cifar10-tiny", "test")[0]
