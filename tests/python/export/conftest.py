import pathlib
import shutil

import pytest


@pytest.fixture
def sample(tmp_path):
    """A copy of the stored version 1 bundle: `x @ w + b` for cpu and cuda, with a symbolic batch size."""
    return shutil.copytree(pathlib.Path(__file__).with_name("sample_v1"), tmp_path / "sample")
