import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.environment import isolate

isolate()
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tiny models gain nothing from threads.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest_plugins = ["tests.support.s3"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(home / "data"))
    monkeypatch.delenv("TI_LOADER_REGISTRY", raising=False)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command in an empty folder. Returns what it printed, as `.out` and `.err`."""
    from ti_loader.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        capsys.readouterr()
        assert main(list(map(str, words))) == code
        return capsys.readouterr()

    return run


@pytest.fixture
def pipe():
    from tests.support.models import pipeline
    from ti_loader import attach

    return attach(pipeline())


@pytest.fixture
def xl():
    from tests.support.models import pipeline
    from ti_loader import attach

    return attach(pipeline("sdxl"))
