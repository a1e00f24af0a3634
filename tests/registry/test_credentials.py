"""What was cached with some credentials is never served to others, and a purge still reaches it."""

import copy
import os
import time

import boto3
import pytest
from botocore.credentials import DeferredRefreshableCredentials

from tests.formats.samples import A, B
from tests.registry.helpers import SECRETS, bytes_in, elsewhere, eventually, publish_secret, raw, rows, traces
from tests.support.oracle import assert_same
from tests.support.servers import Reply, s3_error
from ti_loader import Registry
from ti_loader.errors import UnavailableError

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be reached")


@pytest.fixture(autouse=True)
def _quick_rounds(monkeypatch):
    monkeypatch.setattr("ti_loader.registry.record_cache.MIN_ROUND_SECONDS", 0.2)


def keys_of(tenant):
    return boto3.Session(tenant, "secret")


def with_own_role(tenant):
    """The usual recipe for a role that is assumed in code."""
    keys = {"access_key": tenant, "secret_key": "secret", "token": "t", "expiry_time": "2999-01-01T00:00:00Z"}
    (session := boto3.Session())._session._credentials = DeferredRefreshableCredentials(lambda: keys, "assume-role")
    return session


@pytest.mark.parametrize("kind", ["keys", "environment", "profile", "role"])
def test_the_disk_cache_serves_only_the_credentials_that_filled_it(kind, s3, monkeypatch, tmp_path):
    def opened(tenant):
        if kind == "environment":
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", tenant)
        make = {"keys": keys_of, "role": with_own_role, "profile": lambda name: boto3.Session(profile_name=name)}
        return Registry(s3.uri, boto3_session=make[kind](tenant) if kind in make else None).namespace("t1")

    (tmp_path / "keys").write_text("".join(f"[t{i}]\naws_access_key_id=t{i}\naws_secret_access_key=s\n" for i in "01"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    (first := opened("t1")).publish(A, "a")
    first.get("a")
    s3.proxy.fault = lambda _: Reply(0)
    with pytest.raises(UnavailableError):
        opened("t0").get("a@1")
    if kind != "role":  # Nothing tells whose such credentials are, so they share nothing.
        assert_same(rows(opened("t1"), "a@1"), A)


def test_an_idle_registry_asks_only_for_its_own_names_and_empties_no_other(s3):
    def fence(request):
        asked.append((request.headers["Authorization"].split("=")[1].split("/")[0], request.path.split("/")[3]))
        return None if len(set(asked[-1])) == 1 else s3_error(403, "AccessDenied")

    asked, tenants = [], ["t0", "t1"]
    opened = [Registry(s3.uri, boto3_session=keys_of(own), refresh_seconds=0).namespace(own) for own in tenants]
    for registry in opened:
        registry.publish(A, "a")
    held = [registry.download(registry.resolve("a")) for registry in opened]
    s3.proxy.fault = fence
    eventually(lambda: all(asked.count((own, own)) > 2 for own in tenants))
    assert set(asked) == {("t0", "t0"), ("t1", "t1")}
    assert all(own.download(own.resolve("a")) is data for own, data in zip(opened, held, strict=True))


def test_a_purge_shows_other_credentials_nothing_of_the_name(s3):
    (admin := Registry(s3.uri)).publish(A, "a")
    admin.publish(B, "a")
    other = Registry(s3.uri, boto3_session=keys_of("t0"))
    admin.purge("a@1")
    s3.proxy.fault = lambda _: Reply(0)
    with pytest.raises(UnavailableError):
        other.resolve("a")


@pytest.mark.parametrize("is_own", [True, False], ids=["made", "seen"])
def test_a_purge_clears_the_disk_for_all_credentials(is_own, s3, tmp_path):
    (admin := Registry(s3.uri)).publish(B, "b")
    publish_secret(admin)
    elsewhere(lambda: list(map(Registry(s3.uri, boto3_session=keys_of("old"), cache_dir=tmp_path).get, "ab")))
    (registry := Registry(s3.uri, refresh_seconds=0, cache_dir=tmp_path)).get("a")
    registry.purge("a") if is_own else elsewhere(lambda: admin.purge("a"))
    eventually(lambda: not traces(bytes_in(tmp_path)))
    assert raw(B) in bytes_in(tmp_path)


def test_what_was_cached_with_keys_that_are_no_longer_used_goes_after_a_day(s3, tmp_path):
    (admin := Registry(s3.uri)).publish({"b": B, "c": 2 * B})
    publish_secret(admin)
    elsewhere(lambda: Registry(s3.uri, boto3_session=keys_of("old"), cache_dir=tmp_path).get("a"))
    assert traces(bytes_in(tmp_path)) == SECRETS
    for path in tmp_path.rglob("*"):
        os.utime(path, (time.time() - 25 * 3600,) * 2)
    elsewhere(lambda: Registry(s3.uri, boto3_session=keys_of("recent"), cache_dir=tmp_path).get("b"))
    (worker := Registry(s3.uri, refresh_seconds=0, cache_dir=tmp_path)).get("c")
    eventually(lambda: not traces(bytes_in(tmp_path)), 5)
    assert raw(B) in bytes_in(tmp_path) and worker.names() == ["a", "b", "c"]


def test_what_credentials_may_no_longer_read_leaves_the_disk(s3, tmp_path):
    publish_secret(worker := Registry(s3.uri, refresh_seconds=0, cache_dir=tmp_path))
    worker.get("a")
    s3.proxy.fault = lambda _: s3_error(403, "AccessDenied")
    eventually(lambda: not traces(bytes_in(tmp_path)), 5)


def test_a_registry_with_secret_keys_can_be_copied(s3):
    (registry := Registry(s3.uri, boto3_session=keys_of("t0"))).publish(A, "a")
    assert_same([rows(copy.copy(own), "a") for own in (registry, registry.namespace("acme"))], [A, A])
