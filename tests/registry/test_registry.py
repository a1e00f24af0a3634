import doctest
import hashlib
import io
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.formats.samples import REFUSED, A, B
from tests.registry.helpers import rows
from tests.support.files import a1111, safe_bytes, write
from tests.support.models import pair
from tests.support.oracle import assert_reads, assert_same
from ti_loader import Embedding, Registry, TILoaderError
from ti_loader.errors import BadValueError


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
    assert registry.publish(B, "猫") == 2 and registry.names() == ["猫"]


def test_a_deleted_name_takes_no_version_until_it_is_restored_or_purged(registry, tmp_path):
    registry.set_alias("portrait", "prod", registry.publish(A, "portrait"))
    registry.delete("portrait")
    for rows_ in (A, B):
        with pytest.raises(ValueError, match=r"was deleted.*--undo portrait.*purge portrait"):
            registry.publish(rows_, "portrait")
    for name in ("portrait", "other"):
        write(tmp_path / "files" / f"{name}.pt", a1111(B))
    with pytest.warns(UserWarning, match="'portrait' was deleted"):
        assert registry.publish(tmp_path / "files").published == {"other": 1}
    assert registry.names(deleted=True) == ["portrait"] and len(registry.history("portrait")) == 1
    registry.purge("portrait")
    assert registry.publish(B, "portrait") == 2
    with pytest.raises(FileNotFoundError, match="no alias 'prod'"):
        registry.get("portrait@prod")


def test_the_log_tells_what_was_prod_and_when(registry):
    start = datetime.now(UTC).replace(microsecond=0)
    registry.publish(A, "a", description="first")
    registry.publish(B, "a", description="second", note="retrained")
    registry.publish(B, "a", note="changes nothing")
    for version, note in ((2, None), (2, "changes nothing"), (1, "rollback")):
        registry.set_alias("a", "prod", version, note=note)
    registry.delete("a", note="unpaid")
    registry.restore("a", note="paid")
    log = Registry(registry.location).log("A")
    assert [(event.action, event.version, event.alias, event.note) for event in log] == [
        ("publish", 1, None, "first"),
        ("publish", 2, None, "retrained"),
        ("alias", 2, "prod", None),
        ("alias", 1, "prod", "rollback"),
        ("delete", None, None, "unpaid"),
        ("restore", None, None, "paid"),
    ]
    times = [start, *(datetime.fromisoformat(event.time) for event in log), datetime.now(UTC)]
    assert times == sorted(times)
    with pytest.raises(ValueError, match="A note is text of at most 2000"):
        registry.delete("a", note="x" * 2001)
    assert registry.log("a") == log


@pytest.mark.parametrize("name", [None, "mine"])
def test_a_files_own_triggers_and_metadata_are_kept(name, pipe, tmp_path):
    registry, facts = Registry(tmp_path / "registry"), {"base_model": "sd15", "steps": "900"}
    registry.publish(write(tmp_path / "EasyNegative.safetensors", {"emb_params": A}, facts), name)
    registry.publish(write(tmp_path / "cog.pti", {"text_encoders_0": B}))
    version = registry.resolve(name := name or "easynegative")
    assert (version.triggers, version.metadata) == (("EasyNegative",), facts)
    assert registry.get(name).metadata == facts and registry.publish(registry.get(name)) == 1
    pulled = write(tmp_path / "pulled.safetensors", registry.download(registry.resolve("cog")))
    pipe.load_textual_inversion_embeddings([registry.get(name), pulled])
    assert_reads(pipe, f"EasyNegative <{name}> <cog> <s1><s0>", A, A, B, B[1:], B[:1])


class Stream(io.RawIOBase):
    """An upload that can be read only once."""

    def __init__(self, data):
        self.readinto = io.BytesIO(data).readinto


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, io.BytesIO, Stream])
def test_an_uploads_own_triggers_are_kept(kind, tmp_path):
    registry, path = Registry(tmp_path / "registry"), write(tmp_path / "EasyNegative.safetensors", {"emb_params": A})
    registry.publish(kind(safe_bytes({"<cat-toy>": B})), "own")
    registry.publish(kind(path.read_bytes()), "none")
    with path.open("rb") as file:
        registry.publish(file, "file")
    assert [registry.resolve(name).triggers for name in ("own", "none", "file")] == [
        ("<cat-toy>",),
        (),
        ("EasyNegative",),
    ]
    assert_same([rows(registry, name) for name in ("own", "none", "file")], [B, A, A])


def test_the_same_vectors_for_another_encoder_are_a_new_version(tmp_path):
    registry, parts = Registry(tmp_path), ["clip_l", "t5", "t5", "clip_l"]
    assert [registry.publish(Embedding("<a>", {part: A})) for part in parts] == [1, 2, 2, 3]
    assert registry.get("a@2").encoders == ("t5",)


@pytest.mark.parametrize(
    "text",
    [{"metadata": {"s": "\udc80"}}, {"metadata": {"\udc80": "s"}}, {"alias": "\udc80"}, {"row_triggers": "ab\udc80"}],
)
def test_half_a_character_is_refused_before_anything_is_published(text, tmp_path):
    with pytest.raises(BadValueError, match="not valid Unicode"):
        Registry(tmp_path).publish([Embedding("<good>", B), Embedding("<bad>", A, **text)])
    assert not list(tmp_path.iterdir())


def test_a_source_with_triggers_is_not_the_same_as_its_bare_vectors(tmp_path):
    registry, files = Registry(tmp_path / "registry"), [write(tmp_path / f"{n}.pt", a1111(A)) for n in ("Own", "tmp7")]
    assert [registry.publish(source, "a") for source in (A, *files, A)] == [1, 2, 2, 2]


@pytest.fixture
def format_1(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1" / "registry", tmp_path / "registry")


def test_the_example_of_log_runs_on_a_format_1_alias(format_1):
    (example,) = doctest.DocTestParser().get_examples(Registry.log.__doc__.replace("cat-toy", "toy"))
    assert eval(example.source, {"registry": Registry(format_1)}) == 1


def test_one_more_field_in_a_format_1_record_is_no_damage(format_1):
    wanted, fields = (
        rows(Registry(format_1), "toy@1"),
        json.loads((path := format_1 / "names" / "toy.json").read_text()),
    )
    fields["owner"] = fields["versions"][0]["owner"] = "art"
    path.write_text(json.dumps(fields))
    assert_same(rows(Registry(format_1), "toy@1"), wanted)
    assert Registry(format_1).publish(B, "toy") == 3
    fields = json.loads(path.read_text())
    assert fields["owner"] == fields["versions"][0]["owner"] == "art"


def test_fields_of_a_later_release_are_kept(tmp_path):
    Registry(tmp_path).publish(A, "a")
    fields = json.loads((path := tmp_path / "names" / "a.json").read_text())
    for part in (fields, fields["versions"][0], fields["log"][0]):
        part["owner"] = {"team": ["art", None]}
    path.write_text(json.dumps(fields))
    registry = Registry(tmp_path)
    assert_same(rows(registry, "a"), A)
    registry.set_alias("a", "prod", registry.publish(B, "a"))
    registry.purge("a@2")
    fields = json.loads(path.read_text())
    assert [part["owner"] for part in (fields, fields["versions"][0], fields["log"][0])] == [
        {"team": ["art", None]}
    ] * 3


@pytest.mark.parametrize("change", [{"digest": "../../x"}, {"version": 7}, {"shapes": 5}, {"purges": "../x"}])
def test_a_damaged_record_is_named(change, tmp_path):
    Registry(tmp_path).publish(A, "a")
    fields = json.loads((path := tmp_path / "names" / "a.json").read_text())
    fields["versions"][0] |= change
    path.write_text(json.dumps(fields))
    with pytest.raises(TILoaderError, match="record of 'a' is damaged"):
        Registry(tmp_path).get("a")
    assert len(Registry(tmp_path).verify()) == 1


def test_verify_refuses_a_place_with_no_registry(registry):
    with pytest.raises(FileNotFoundError, match="There is no registry at"):
        registry.verify()
    registry.publish(A, "a")
    assert registry.namespace("new").verify() == {}


def test_a_name_that_is_too_long_once_encoded_is_told_so(tmp_path):
    assert Registry(tmp_path).publish(A, "猫" * 22) == 1
    with pytest.raises(ValueError, match="takes 207 characters once percent-encoded, and the limit is 200"):
        Registry(tmp_path).publish(A, "猫" * 23)


@pytest.mark.parametrize(
    "option", [{"timeout_seconds": 0}, {"timeout_seconds": None}, {"refresh_seconds": -1}, {"patience_seconds": "1"}]
)
def test_a_bad_time_is_refused(option, tmp_path):
    with pytest.raises(ValueError, match=f"{next(iter(option))} is"):
        Registry(tmp_path, **option)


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
    embedding = Embedding("a", A, metadata=dict.fromkeys("abcdefgh", 1))
    Registry(tmp_path).publish(embedding)
    (blob,) = (tmp_path / "blobs").glob("*/*")
    blob.write_bytes(blob.read_bytes()[:-1] + b"\0")
    with pytest.raises(TILoaderError, match="a@1 is corrupted"):
        Registry(tmp_path).get("a")
    assert list(Registry(tmp_path).verify()) == ["a@1"]
    assert Registry(tmp_path).publish(embedding) == 1 and Registry(tmp_path).verify() == {}


def test_a_newer_record_is_refused_and_left_alone(tmp_path):
    Registry(tmp_path).publish(A, "a")
    path = tmp_path / "names" / "a.json"
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format": 3}))
    for action in (lambda: Registry(tmp_path).get("a"), lambda: Registry(tmp_path).publish(B, "a")):
        with pytest.raises(TILoaderError, match=r"format version 3.*Upgrade"):
            action()
    assert path.read_text() == newer
