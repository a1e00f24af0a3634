import pytest

from tests.support.models import pipeline
from ti_loader.onnx import export


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """An export of the tiny SD pipeline. No test changes it."""
    export(pipeline(), folder := tmp_path_factory.mktemp("exported"))
    return folder


@pytest.fixture
def fault(tmp_path):
    """The file that tells a server's ONNX Runtime how to fail. See `tests/support/site`."""
    (path := tmp_path / "fault").touch()
    return path
