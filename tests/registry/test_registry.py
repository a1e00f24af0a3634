import hashlib
import json
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.formats.samples import REFUSED, A, B
from tests.support.files import a1111, write
from tests.support.models import pair, vectors
from tests.support.oracle import assert_same
from tests.support.servers import Reply, s3_error
from ti_loader import Embedding, Registry, TILoaderError


@pytest.fixture(params=["folder", "s3"])
def registry(request, tmp_path):
    return Registry(tmp_path / "registry" if request.param == "folder" else f"{request.getfixturevalue('s3').uri}/a b")


def rows(registry, reference):
    return registry.get(reference).vectors[0]


def test_versions_aliases_and_rollback(registry, tmp_path):
    path = write(tmp_path / "Cat Toy.pt", a1111(A))
    assert [registry.publish(path, description="première"), registry.publish(path)] == [1, 1]
    assert [registry.publish(B, "<CAT-TOY>"), registry.publish(A, "cat-toy")] == [2, 3]
    for version, wanted in ((2, B), (1, A)):
        registry.set_alias("cat-toy", "Prod", version)
        assert_same(rows(registry, "Cat-Toy@prod"), wanted)
    fresh = Registry(registry.location)
    assert_same([rows(fresh, "cat-toy@2"), rows(fresh, "cat-toy")], [B, A])
    first = fresh.history("cat-toy")[0]
    assert (first.origin, first.description, first.aliases) == (str(path), "première", ("prod",))
    assert first.shapes == ((3, 32),) and first.digest == hashlib.sha256(fresh.download(first)).hexdigest()
    assert fresh.names() == ["cat-toy"] and fresh.verify() == {}


def test_a_deletion_can_be_undone_and_numbers_are_never_reused(registry):
    registry.publish(pair(2), "猫")
    registry.delete("猫")
    assert (registry.names(), registry.names(deleted=True)) == ([], ["猫"])
    with pytest.raises(TILoaderError, match="was deleted"):
        registry.get("猫@1")
    registry.restore("猫")
    assert_same(registry.get("猫").vectors, pair(2))
    registry.delete("猫")
    assert registry.publish(B, "猫") == 2 and registry.names() == ["猫"]
    assert_same(registry.get("猫@1").vectors, pair(2))


def test_a_folder_is_published_in_one_call(registry, tmp_path):
    for name, contents in {"one.pt": a1111(A), "x/2.bin": {"<Two>": B}, "bad.pt": REFUSED["html"][0]}.items():
        write(tmp_path / "files" / name, contents)
    with pytest.warns(UserWarning, match="bad.pt"):
        report = registry.publish(tmp_path / "files")
    assert report.published == {"one": 1, "two": 1} and len(report.skipped) == 1


@pytest.mark.parametrize("name", ["a/b", "a\\b", "a@b", "..", "a..b", "", ".x", "x" * 201, 5])
def test_a_bad_name_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="not a valid name"):
        Registry(tmp_path).publish(A, name)
    assert not list(tmp_path.iterdir())


def test_what_is_unknown_says_what_there_is(registry):
    registry.publish(A, "watercolor")
    for action, message in [
        (lambda: registry.get("watercolour"), "Did you mean 'watercolor'"),
        (lambda: registry.get("watercolor@2"), "no version 2.*versions 1 to 1"),
        (lambda: registry.get("watercolor@prod"), "no alias 'prod'"),
        (lambda: registry.set_alias("watercolor", "prod", 2), "no version 2"),
        (lambda: registry.set_alias("watercolor", "7", 1), "cannot be an alias"),
        (lambda: registry.set_alias("other", "prod", 1), "not in the registry"),
        (lambda: registry.delete("other"), "not in the registry"),
        (lambda: registry.publish(A * float("nan"), "other"), "NaN"),
    ]:
        with pytest.raises(TILoaderError, match=message):
            action()
    assert registry.names() == ["watercolor"]


def test_the_default_is_a_folder_or_the_variable(monkeypatch, tmp_path):
    Registry().publish(Embedding("<a>", A))
    assert Registry().names() == ["a"]
    monkeypatch.setenv("TI_LOADER_REGISTRY", str(tmp_path))
    assert (Registry().location, Registry().names()) == (str(tmp_path), [])


def test_a_corrupted_blob_is_refused_and_publishing_again_repairs_it(tmp_path):
    Registry(tmp_path).publish(A, "a")
    (blob,) = (tmp_path / "blobs" / "sha256").iterdir()
    blob.write_bytes(blob.read_bytes()[:-1] + b"\0")
    with pytest.raises(TILoaderError, match="a@1 is corrupted"):
        Registry(tmp_path).get("a")
    assert list(Registry(tmp_path).verify()) == ["a@1"]
    assert Registry(tmp_path).publish(A, "a") == 1 and Registry(tmp_path).verify() == {}


def test_a_newer_record_is_refused_and_left_alone(tmp_path):
    Registry(tmp_path).publish(A, "a")
    path = tmp_path / "names" / "a.json"
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format": 2}))
    for action in (lambda: Registry(tmp_path).get("a"), lambda: Registry(tmp_path).publish(B, "a")):
        with pytest.raises(TILoaderError, match=r"format version 2.*Upgrade"):
            action()
    assert path.read_text() == newer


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
    with warnings.catch_warnings(action="error"):
        assert_same(rows(second, "a@1"), A)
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
