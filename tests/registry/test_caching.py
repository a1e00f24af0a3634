"""What is asked of the store, and what is kept."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock

from tests.formats.samples import A, B
from tests.registry.helpers import bytes_in, eventually, raw, rows, together
from tests.support.models import vectors
from tests.support.oracle import assert_same
from tests.support.servers import Reply, s3_error
from ti_loader import Registry, TILoaderError
from ti_loader.errors import NotFoundError


def test_requests_cold_warm_and_on_revalidation(s3):
    writer, reader, requests = Registry(s3.uri), Registry(s3.uri, refresh_seconds=1), s3.proxy.requests
    for rows_ in (A, B):
        writer.set_alias("a", "prod", writer.publish(rows_, "a"))
    requests.clear()
    for pause, total in ((0, 2), (0, 2), (1, 3)):
        time.sleep(pause)
        assert_same(rows(reader, "a@prod"), B)
        assert [method for method, _ in requests] == ["GET"] * total
    writer.set_alias("a", "prod", 1)
    time.sleep(1)
    assert_same(rows(reader, "a@prod"), A)


def test_concurrent_first_uses_share_one_fetch(s3):
    Registry(s3.uri).publish(A, "a")
    reader, barrier = Registry(s3.uri), threading.Barrier(8)
    s3.proxy.requests.clear()
    s3.proxy.fault = lambda _: time.sleep(0.05)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda _: (barrier.wait(), rows(reader, "a"))[1], range(8)))
    assert_same(found, [A] * 8)
    assert len(s3.proxy.requests) == 2


def test_a_reader_needs_only_get_object(s3):
    Registry(s3.uri).publish(A, "a")

    def policy(request):
        allowed = request.command == "GET" and "list-type" not in request.path
        return (
            reply if allowed and (reply := s3.proxy.forward(request)).status != 404 else s3_error(403, "AccessDenied")
        )

    s3.proxy.fault = policy
    assert_same(rows(Registry(s3.uri), "a@1"), A)
    with pytest.raises(TILoaderError, match="missing or not permitted"):
        Registry(s3.uri).get("b")


def test_a_new_process_rides_out_an_outage_from_the_disk_cache(s3):
    first = Registry(s3.uri)
    first.set_alias("a", "prod", first.publish(A, "a"))
    first.publish(B, "b")
    first.get("a@prod")
    s3.proxy.fault = lambda _: Reply(0)
    second = Registry(s3.uri, refresh_seconds=0)
    with pytest.warns(UserWarning, match="cannot be reached.*may have been deleted or purged") as caught:
        assert_same([rows(second, "a@1") for _ in range(20)], [A] * 20)
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="a@prod keeps its last known value, version 1"):
        assert_same(rows(second, "a@prod"), A)
    with pytest.raises(ConnectionError, match="Cannot reach S3"):
        second.get("b")
    s3.proxy.fault = lambda _: None
    assert_same(rows(second, "b"), B)


def test_the_disk_cache_is_bounded_and_checked(s3, tmp_path):
    wanted = {f"e{i}": vectors(8, seed=i) for i in range(20)}
    Registry(s3.uri).publish(wanted)
    for _ in range(2):
        reader = Registry(s3.uri, cache_dir=tmp_path, cache_bytes=8000)
        assert_same({name: rows(reader, name) for name in sorted(wanted, reverse=bool(_))}, wanted)
        files = list((tmp_path / "objects").iterdir())
        assert 0 < sum(file.stat().st_size for file in files) <= 8000
        for file in files:
            file.write_bytes(file.read_bytes()[:-2] + b"00")


@pytest.mark.parametrize("damage", [b"\xff\xfe" * 9, b"9" * 5000, b"", b"0"])
def test_a_damaged_size_file_is_rebuilt(damage, s3, tmp_path):
    Registry(s3.uri).publish({"a": A, "b": B})
    Registry(s3.uri, cache_dir=tmp_path).get("a")
    (tmp_path / "size").write_bytes(damage)
    assert_same(rows(Registry(s3.uri, cache_dir=tmp_path), "b"), B)
    assert int((tmp_path / "size").read_text()) == sum(file.stat().st_size for file in (tmp_path / "objects").iterdir())


@pytest.mark.parametrize("reference", ["unknown", "a@7", "a@prod"])
def test_50_callers_of_what_is_unknown_make_one_request(reference, s3):
    Registry(s3.uri).publish(A, "a")
    (reader := Registry(s3.uri)).get("a")
    s3.proxy.requests.clear()
    s3.proxy.fault = lambda _: time.sleep(0.1)
    for _ in range(2):
        assert {type(error) for error in together(50, lambda: reader.get(reference))} == {NotFoundError}
    assert len(s3.proxy.requests) == 1


def test_a_new_version_is_found_at_once_and_a_missed_name_after_the_refresh(registry):
    reader = Registry(registry.location, refresh_seconds=1)
    registry.publish(A, "a")
    reader.get("a")
    with pytest.raises(NotFoundError):
        reader.get("b")
    registry.publish({"a": B, "b": B})
    assert_same(rows(reader, "a@2"), B)
    time.sleep(1)
    assert_same(rows(reader, "b"), B)


def test_a_registry_sees_its_own_changes_at_once(registry):
    with pytest.raises(NotFoundError):
        registry.get("a")
    for wanted in (A, B):
        registry.set_alias("a", "prod", registry.publish(wanted, "a"))
        assert_same(rows(registry, "a@prod"), wanted)


def test_a_dropped_registry_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    (registry := Registry(tmp_path)).publish(A, "a")
    registry.get("a")
    del registry
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.parametrize("is_own", [True, False], ids=["made", "seen"])
@pytest.mark.filterwarnings("ignore:.*cannot be reached")
def test_an_outage_does_not_undo_a_change_that_was_made_or_seen(is_own, s3, tmp_path):
    def opened():
        return Registry(s3.uri).namespace("acme")

    Registry(s3.uri).publish(A, "shared")
    opened().publish({"deleted": A, "moved": A})
    opened().publish(B, "moved")
    opened().set_alias("moved", "prod", 1)
    for reference in ("shared", "deleted", "moved@1", "moved@2"):
        opened().get(reference)
    writer = opened() if is_own else Registry(s3.uri, cache_dir=tmp_path).namespace("acme")
    writer.delete("deleted")
    writer.publish(B, "shared")
    writer.set_alias("moved", "prod", 2)
    for name in () if is_own else ("shared", "deleted", "moved"):
        opened().history(name)
    s3.proxy.fault = lambda _: Reply(0)
    for reference in ("deleted@1", "shared@1"):
        with pytest.raises(ConnectionError):
            opened().get(reference)
    assert_same(rows(opened(), "moved@prod"), B)


def test_a_held_lock_on_the_disk_cache_delays_no_read_and_no_purge(s3, tmp_path):
    (registry := Registry(s3.uri, cache_dir=tmp_path, timeout_seconds=3)).publish({"a": A, "b": B, "c": 2 * B})
    registry.get("a")
    with FileLock(tmp_path / "lock"):
        assert_same([rows(registry.namespace("acme"), name) for name in "bc"], [B, 2 * B])
        registry.purge("a")
        registry.purge("b")
        assert raw(A) not in bytes_in(tmp_path)
    eventually(lambda: raw(2 * B) in bytes_in(tmp_path))  # The writes that had to wait are made up for.
    time.sleep(0.1)
    assert raw(B) not in bytes_in(tmp_path)


@pytest.mark.parametrize(("damage", "message"), [(b"rot", "a@1 is corrupted"), (None, "does not exist")])
def test_a_damaged_file_is_not_downloaded_for_every_call(damage, message, s3):
    (registry := Registry(s3.uri)).publish(A, "a")
    key = f"blobs/a.d/0-{registry.resolve('a').digest}"
    s3.put(key, damage) if damage else s3.client.delete_object(Bucket=s3.name, Key=key)
    s3.proxy.requests.clear()
    for _ in range(5):
        with pytest.raises(TILoaderError, match=message):
            registry.get("a")
    assert sum("/blobs/" in path for _, path in s3.proxy.requests) == 1
    assert registry.publish(A, "a") == 1
    assert_same(rows(registry, "a"), A)
