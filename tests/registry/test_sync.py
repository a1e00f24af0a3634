import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import pytest
import safetensors.torch

from tests.formats.samples import A, B
from tests.registry.helpers import Place, bytes_in, killed_at, raw
from tests.support.files import a1111, write
from tests.support.oracle import assert_same
from tests.support.servers import s3_error
from ti_loader import Registry, TILoaderError
from ti_loader.registry import SyncReport


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "embeddings"


def mirrored(folder):
    """Each file's one tensor by its stem, which is how A1111 and ComfyUI read such a folder."""
    found = {path.stem: safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")}
    return {stem: tensor for stem, tensors in found.items() for (tensor,) in [tensors.values()]}


def test_files_have_the_names_that_users_type(registry, folder, tmp_path):
    registry.publish([write(tmp_path / name, a1111(A)) for name in ("EasyNegative.pt", "Cat Toy.pt")])
    registry.publish(B, "easynegative")
    registry.publish(B, "<Bad-Hands>")
    registry.publish(A, "猫")
    assert registry.sync(folder).written == ["bad-hands", "cat-toy", "easynegative", "猫"]
    assert_same(mirrored(folder), {"EasyNegative": B, "cat-toy": A, "Bad-Hands": B, "猫": A})


def test_changes_deletions_and_purges_are_taken_along(registry, folder):
    registry.publish(dict.fromkeys(["same", "newer", "deleted", "purged", "undone", "lost"], A))
    registry.publish(2 * B, "undone")
    registry.sync(folder)
    registry.publish({"newer": B, "added": B})
    registry.delete("deleted")
    registry.purge("purged")
    registry.purge("undone@2")
    (folder / "lost.safetensors").unlink()
    written = ["added", "lost", "newer", "undone"]
    assert registry.sync(folder) == SyncReport(written, ["deleted", "purged"], ["same"], {})
    assert_same(mirrored(folder), {"same": A, "newer": B, "added": B, "undone": A, "lost": A})
    assert raw(2 * B) not in bytes_in(folder)
    registry.restore("deleted")
    assert registry.sync(folder).written == ["deleted"]


def test_an_alias_is_mirrored_and_names_without_it_are_left_out(registry, folder):
    registry.publish({"a": A, "b": A})
    registry.set_alias("a", "prod", 1)
    registry.publish(B, "a")
    for alias, wanted in ((None, {"a": B, "b": A}), ("Prod", {"a": A}), ("latest", {"a": B, "b": A})):
        registry.sync(folder, alias)
        assert_same(mirrored(folder), wanted)
    with pytest.raises(ValueError, match="cannot be an alias"):
        registry.sync(folder, "1")


def test_the_users_files_are_never_touched(registry, folder):
    registry.publish(dict.fromkeys(["taken", "edited", "copied"], A))
    theirs = {"taken.safetensors": b"mine", "notes.txt": b"mine", "copied.safetensors": None}
    theirs["copied.safetensors"] = registry.download(registry.resolve("copied"))
    for name, data in theirs.items():
        write(folder / name, data)
    with pytest.warns(UserWarning, match="taken.safetensors was not written by a sync"):
        assert list(registry.sync(folder).skipped) == ["taken"]
    theirs["edited.safetensors"] = write(folder / "edited.safetensors", b"mine now").read_bytes()
    with pytest.warns(UserWarning, match="Skipped 2 name"):
        registry.sync(folder)
    for name in registry.names():
        registry.delete(name)
    assert registry.sync(folder) == SyncReport([], [], [], {})
    assert {path.name: path.read_bytes() for path in folder.glob("*.*") if path.is_file()} == theirs
    registry.restore("taken")
    assert registry.sync(folder, force=True).written == ["taken"]


def test_a_root_and_a_namespace_share_a_folder(registry, folder):
    registry.publish(A, "shared")
    (acme := registry.namespace("acme")).publish(B, "own")
    assert [own.sync(folder).written for own in (acme, registry, acme)] == [["own"], ["shared"], []]
    acme.purge_all()
    assert acme.sync(folder).removed == ["own"] and list(mirrored(folder)) == ["shared"]


def test_a_registry_that_has_vanished_removes_nothing(folder, tmp_path):
    (registry := Registry(tmp_path / "mounted")).publish(A, "a")
    registry.sync(folder)
    (tmp_path / "mounted").rename(tmp_path / "away")
    with pytest.raises(FileNotFoundError, match="There is no registry"):
        registry.sync(folder)
    assert list(mirrored(folder)) == ["a"]


def test_a_damaged_name_is_skipped_and_keeps_its_file(folder, tmp_path):
    (registry := Registry(tmp_path / "registry")).publish({"a": A, "b": A, "c": A})
    registry.sync(folder)
    registry.publish({"b": B, "c": B})
    (tmp_path / "registry" / "names" / "a.json").write_text("{")
    for path in (tmp_path / "registry" / "blobs" / "b.d").iterdir():
        path.write_bytes(b"rot")
    with pytest.warns(UserWarning, match="(?s)'a' is damaged.*b@2 is corrupted"):
        assert registry.sync(folder).written == ["c"]
    assert_same(mirrored(folder), {"a": A, "b": A, "c": B})
    next(folder.glob(".ti_loader/*.json")).write_text("[")
    with pytest.raises(TILoaderError, match=r"is damaged.*sync with force"):
        registry.sync(folder)


def test_a_purged_file_goes_even_if_its_successor_cannot_be_fetched(s3, folder):
    (registry := Registry(s3.uri)).publish(A, "a")
    registry.sync(folder)
    registry.purge("a")
    registry.publish(B, "a")
    s3.proxy.fault = lambda request: s3_error(503, "SlowDown") if "/blobs/" in request.path else None
    with pytest.raises(ConnectionError):
        registry.sync(folder)
    assert mirrored(folder) == {}
    s3.proxy.fault = lambda _: None
    assert registry.sync(folder).written == ["a"]


def test_a_sync_that_is_killed_at_each_step_still_owns_its_files(tmp_path):
    for step in itertools.count(1):
        registry, folder = Registry(tmp_path / f"registry-{step}"), tmp_path / f"folder-{step}"
        registry.publish(A, "a")
        registry.sync(folder)
        registry.publish({"a": B, "b": B})
        was_killed = killed_at(step, Place(None, None), lambda own=registry, folder=folder: own.sync(folder))
        assert any(mirrored(folder)["a"].equal(rows) for rows in (A, B))
        registry.purge("a")
        registry.purge("b")
        registry.sync(folder)
        assert raw(A) not in bytes_in(folder) and raw(B) not in bytes_in(folder)
        if not was_killed:
            assert step > 6
            break


def test_unchanged_names_cost_only_their_listing(minio, folder):
    Registry(minio.uri).publish(A, "a")
    Registry(minio.uri).purge("a")
    record = minio.client.get_object(Bucket=minio.name, Key="names/a.json")["Body"].read()
    with ThreadPoolExecutor(4) as pool:  # Purged names make the listing long, and are quick to make.
        list(pool.map(lambda i: minio.put(f"names/n{i}.json", record.replace(b'"a"', b'"n%d"' % i)), range(1000)))
    Registry(minio.uri).publish({f"e{i}": A for i in range(20)})
    Registry(minio.uri).sync(folder)
    for changes in (0, 1):
        minio.proxy.requests.clear()
        assert len(Registry(minio.uri).sync(folder).unchanged) == 20 - changes
        assert len(minio.proxy.requests) == 2 + 2 * changes
        Registry(minio.uri).publish(B, "e0")


@pytest.mark.parametrize("is_new", [True, False])
def test_a_file_that_the_user_saves_during_a_sync_is_kept(is_new, s3, folder):
    (registry := Registry(s3.uri)).publish(A, "a")
    if not is_new:
        registry.sync(folder)
        registry.publish(B, "a")
    s3.proxy.fault = lambda request: "/blobs/" in request.path and write(folder / "a.safetensors", b"mine") and None
    with pytest.warns(UserWarning, match="not written by a sync"):
        assert list(registry.sync(folder).skipped) == ["a"]
    registry.purge("a")
    registry.sync(folder)
    assert (folder / "a.safetensors").read_bytes() == b"mine"


def test_the_users_links_are_kept(folder, tmp_path):
    (registry := Registry(tmp_path / "registry")).publish(A, "moved")
    registry.sync(folder)
    (folder / "moved.safetensors").symlink_to((folder / "moved.safetensors").rename(tmp_path / "elsewhere"))
    (folder / "dangling.safetensors").symlink_to(tmp_path / "not mounted")
    registry.publish({"moved": B, "dangling": B})
    with pytest.warns(UserWarning, match="not written by a sync"):
        assert list(registry.sync(folder).skipped) == ["dangling", "moved"]
    assert [path.is_symlink() for path in folder.glob("*.safetensors")] == [True, True]


def test_the_same_bucket_on_another_endpoint_is_another_registry(minio, moto_endpoint, folder, monkeypatch):
    Registry(minio.uri).publish(A, "a")
    Registry(minio.uri).sync(folder)
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_endpoint)
    boto3.Session().client("s3").create_bucket(Bucket=minio.name)
    Registry(minio.uri).publish(B, "b")
    assert Registry(minio.uri).sync(folder) == SyncReport(["b"], [], [], {})
    assert_same(mirrored(folder), {"a": A, "b": B})


def test_another_address_of_the_same_store_costs_only_the_listing(minio, folder, monkeypatch):
    with monkeypatch.context() as direct:
        direct.setenv("AWS_ENDPOINT_URL", minio.endpoint)
        Registry(minio.uri).publish(A, "a")
        Registry(minio.uri).sync(folder)
    assert Registry(minio.uri).sync(folder).unchanged == ["a"] and len(minio.proxy.requests) == 1
    Registry(minio.uri).purge("a")
    assert Registry(minio.uri).sync(folder).removed == ["a"]


def test_what_changed_after_a_move_is_reported_and_force_takes_it_over(folder, tmp_path):
    Registry(tmp_path / "old").publish(dict.fromkeys(["deleted", "newer", "purged", "same"], A))
    Registry(tmp_path / "old").sync(folder)
    registry = Registry((tmp_path / "old").rename(tmp_path / "new"))
    registry.delete("deleted")
    registry.publish(B, "newer")
    registry.purge("purged")
    for _ in range(2):
        with pytest.warns(UserWarning, match="Skipped 3"):
            skipped = registry.sync(folder).skipped
        assert all("by a sync of another registry" in why for why in skipped.values()) and len(mirrored(folder)) == 4
    assert registry.sync(folder, force=True) == SyncReport(["newer"], ["deleted", "purged"], ["same"], {})
    assert_same(mirrored(folder), {"newer": B, "same": A})


def test_a_namespaces_purged_name_leaves_the_roots_file_alone(folder, tmp_path):
    (root := Registry(tmp_path / "registry")).publish(A, "a")
    (acme := root.namespace("acme")).publish(B, "a")
    root.sync(folder)
    with pytest.warns(UserWarning, match="by a sync of another registry or namespace"):
        acme.sync(folder)
    acme.purge_all()
    assert acme.sync(folder, force=True) == SyncReport([], [], [], {})
    assert_same(mirrored(folder), {"a": A})


@pytest.mark.parametrize("place", ["s3://x/y", Path("s3://x/y"), "hf://x/y", "a\0", 7])
def test_only_a_local_folder_takes_a_mirror_or_a_cache(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (registry := Registry("registry")).publish(A, "a")
    for action in (registry.sync, lambda place: Registry("s3://b", cache_dir=place)):
        with pytest.raises(ValueError, match="not a path on this machine"):
            action(place)
    assert os.listdir() == ["registry"]
