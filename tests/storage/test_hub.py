"""The real huggingface_hub, against a small server that speaks the Hub's protocol."""

import hashlib
import json
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

from tests.formats.samples import A, B, huge_lora
from tests.support.files import safe_bytes
from tests.support.oracle import assert_reads, assert_same
from tests.support.servers import Reply, Server
from ti_loader import TILoaderError, read_embeddings

HEAD, TAIL = huge_lora(GAP := 9 << 20)
FILES = {
    "learned_embeds.bin": safe_bytes({"<a>": A}),
    "more/b c.safetensors": safe_bytes({"emb_params": B}),
    "lora/big.safetensors": HEAD + bytes(GAP) + TAIL,
    "README.md": b"# Hello",
}


class Hub(Server):
    sent = 0

    def answer(self, request):
        path, commit = unquote(urlsplit(request.path).path), ("x-repo-commit", "c" * 40)
        if "/owner/repo/" not in path:
            return Reply(404, headers=(("x-error-code", "RepoNotFound"),))
        name = path.partition("/main")[2].strip("/")
        inside = [n for n in FILES if n.startswith(f"{name}/" if name else "")]
        if "/tree/" in path and inside:
            tree = [{"type": "file", "path": n, "size": len(FILES[n]), "oid": "0"} for n in inside]
            return Reply(200, json.dumps(tree).encode())
        if name not in FILES:
            return Reply(404, headers=(("x-error-code", "EntryNotFound"), commit))
        body, status = FILES[name], 200
        if span := request.headers.get("Range"):
            start, end = map(int, span.removeprefix("bytes=").split("-"))
            body, status = body[start : end + 1], 206
        self.sent += len(body) * (request.command == "GET")
        return Reply(status, body, (("etag", hashlib.sha256(FILES[name]).hexdigest()), commit))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server


def test_a_repository_a_folder_and_a_file(hub, pipe):
    assert pipe.load_textual_inversion_embeddings("hf://owner/repo").loaded == ["<a>", "<s1>", "b c"]
    assert_reads(pipe, "<a> <s1> b c", A, A[:1], B)
    assert hub.sent < 5 << 20
    for source in ("hf://owner/repo/more", "hf://owner/repo@main/more/b c.safetensors"):
        assert_same(read_embeddings(source)[0].vectors[0], B)


def test_what_was_fetched_loads_offline(hub, monkeypatch):
    sources = "hf://owner/repo/learned_embeds.bin", "hf://owner/repo/more"
    online = read_embeddings(sources)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_embeddings(sources) == online


@pytest.mark.parametrize(
    ("source", "message"), [("owner/nope", "repository"), ("owner/repo/x.pt", "does not exist in")]
)
def test_what_is_missing_is_named(hub, source, message):
    with pytest.raises(TILoaderError, match=message):
        read_embeddings(f"hf://{source}")
