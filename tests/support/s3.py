"""Fixtures: a new bucket behind a proxy, on moto (`s3`) or on MinIO (`minio`)."""

import os
import uuid
from functools import cache

import boto3
import pytest

from tests.support.servers import MINIO, Proxy, minio_server, moto_server


@cache
def _client(endpoint):
    return boto3.Session().client("s3", endpoint_url=endpoint)


class Bucket:
    def __init__(self, endpoint, proxy):
        self.endpoint, self.proxy, self.client = endpoint, proxy, _client(endpoint)
        self.name = f"b{uuid.uuid4().hex[:12]}"
        self.uri = f"s3://{self.name}"
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.uri}/{key}"

    def keys(self):
        return [item["Key"] for item in self.client.list_objects_v2(Bucket=self.name).get("Contents", ())]


@pytest.fixture(scope="session")
def moto_endpoint():
    with moto_server() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def minio_endpoint():
    if not MINIO:
        reason = "MinIO is not installed; `make minio` installs it"
        pytest.fail(reason) if os.environ.get("TI_LOADER_REQUIRE_MINIO") else pytest.skip(reason)
    with minio_server() as endpoint:
        yield endpoint


def _bucket(endpoint, monkeypatch):
    with Proxy(endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
        monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
        yield Bucket(endpoint, proxy)


@pytest.fixture
def s3(moto_endpoint, monkeypatch):
    yield from _bucket(moto_endpoint, monkeypatch)


@pytest.fixture
def minio(minio_endpoint, monkeypatch):
    yield from _bucket(minio_endpoint, monkeypatch)
