import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")


@pytest.fixture
def swap() -> Iterator[Path]:
    """A swap folder that does not exist yet and must be left empty. /tmp is often in RAM."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as parent:
        path = Path(parent, "swap")
        yield path
        assert not list(path.glob("*"))
