"""Keeps tests and benchmarks away from real accounts and from cloud metadata addresses."""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"
needs_shared = pytest.mark.skipif(
    not (SHARED / "embeddings").is_dir() and not os.environ.get("TI_LOADER_REQUIRE_SAMPLES"),
    reason="the public sample files are not beside this clone",
)


def skip_unless_required(name, reason):
    """Skip a test because something is missing. It fails instead if `TI_LOADER_REQUIRE_<name>` is set, as in CI."""
    if os.environ.get(f"TI_LOADER_REQUIRE_{name}"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def isolate():
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testingtesting",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        HF_HUB_DISABLE_TELEMETRY="1",
    )
    # The HTTP client of huggingface_hub overflows on a timeout of more than 24 days, which some machines set.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 600))
