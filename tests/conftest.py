import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def disk():
    """A folder beside the checkout's build, since the system's temporary folder may be on tmpfs."""
    build = Path(__file__).parents[1] / "build"
    build.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=build) as folder:
        yield Path(folder)
