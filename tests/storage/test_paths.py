"""A local path that the operating system cannot take gives a clear error, and nothing is written."""

import pytest

from tests.formats.samples import A
from ti_loader import Embedding, Registry, TILoaderError, read_embeddings

IMPOSSIBLE = {
    "a long name": ("x" * 300 + ".safetensors", "too long"),
    "a long name in a new folder": ("new/" + "x" * 300 + ".safetensors", "too long"),
    "a long folder": ("x" * 300 + "/a.safetensors", "too long"),
    "a name that is long in bytes": ("猫" * 100 + ".safetensors", "too long"),
    "a long path": ("folder/" * 700 + "a.safetensors", "too long"),
    "half a character": ("\ud800.safetensors", "not valid Unicode"),
}
USES = {
    "save": lambda path, _: Embedding("<a>", A).save(path),
    "read": lambda path, _: read_embeddings(path),
    "publish from": lambda path, registry: registry.publish(path),
    "publish to": lambda path, _: Registry(path).publish(A, "a"),
    "get from": lambda path, _: Registry(path).get("a"),
    "sync": lambda path, registry: registry.sync(path),
}


@pytest.fixture
def registry(tmp_path):
    (registry := Registry(tmp_path / "registry")).publish(A, "a")
    return registry


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", IMPOSSIBLE)
def test_an_impossible_path_is_refused(kind, use, registry, tmp_path):
    name, reason = IMPOSSIBLE[kind]
    before = set(tmp_path.rglob("*"))
    with pytest.raises(TILoaderError, match=reason):
        USES[use](tmp_path / name, registry)
    assert set(tmp_path.rglob("*")) == before


def test_the_longest_possible_name_works(tmp_path):
    path = Embedding("<a>", A).save(tmp_path / ".safetensors".rjust(255, "x"))
    assert read_embeddings(path) == [Embedding("<a>", A)]


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Embedding("<a>", A).save("~draft.safetensors")
    assert read_embeddings("~draft.safetensors") == [Embedding("<a>", A)]
    assert (tmp_path / "~draft.safetensors").is_file()


@pytest.mark.parametrize("name", ["ledger.json", "leftover.part"])
def test_a_sync_names_what_it_cannot_use_in_its_hidden_folder(name, registry, tmp_path):
    (tmp_path / "mirror" / ".ti_loader" / name).mkdir(parents=True)
    with pytest.raises(TILoaderError, match=f"Cannot .*{name}"):
        registry.sync(tmp_path / "mirror")
    assert not list((tmp_path / "mirror").glob("*.safetensors"))
