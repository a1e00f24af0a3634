"""A store that hangs, trickles or cannot be signed for. The store never answers here, so no bound is a tight one."""

import dataclasses
import json
import pickle
import threading
import time
from contextlib import contextmanager

import boto3
import pytest
from filelock import FileLock

from tests.formats.samples import A, B
from tests.registry.helpers import elsewhere, eventually, rows, together
from tests.support.models import vectors
from tests.support.oracle import assert_reads, assert_same, encode
from tests.support.servers import Reply, Server
from ti_loader import Registry
from ti_loader.errors import NotFoundError, UnavailableError

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be reached")


@pytest.fixture
def hang(minio):
    """A fault that leaves a request unanswered until the test ends."""
    release = threading.Event()
    yield lambda _: release.wait() and Reply(0)
    release.set()


@contextmanager
def taking(least, most):
    start = time.monotonic()
    yield
    assert least <= time.monotonic() - start < most


def test_a_cached_version_waits_a_second_once(minio, hang):
    Registry(minio.uri).publish({"a": A, "b": B})
    reader = Registry(minio.uri, refresh_seconds=0)
    assert_same([rows(reader, "a"), rows(reader.namespace("acme"), "b")], [A, B])
    minio.proxy.fault = hang
    for own in (reader, Registry(minio.uri)):  # The second is like a new process.
        with taking(1, 4):
            assert_same(together(4, lambda own=own: rows(own, "a@1")), [A] * 4)
        with taking(0, 1):
            assert_same([rows(own, "a"), rows(own.namespace("acme"), "b")] * 2, [A, B] * 2)


def test_a_change_is_seen_when_the_store_is_back_though_old_requests_still_hang(minio, hang):
    Registry(minio.uri).publish(A, "a")
    (reader := Registry(minio.uri, refresh_seconds=1, timeout_seconds=60)).get("a")
    elsewhere(lambda: Registry(minio.uri).purge("a"))
    minio.proxy.fault = hang
    time.sleep(1)
    assert_same(rows(reader, "a"), A)
    minio.proxy.fault = lambda _: None
    time.sleep(1.5)
    with pytest.raises(NotFoundError, match="was purged"):
        reader.get("a")


def test_a_slow_answer_is_used_when_it_comes(minio):
    Registry(minio.uri).publish(A, "a")
    (reader := Registry(minio.uri, refresh_seconds=2)).get("a")
    Registry(minio.uri).publish(B, "a")
    minio.proxy.fault = lambda _: time.sleep(1.5)
    eventually(lambda: reader.resolve("a").version == 2)


@pytest.mark.parametrize("part", ["/names/", "/blobs/"])
def test_callers_of_an_uncached_name_share_one_request_and_one_deadline(part, minio, hang, pipe):
    Registry(minio.uri).publish(A, "a")
    pipe.use_textual_inversion_registry(Registry(minio.uri, timeout_seconds=2))
    minio.proxy.requests.clear()
    minio.proxy.fault = lambda request: hang(request) if part in request.path else None
    with taking(2, 4):
        errors = together(4, lambda: encode(pipe, "<a>"))
    assert all(isinstance(error, UnavailableError) and "within 2 s" in str(error) for error in errors)
    assert sum(part in path for _, path in minio.proxy.requests) == 1
    minio.proxy.fault = lambda _: None
    assert encode(pipe, "<a>")


def test_one_deadline_covers_all_the_requests_of_a_get(minio):
    Registry(minio.uri).publish(A, "shared")
    minio.proxy.fault = lambda _: time.sleep(0.8)
    with pytest.raises(UnavailableError, match="within 2 s"):
        Registry(minio.uri, timeout_seconds=2).namespace("acme").get("shared")


def test_a_texts_references_are_fetched_together_under_one_deadline(minio, pipe):
    every = {f"e{i}": vectors(1, seed=i) for i in range(6)}
    Registry(minio.uri).publish(every)
    prompt, barrier = " ".join(f"<{name}>" for name in every), threading.Barrier(6, timeout=5)
    pipe.use_textual_inversion_registry(Registry(minio.uri, cache_bytes=0))
    minio.proxy.fault = lambda _: barrier.wait() and None
    assert_reads(pipe, prompt, *every.values())
    minio.proxy.fault = lambda _: time.sleep(0.7)  # Each reference needs two requests.
    for text in (prompt, "<e0>"):
        pipe.use_textual_inversion_registry(Registry(minio.uri, cache_bytes=0, timeout_seconds=1))
        with taking(1, 3), pytest.raises(UnavailableError, match="within 1 s"):
            encode(pipe, text)


def test_the_disk_cache_still_serves_after_a_whole_deadline_of_waiting(minio, hang, pipe):
    Registry(minio.uri).publish({"a": A, "b": B})
    list(map(Registry(minio.uri).namespace("acme").get, "ab"))
    minio.proxy.fault = hang
    pipe.use_textual_inversion_registry(Registry(minio.uri, timeout_seconds=1.5, patience_seconds=9).namespace("acme"))
    with taking(1.5, 5):
        assert_reads(pipe, "<a> <b@1>", A, B)


ACTIONS = {
    "publish": lambda registry, _: registry.publish(B, "a"),
    "alias": lambda registry, _: registry.set_alias("a", "prod", 1),
    "purge": lambda registry, _: registry.purge("a"),
    "names": lambda registry, _: registry.names(),
    "verify": lambda registry, _: registry.verify(),
    "log": lambda registry, _: registry.log("a"),
    "sync": lambda registry, folder: registry.sync(folder),
}


@pytest.mark.parametrize("action", ACTIONS)
def test_every_method_gives_up_with_the_true_cause(action, minio, hang, tmp_path):
    (registry := Registry(minio.uri, timeout_seconds=1)).publish(A, "a")
    writes = action in ("publish", "alias", "purge")
    minio.proxy.fault = lambda request: None if writes and request.command == "GET" else hang(request)
    with taking(1, 3), pytest.raises(UnavailableError, match="no whole answer came within 1 s"):
        ACTIONS[action](registry, tmp_path)


def test_a_request_that_was_given_up_is_not_sent_again(minio):
    (registry := Registry(minio.uri, timeout_seconds=1)).publish(A, "a")
    minio.proxy.fault = lambda request: time.sleep(1.5) or Reply(0) if request.command == "PUT" else None
    minio.proxy.requests.clear()
    with pytest.raises(UnavailableError):
        registry.publish(B, "a")
    time.sleep(1.5)
    assert [method for method, _ in minio.proxy.requests].count("PUT") == 1


def test_a_trickle_is_given_up_but_a_long_download_is_not(minio, tmp_path):
    Registry(minio.uri).publish({"small": A, "large": vectors(64, 2048)})
    registry = Registry(minio.uri, timeout_seconds=1)
    minio.proxy.fault = lambda request: dataclasses.replace(minio.proxy.forward(request), pause=0.02, piece=1)
    with taking(1, 3), pytest.raises(UnavailableError, match="within 1 s"):
        registry.get("small")
    minio.proxy.fault = lambda request: dataclasses.replace(minio.proxy.forward(request), pause=0.2, piece=1 << 16)
    with taking(1.5, 60):
        assert registry.sync(tmp_path).written == ["large", "small"]


def test_a_folders_lock_is_not_waited_for_for_ever(tmp_path):
    (registry := Registry(tmp_path, timeout_seconds=0.5)).publish(A, "a")
    locks = [FileLock(tmp_path / ".locks" / f"{number:02x}") for number in range(256)]
    for lock in locks:
        lock.acquire()
    with pytest.raises(UnavailableError, match="Another writer has held"):
        registry.publish(B, "a")
    for lock in locks:
        lock.release()
    assert registry.publish(B, "a") == 2


class Credentials(Server):
    """Stands in for the service that gives a container its role."""

    is_up = False

    def answer(self, request):
        keys = {"AccessKeyId": "testing", "SecretAccessKey": "testingtesting", "Token": "token"}
        body = json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"}).encode()
        return Reply(200, body) if self.is_up else Reply(500)


@pytest.mark.parametrize("kind", ["service", "file"])
def test_credentials_that_are_out_of_reach_at_the_start(kind, s3, monkeypatch, tmp_path):
    Registry(s3.uri).publish({"a": A, "b": B})
    with Credentials() as service:

        def set_up(is_up):
            service.is_up, keys = is_up, "[default]\naws_access_key_id=testing\naws_secret_access_key=testingtesting"
            (tmp_path / "keys").write_text(keys) if is_up else (tmp_path / "keys").unlink()

        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        if kind == "service":
            monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", service.url)
        else:
            monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
        set_up(True)
        elsewhere(lambda: Registry(s3.uri).get("a"))
        set_up(False)
        registry = Registry(s3.uri, timeout_seconds=30)
        assert_same(rows(registry, "a@1"), A)
        with pytest.raises(UnavailableError, match="AWS credentials"):
            registry.get("b")
        set_up(True)
        assert_same(rows(registry, "b"), B)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_one_sessions_search_for_credentials_holds_up_nobody_else(s3, monkeypatch):
    Registry(s3.uri).publish(A, "a")
    release = threading.Event()
    with Credentials() as service:
        service.answer = lambda _: release.wait(30) and Reply(500)
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", service.url)
        stuck, good = Registry(s3.uri, boto3_session=boto3.Session()), boto3.Session("testing", "testingtesting")
        eventually(lambda: service.requests)
        with taking(0, 5):  # botocore asks three times, and waits for 8 seconds in all.
            elsewhere(lambda: None)
            pickle.dumps(stuck)
            assert_same(rows(Registry(s3.uri, boto3_session=good), "a"), A)
        release.set()
