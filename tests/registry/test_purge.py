"""Erasure. What is stored is read without ti_loader, and searched for the purged bytes."""

import gc
import sys
import time
import weakref

import pytest
from moto.s3.models import FakeKey

from tests.formats.samples import A, B
from tests.registry.helpers import SECRETS, bytes_in, elsewhere, eventually, publish_secret, raw, rows, traces
from tests.support.oracle import assert_reads, assert_same, encode
from tests.support.s3 import Bucket
from tests.support.servers import s3_error
from ti_loader import Registry, TILoaderError
from ti_loader.errors import AccessError, NotFoundError
from ti_loader.pipeline.vocabulary import Vocabulary, words_of


def test_a_version_is_erased_and_the_others_stay(place, tmp_path):
    registry = Registry(place.location, cache_dir=tmp_path / "cache")
    registry.publish(B, "a", description="kept")
    publish_secret(registry)
    registry.fetch(version := registry.resolve("a"))
    assert traces(place.everything()) == SECRETS
    assert [registry.purge("a@2", note="asked for") for _ in range(2)] == [[2], []]
    assert traces(place.everything() + bytes_in(tmp_path / "cache")) == []
    assert_same(rows(registry, "a"), B)
    for action, message in [
        (lambda: registry.get("a@2"), "a@2 was purged"),
        (lambda: registry.fetch(version), "a@2 was purged"),
        (lambda: registry.set_alias("a", "prod", 2), "a@2 was purged"),
        (lambda: registry.get("a@prod"), "no alias 'prod'"),
    ]:
        with pytest.raises(NotFoundError, match=message):
            action()
    assert [(event.action, event.version, event.note) for event in registry.log("a")] == [
        ("publish", 1, "kept"),
        ("publish", 2, None),
        ("alias", 2, None),
        ("purge", 2, "asked for"),
    ]
    assert registry.publish(2 * B, "a") == 3 and registry.verify() == {}
    assert [version.version for version in registry.history("a")] == [1, 3]


def test_a_purged_name_starts_afresh(place):
    registry = Registry(place.location)
    publish_secret(registry)
    registry.publish({"a": 2 * B, "a.json": B, "a.d": B})
    registry.delete("a", note="SECRET left")
    assert registry.purge("A") == [1, 2] and traces(place.everything()) == []
    assert (registry.names(), registry.names(deleted=True), registry.verify()) == (["a.d", "a.json"], [], {})
    for action in (registry.get, registry.restore, registry.delete):
        with pytest.raises(NotFoundError, match="'a' was purged"):
            action("a")
    assert registry.publish(A, "a") == 3 and "a" in registry.names()
    assert [(version.version, version.aliases) for version in registry.history("a")] == [(3, ())]
    assert_same(rows(Registry(place.location), "a"), A)


def test_a_whole_namespace_is_erased_and_no_other(place):
    root = Registry(place.location)
    acme, others = root.namespace("acme"), [root, root.namespace("acme2")]
    for name in ("a", "猫", "hidden"):
        publish_secret(acme, name)
    acme.delete("hidden")
    for registry in (acme, *others):
        registry.publish(B, "same")
    assert [acme.purge_all(), acme.purge_all()] == [{"a": [1], "hidden": [1], "same": [1], "猫": [1]}, {}]
    assert traces(place.everything()) == [] and (acme.names(), acme.verify()) == ([], {})
    assert_same([rows(registry, "same") for registry in others], [B, B])


def test_a_file_that_two_versions_share_stays_for_the_other(registry):
    assert [registry.publish(rows_, "a") for rows_ in (A, B, A)] == [1, 2, 3]
    registry.purge("a@1")
    assert_same(rows(Registry(registry.location, cache_bytes=0), "a@3"), A)


def test_only_a_number_or_a_whole_name_can_be_purged(registry):
    publish_secret(registry)
    for reference, message in {
        "a@prod": "Purge a number",
        "a@latest": "Purge a number",
        "a@": "not a valid reference",
        "a@0": "no version 0",
        "a@2": "no version 2",
        "b": "not in the registry",
    }.items():
        with pytest.raises(TILoaderError, match=message):
            registry.purge(reference)
    assert_same(rows(registry, "a@prod"), A)


def entry_of(pipe, prompt):
    """A weak reference to what the pipeline holds in memory for a reference."""
    return weakref.ref(
        Vocabulary.of(pipe.tokenizer).resolve(prompt, [], words_of(pipe.tokenizer), {})[0].entry.embedding
    )


def is_in_memory(secret):
    """Whether any container of this process has bytes that hold the secret, other than moto's own storage."""
    gc.collect()
    every = gc.get_objects()
    storage = {id(key._value_buffer._file) for key in every if type(key) is FakeKey}
    held = gc.get_referents(*(container for container in every if id(container) not in storage))
    return any(type(value) is bytes and len(value) > len(secret) and secret in value for value in held)


def test_a_purge_empties_every_cache_of_its_own_process(registry, pipe, tmp_path):
    own, other = A + 0.123, Registry(registry.location, cache_dir=tmp_path / "other")
    registry.publish(own, "a")
    pipe.use_textual_inversion_registry(other)
    assert_reads(pipe, "<a>", own)
    loaded = entry_of(pipe, "<a>")
    assert is_in_memory(raw(own)) and loaded()
    registry.purge("a")
    assert raw(own) not in bytes_in(tmp_path / "other") and loaded() is None
    assert not is_in_memory(raw(own))
    with pytest.raises(NotFoundError, match="was purged"):
        encode(pipe, "<a>")


@pytest.mark.parametrize("is_idle", [False, True])
def test_a_running_worker_stops_serving_and_forgets(is_idle, registry, pipe, tmp_path):
    publish_secret(registry.namespace("acme"))
    worker = Registry(registry.location, refresh_seconds=0.5, cache_dir=tmp_path / "worker")
    tenant = pipe.with_textual_inversions(registry=worker.namespace("acme"))
    assert_reads(tenant, "<a@1>", A)
    loaded = entry_of(tenant, "<a@1>")
    assert traces(bytes_in(tmp_path / "worker")) == (SECRETS if worker.location.startswith("s3:") else [])
    elsewhere(Registry(registry.location).namespace("acme").purge_all)
    if is_idle:
        eventually(lambda: loaded() is None and not list((tmp_path / "worker").glob("objects/*")))
    time.sleep(0.5)
    with pytest.raises(NotFoundError, match="was purged"):
        encode(tenant, "<a@1>")
    assert loaded() is None and traces(bytes_in(tmp_path / "worker")) == []


def test_an_idle_worker_forgets_what_it_may_no_longer_read(s3, pipe):
    publish_secret(Registry(s3.uri))
    pipe.use_textual_inversion_registry(Registry(s3.uri, refresh_seconds=0))
    loaded = entry_of(pipe, "<a>")
    assert loaded()
    s3.proxy.fault = lambda _: s3_error(403, "AccessDenied")
    eventually(lambda: loaded() is None)


def test_a_worker_clears_what_an_earlier_process_left_on_disk(s3, tmp_path):
    publish_secret(registry := Registry(s3.uri))
    registry.publish(B, "b")
    elsewhere(lambda: Registry(s3.uri, cache_dir=tmp_path).get("a"))
    (tmp_path / "objects" / ("0" * 64)).write_bytes(raw(A))  # As format 1 cached a file.
    registry.purge("a")
    assert traces(bytes_in(tmp_path)) == SECRETS
    (worker := Registry(s3.uri, refresh_seconds=0, cache_dir=tmp_path)).get("b")
    eventually(lambda: len(list((tmp_path / "objects").iterdir())) == 2)
    assert traces(bytes_in(tmp_path)) == []
    assert_same(rows(worker, "b"), B)


def test_a_name_whose_newest_version_was_just_purged_gives_the_one_before(registry):
    registry.publish(B, "a")
    publish_secret(registry)
    assert registry.resolve("a").version == 2
    elsewhere(lambda: Registry(registry.location).purge("a@2"))
    assert_same(rows(registry, "a"), B)


def test_object_lock_allows_a_publish_and_makes_a_purge_say_what_remains(minio):
    bucket = Bucket(minio.endpoint, minio.proxy, ObjectLockEnabledForBucket=True)
    rule = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}}
    bucket.client.put_object_lock_configuration(Bucket=bucket.name, ObjectLockConfiguration=rule)
    minio.proxy.fault = lambda r: s3_error(400, "InvalidRequest") if r.body and "Content-MD5" not in r.headers else None
    publish_secret(registry := Registry(bucket.uri))
    with pytest.raises(TILoaderError, match=r"(?s)not complete.*blobs/a.d/0-.*names/a.json \(version .*WORM"):
        registry.purge("a")
    with pytest.raises(NotFoundError, match="was purged"):
        registry.get("a")
    assert registry.verify() == {}


@pytest.mark.parametrize("forbidden", ["DELETE", "?versions"])
def test_a_policy_that_forbids_erasure_is_named_and_the_purge_can_be_finished(forbidden, minio):
    minio.keep_versions()
    publish_secret(registry := Registry(minio.uri))
    minio.proxy.fault = lambda r: s3_error(403, "AccessDenied") if forbidden in r.command + r.path else None
    with pytest.raises(AccessError, match=r"(?s)remain:.*blobs/a.d/.*names/a.json.*s3:\w+Version"):
        registry.purge("a")
    minio.proxy.fault = lambda _: None
    assert registry.purge("a") == [] and traces(minio.everything()) == []


def test_a_store_that_cannot_list_versions_is_purged_too(minio):
    publish_secret(registry := Registry(minio.uri))
    minio.proxy.fault = lambda request: s3_error(501, "NotImplemented") if "?versions" in request.path else None
    assert registry.purge("a") == [1] and traces(minio.everything()) == []


@pytest.mark.parametrize("is_restored", [True, False], ids=["restored", "removed"])
def test_files_that_are_newer_than_their_record_are_erased_too(is_restored, place):
    for whole in (False, True):
        (acme := Registry(place.location).namespace(f"n{whole:d}")).publish(B, "a")
        backup = place.read(key := f"namespaces/n{whole:d}/names/a.json")
        for _ in range(3):
            acme.purge("a")
        publish_secret(acme)
        place.write(key, backup if is_restored else None)
        acme.purge_all() if whole else acme.purge("a")
        assert traces(place.everything()) == [] and acme.verify() == {}


def test_a_place_with_no_registry_cannot_be_purged_but_an_empty_namespace_can(registry):
    empty = registry.namespace("empty")
    with pytest.raises(NotFoundError, match="There is no registry at"):
        empty.purge_all()
    for other in (registry.namespace("acme"), registry):  # A registry may well have nothing in its root.
        other.publish(A, "a")
        assert empty.purge_all() == empty.verify() == {}


def test_names_that_keep_failing_shield_no_other_from_an_idle_worker(s3, monkeypatch):
    monkeypatch.setattr("ti_loader.registry.record_cache.MIN_ROUND_SECONDS", 0.2)
    monkeypatch.setattr("ti_loader.registry.record_cache.NAMES_PER_ROUND", 2)
    (registry := Registry(s3.uri)).publish({"bad1": B, "bad2": B})
    publish_secret(registry)
    worker = Registry(s3.uri, refresh_seconds=0, cache_bytes=0)
    worker.get("bad1"), worker.get("bad2")
    s3.proxy.fault = lambda request: s3_error(500, "InternalError") if "/names/bad" in request.path else None
    held = worker.download(worker.resolve("a"))
    elsewhere(lambda: registry.purge("a"))
    eventually(lambda: sys.getrefcount(held) == 2, 5)  # This name, and the argument.
