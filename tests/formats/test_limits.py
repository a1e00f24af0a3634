import io
import json
import os
import struct
import tracemalloc
import zipfile
import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.fuzz import SEEDS, check
from tests.formats.samples import READABLE, A, Calls, huge_lora
from tests.support.files import safe_bytes, torch_bytes, write
from tests.support.oracle import assert_same
from ti_loader import TILoaderError, read_embeddings
from ti_loader.formats import layouts


def png(*chunks):
    framed = (struct.pack(">I", len(body) - 4) + body + zlib.crc32(body).to_bytes(4) for body in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def zip_bomb():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("a/data.pkl", bytes(70 << 20))
    return buffer.getvalue()


def nested(depth, width):
    value = ()
    for _ in range(depth):
        value = (value,) * width
    return torch_bytes({"<a>": A, "more": value})


def header(side):
    return b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)


TOO_MUCH = {
    "unpacked size is 73": zip_bomb,
    "unpacked size is over": lambda: png(header(1), b"zTXtsd-ti-embedding\0\0" + zlib.compress(bytes(99 << 20), 1)),
    "pixels number": lambda: png(header(9000), b"IDAT"),
    "nesting": lambda: nested(100, 1),
    "objects number": lambda: nested(30, 2),
    "header's size": lambda: struct.pack("<Q", 1 << 30) + b"{",
    "limit is 1024 vectors": lambda: safe_bytes({"<a>": torch.zeros(1025, 2)}),
    "values number": lambda: torch_bytes({"<a>": torch.zeros(1).expand(1 << 20, 1 << 20)}),
    "makes its own storage": lambda: torch_bytes({"<a>": Calls(torch.UntypedStorage, 8)}),
    "tensors number": lambda: safe_bytes({f"<{i}>": A[0] for i in range(4097)}),
}


def assert_refused_within(source, match, memory):
    tracemalloc.start()
    try:
        with pytest.raises(TILoaderError, match=match):
            read_embeddings(source)
        assert tracemalloc.get_traced_memory()[1] < memory
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("what", TOO_MUCH)
def test_a_file_past_a_limit_is_refused_in_little_memory(what, tmp_path):
    assert_refused_within(write(tmp_path / "much.pt", TOO_MUCH[what]()), what, 40 << 20)


def test_large_files_are_not_read_whole(tmp_path):
    head, tail = huge_lora(gap := 1 << 30)
    with (tmp_path / "lora.safetensors").open("wb") as file:
        file.write(head)
        file.seek(gap, os.SEEK_CUR)
        file.write(tail)
    assert_same(read_embeddings(tmp_path / "lora.safetensors")[0].vectors[0], A[:1])
    os.truncate(write(tmp_path / "model.ckpt", READABLE["a1111.pt"][0]), gap)
    with pytest.raises(TILoaderError, match="size is 1,073,741,824, and the limit is 67,108,864"):
        read_embeddings(tmp_path / "model.ckpt")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_names_another_global_runs_nothing(zipped, tmp_path):
    torch.serialization.add_safe_globals([os.mkdir])  # Not even one that the program has allowed.
    try:
        data = torch_bytes({"<a>": Calls(os.mkdir, str(tmp_path / "ran"))}, _use_new_zipfile_serialization=zipped)
        with pytest.raises(TILoaderError, match=r"calls '\w+\.mkdir'.*nothing in it was run"):
            read_embeddings(write(tmp_path / "bad.pt", data))
    finally:
        torch.serialization.clear_safe_globals()
    assert not (tmp_path / "ran").exists()


@settings(max_examples=600)
@given(
    st.sampled_from(SEEDS), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4)), max_size=4)
)
def test_a_mutated_file_gives_finite_vectors_or_a_refusal(seed, edits):
    data = bytearray(seed)
    for place, length, new in edits:
        start = int(place**2 * len(data))
        data[start : start + length] = new
    assert all(part.isfinite().all() for embedding in check(bytes(data)) for part in embedding.vectors)


KEYS = st.sampled_from(
    [
        "string_to_param",
        "string_to_param.*",
        "*",
        "name",
        "clip_l",
        "t5",
        "text_encoders_0",
        "emb",
        "<a>",
        "",
        0,
        None,
        "bundle_emb.a.clip_l",
        "bundle_emb.a.string_to_param.*",
        "bundle_emb.a.string_to_token.*",
        "step",
    ]
)
LEAVES = st.sampled_from([A, A[0, 0], A.long(), A[:0], "", " ", "text", 1, None, torch.nn.ParameterDict()])


@settings(max_examples=500)
@given(st.recursive(LEAVES, lambda inner: st.dictionaries(KEYS, inner, max_size=3) | st.lists(inner, max_size=2)))
def test_a_sound_pickle_of_any_shape_is_never_called_damaged(contents):
    try:
        assert read_embeddings({"<x>": torch_bytes(contents)})
    except TILoaderError as error:
        assert "is damaged or cut" not in str(error) and "fault in ti_loader" not in str(error)


ODD = st.sampled_from(
    [None, -1, 0, 128, 1e400, "F32", "[1]", "<embed>", [], [32], [-1, -32], [0, 128], [0, 1 << 70], {}]
)


@settings(max_examples=500)
@given(
    st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), ODD, max_size=2),
    st.dictionaries(st.sampled_from([layouts.TRIGGER_KEY, layouts.ROWS_KEY, layouts.ALIASES_KEY, "name", "a"]), ODD)
    | ODD,
)
def test_any_safetensors_header_gives_vectors_or_a_refusal(changes, metadata):
    entry = {"dtype": "F32", "shape": [32], "data_offsets": [0, 128]} | changes
    text = json.dumps({"a": entry, "__metadata__": metadata}).encode()
    assert all(embedding.shapes == ((1, 32),) for embedding in check(struct.pack("<Q", len(text)) + text + bytes(128)))


def test_a_fault_of_our_own_is_not_called_damage(monkeypatch):
    monkeypatch.setattr(layouts, "metadata_of", lambda *_: {}["oops"])
    with pytest.raises(TILoaderError, match=r"KeyError: 'oops'.*a fault in ti_loader") as caught:
        read_embeddings(READABLE["one.bin"][0])
    assert "damaged" not in str(caught.value) and isinstance(caught.value.__cause__, KeyError)


def test_an_optimizer_of_true_size_is_named_without_being_read(tmp_path):
    os.truncate(path := write(tmp_path / "optimizer.bin", READABLE["one.bin"][0]), 300 << 20)
    with pytest.raises(TILoaderError, match="optimizer's state"):
        read_embeddings(path)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD], ids=["deflate", "zstd"])
@pytest.mark.parametrize("member", ["archive/data.pkl", "archive/data/0"])
def test_a_member_that_understates_its_size_is_not_unpacked_whole(member, method):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in ({"archive/data.pkl": b"."} | {member: bytes(100 << 20)}).items():
            archive.writestr(name, data)
        archive.getinfo(member).file_size = 100
    assert_refused_within(buffer.getvalue(), "damaged", 10 << 20)
