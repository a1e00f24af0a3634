"""Fixtures: a new bucket behind a proxy, on moto (`s3`) or on MinIO (`minio`)."""

import uuid
from functools import cache

import boto3
import pytest

from tests.support.environment import skip_unless_required
from tests.support.servers import MINIO, Proxy, minio_server, moto_server


@cache
def _client(endpoint):
    return boto3.Session().client("s3", endpoint_url=endpoint)


class Bucket:
    def __init__(self, endpoint, proxy, **options):
        self.endpoint, self.proxy, self.client = endpoint, proxy, _client(endpoint)
        self.name = f"b{uuid.uuid4().hex[:12]}"
        self.uri = f"s3://{self.name}"
        self.client.create_bucket(Bucket=self.name, **options)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.uri}/{key}"

    def keys(self):
        return [item["Key"] for item in self.client.list_objects_v2(Bucket=self.name).get("Contents", ())]

    def keep_versions(self):
        self.client.put_bucket_versioning(Bucket=self.name, VersioningConfiguration={"Status": "Enabled"})

    def everything(self):
        """The bytes of every version of every object."""
        pages = self.client.get_paginator("list_object_versions").paginate(Bucket=self.name)
        wanted = [{name: item[name] for name in ("Key", "VersionId")} for p in pages for item in p.get("Versions", ())]
        return b"".join(self.client.get_object(Bucket=self.name, **item)["Body"].read() for item in wanted)


@pytest.fixture(scope="session")
def moto_endpoint():
    with moto_server() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def minio_endpoint():
    if not MINIO:
        skip_unless_required("MINIO", "MinIO is not installed. Run `make minio`.")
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
