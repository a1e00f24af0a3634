import pytest

from ti_loader.toy.shapes import write_orange_pictures


@pytest.fixture
def pictures(tmp_path):
    return write_orange_pictures(tmp_path / "pictures", "<x>")
