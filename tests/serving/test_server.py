"""The server's replies, refusals, batches and metrics."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import urllib3

from tests.serving.helpers import metrics
from tests.support.models import TINY, pair, pipeline, vectors, vectors_for
from tests.support.oracle import assert_same, encode, expected, picture
from tests.support.s3 import Bucket
from tests.support.servers import Proxy, Reply, encoder_server
from ti_loader import Registry, attach
from ti_loader.cli import main
from ti_loader.onnx import OnnxPromptEncoder, export
from ti_loader.serving import Client

KEY, QUEUE = "open sesame", 12
NAMES = "prompt_embeds", "negative_prompt_embeds", "pooled_prompt_embeds", "negative_pooled_prompt_embeds"


@pytest.fixture(scope="module")
def served(moto_endpoint, tmp_path_factory):
    folder, pipe = tmp_path_factory.mktemp("served"), attach(pipeline("sdxl"))
    pipe.add_textual_inversion_embedding("<baked>", pair(2, seed=9))
    export(pipe, folder / "export")
    with Proxy(moto_endpoint) as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", proxy.url)
        registry = Registry(Bucket(moto_endpoint, proxy).uri, cache_dir=folder)
        registry.publish({"toy": pair(3), "slow": pair(1), "big": pair(75), "sd1": vectors(2)})
        registry.set_alias("toy", "prod", registry.publish(pair(4, seed=1), "toy"))
        options = "--registry", registry.location, "--max-queue", QUEUE
        with encoder_server(folder / "export", *options, TI_LOADER_API_KEY=KEY, XDG_CACHE_HOME=str(folder)) as (url, _):
            yield SimpleNamespace(url=url, client=Client(url, api_key=KEY), proxy=proxy, pipe=pipe, folder=folder)


def test_a_reply_is_what_the_pipeline_takes(served):
    reply = served.client("a <toy@prod> <baked>", "<toy@1>")
    assert reply.versions == {"toy@prod": 2, "toy@1": 1}
    for side, pieces in (("", ("a", pair(4, seed=1), pair(2, seed=9))), ("negative_", (pair(3),))):
        found = [reply[f"{side}prompt_embeds"], reply[f"{side}pooled_prompt_embeds"]]
        assert_same(found, expected(*pieces, family="sdxl"), 2e-5)
    assert_same(picture(served.pipe, **served.client("<baked>")), picture(served.pipe, "<baked>"), 1e-4)
    assert served.client(["<big> cat", "dog"], clip_skip=1)["negative_prompt_embeds"].shape == (2, 154, 80)


@pytest.mark.parametrize(
    ("syntax", "prompt"),
    [("a1111", "(a <toy@prod>:1.3) BREAK [<baked>]"), ("comfy", "(embedding:toy.pt:1.3), (embedding:baked)")],
)
def test_a_request_chooses_its_syntax(served, syntax, prompt):
    pipe = served.pipe.with_textual_inversions({"<toy>": pair(4, seed=1)})
    pipe.use_prompt_syntax(syntax)
    reply = served.client(prompt, "(cat:0.5)", syntax=syntax)
    assert_same(list(map(reply.get, NAMES)), encode(pipe, prompt.replace("@prod", ""), "(cat:0.5)"), 2e-5)
    assert list(reply.versions.values()) == [2]


def test_the_servers_syntax_is_the_default_and_a_purge_reaches_it(served, tmp_path):
    (registry := Registry(tmp_path)).publish(pair(3), "toy")
    options = "--registry", tmp_path, "--syntax", "a1111", "--refresh-seconds", 0
    with encoder_server(served.folder / "export", *options) as (url, _):
        client = Client(url)
        assert_same(client("(<toy>:1.4)"), client("(<toy>:1.4)", syntax="a1111"))
        literal = client("(<toy>:1.4)", syntax="plain")["prompt_embeds"]
        assert_same(literal, expected("(", pair(3), ":1.4)", family="sdxl")[0], 2e-5)
        registry.purge("toy")
        with pytest.raises(FileNotFoundError, match="404"):
            client("<toy>")


BAD = [
    ({"prompt": "a", "syntax": ["a1111"]}, 400, "Choose one of"),
    ({"prompt": "(<toy>:1.2)"}, 400, "syntax field"),
    ({"prompt": "[a|b]", "syntax": "a1111"}, 400, "alternates"),
    ({"prompt": "embedding:toys", "syntax": "comfy"}, 404, "toys"),
    (b"{", 400, "not valid JSON"),
    (b"[" * 5000, 400, "not valid JSON"),
    (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
    ({"prompt": "a", "source": "/etc/passwd"}, 400, "only these fields"),
    ({}, 400, "prompt must be text"),
    ({"prompt": ["a", 1]}, 400, "prompt must be text"),
    ({"prompt": "a", "negative_prompt": 0}, 400, "negative_prompt must be text"),
    ({"prompt": "a", "clip_skip": 99}, 400, "clip_skip"),
    ({"prompt": "a" * 70_000}, 413, "at most 65,536 bytes"),
    ({"prompt": ["a"] * 33}, 400, "limit is 64"),
    ({"prompt": "(a)" * 20_000, "syntax": "comfy"}, 400, "at least 65 windows, and the limit is 64"),
    ({"prompt": "<big>" * 33}, 400, "limit is 64"),
    ({"prompt": "<baked>" * 257}, 400, "at most 256 triggers"),
    ({"prompt": "<toys>"}, 404, "<toys> is not in the registry"),
    ({"prompt": "<toy@9>"}, 404, "<toy@9> is not in the registry"),
    ({"prompt": "<sd1>"}, 400, "another model"),
]


def test_a_bad_request_fails_alone(served):
    def both(case):
        body, status, message = case
        good = pool.submit(served.client, "<toy@1>")
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        reply = urllib3.request("POST", f"{served.url}/encode", body=body, headers={"X-API-Key": KEY})
        assert (reply.status, message in reply.json()["detail"]) == (status, True), reply.data
        return good.result()["prompt_embeds"]

    with ThreadPoolExecutor(5) as pool, ThreadPoolExecutor(5) as senders:
        found = list(senders.map(both, BAD * 2))
    assert_same(found, expected(pair(3), family="sdxl")[:1] * len(found), 2e-5)
    counts = metrics(served.url, KEY)
    assert counts["ti_loader_batch_size_sum"] > counts["ti_loader_batch_size_count"]
    assert counts["ti_loader_requests_total413"] == 2


def test_a_path_or_an_address_in_a_prompt_is_text(served):
    served.proxy.requests.clear()
    assert served.client(f"<{served.folder}> <s3://b/k> <../toy> <hf://a/b> <baked>").versions == {}
    assert served.proxy.requests == []


def test_only_the_health_check_is_open(served):
    with pytest.raises(PermissionError, match=r"401.*API key"):
        Client(served.url, api_key="wrong")("a cat")
    assert [urllib3.request("GET", served.url + path).status for path in ("/health", "/metrics")] == [200, 401]


def test_a_slow_read_holds_up_only_its_requests_and_the_queue_is_bounded(served):
    def wait_until_queued(count):
        deadline = time.monotonic() + 15
        while metrics(served.url, KEY)["ti_loader_queue_length"] < count:
            assert time.monotonic() < deadline

    release = threading.Event()
    served.proxy.fault = lambda request: release.wait(60) and None if "slow" in request.path else None
    with ThreadPoolExecutor(QUEUE) as pool:
        try:
            slow = [pool.submit(served.client, "<slow>") for _ in range(QUEUE - 1)]
            wait_until_queued(QUEUE - 1)
            assert served.client("<toy>").versions == {"toy": 2} and not any(call.done() for call in slow)
            slow.append(pool.submit(served.client, "<slow>"))
            wait_until_queued(QUEUE)
            with pytest.raises(ConnectionError, match=r"503.*waiting already"):
                served.client("<slow>")
            assert served.client("<toy>").versions == {"toy": 2}
        finally:
            release.set()
    assert [call.result().versions for call in slow] == [{"slow": 1}] * QUEUE


def test_an_outage_is_503_for_what_is_not_cached(served):
    served.proxy.fault = lambda _: Reply(0)
    try:
        with pytest.raises(ConnectionError, match=r"503.*registry cannot be reached"):
            served.client("<unseen>")
    finally:
        served.proxy.fault = lambda _: None


@pytest.mark.parametrize("family", ["sd", "sd2", "refiner", "masked"])
def test_every_family_and_every_kind_of_token_is_read_as_by_the_pipeline(family, tmp_path):
    own = "sd" if family == "masked" else family
    pipe = attach(pipeline(own, size=TINY | {"use_attention_mask": family == "masked"}))
    pipe.load_textual_inversion_embeddings({"<Baked>": vectors_for(own, 2), "two masks": vectors_for(own, 3, seed=1)})
    if own != "refiner":
        pipe.tokenizer.add_tokens(["theirs"])
        pipe.text_encoder.resize_token_embeddings(len(pipe.tokenizer))
    export(pipe, tmp_path / "export")
    (registry := Registry(tmp_path / "registry")).publish(vectors_for(own, 4, seed=2), "toy")
    registry.publish(vectors(2, 48 if own == "refiner" else 32).bfloat16(), "coarse")
    pipe.use_textual_inversion_registry(registry)
    with encoder_server(tmp_path / "export", "--registry", registry.location) as (url, _):
        for prompt, negative, syntax, skip in [
            ("a <baked>, Two  Masks! theirs <TI#1030> <baked>_1", "<toy> é😀", None, None),
            (["<toy@1> " + "a " * 90, "<coarse>"], "<baked> <|endoftext|> cat", None, 1),
            ("(<toy>:1.3) wow! BREAK [two masks]", "(cat:0.5)", "a1111", 2),
            ("(embedding:toy:1.3) (a cat)", "(embedding:baked:0.5)", "comfy", 1),
        ]:
            pipe.use_prompt_syntax(syntax)
            wanted = encode(pipe, prompt, negative, clip_skip=skip, do_classifier_free_guidance=True)
            found = Client(url)(prompt, negative, syntax=syntax, clip_skip=skip)
            assert_same(dict(found), dict(zip(NAMES, wanted, strict=False)), 5e-5)


def test_a_token_of_diffusers_own_loader_is_no_reference(tmp_path):
    (pipe := pipeline()).load_textual_inversion(vectors(2), "<cat-toy>")
    export(pipe, tmp_path / "export")
    (registry := Registry(tmp_path / "registry")).publish(vectors(3, seed=1), "cat-toy")
    attach(pipe).use_textual_inversion_registry(registry)
    with encoder_server(tmp_path / "export", "--registry", registry.location) as (url, _):
        for prompt, rows in (("a <cat-toy>", vectors(2)), ("a <cat-toy@1>", vectors(3, seed=1))):
            assert_same([Client(url)(prompt)["prompt_embeds"], *encode(pipe, prompt)], expected("a", rows) * 2, 2e-5)


def test_an_offer_of_http_2_is_ignored(served):
    headers = {"X-API-Key": KEY, "Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert urllib3.request("POST", f"{served.url}/encode", json={"prompt": "a"}, headers=headers).status == 200


def test_the_client_takes_a_key_as_it_is_read_from_a_file(served):
    assert Client(served.url, api_key=f"{KEY}\n")("<toy@1>").versions == {"toy@1": 1}


def test_an_export_of_format_1_is_served(tmp_path):
    folder = Path(__file__).parents[1] / "stored" / "format-1" / "export"
    with encoder_server(folder, "--registry", tmp_path) as (url, _):
        assert_same(dict(Client(url)("a <toy> cat")), OnnxPromptEncoder(folder)("a <toy> cat"), 1e-6)


def test_float16_replies_and_vectors_that_would_overflow_them(tmp_path):
    export(pipeline(), tmp_path / "export", "float16")
    Registry(tmp_path / "registry").publish({"toy": vectors(2), "huge": vectors(2) * 1e7})
    with encoder_server(tmp_path / "export", "--registry", tmp_path / "registry") as (url, _):
        found = Client(url)("<toy>")["prompt_embeds"]
        assert found.dtype == torch.float16
        assert_same(found.float(), expected(vectors(2))[0], 2e-2)
        with pytest.raises(ValueError, match="overflow float16"):
            Client(url)("<huge>")


def test_the_metrics_count_cache_hits_and_time_in_the_encoder(served):
    before = metrics(served.url, KEY)
    served.client("<toy@1> counted", "twice"), served.client("<toy@1> counted", "twice")
    grown = {name: value - before.get(name, 0) for name, value in metrics(served.url, KEY).items()}
    assert (grown["ti_loader_cache_hits_totalresults"], grown["ti_loader_cache_misses_totalresults"]) == (4, 4)
    assert grown["ti_loader_cache_hits_totalembeddings"] >= 1
    assert grown["ti_loader_encoder_seconds_count"] == grown["ti_loader_requests_total200"] == 2


def test_what_cannot_be_served_is_refused_before_anything_listens(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("TI_LOADER_API_KEY", raising=False)
    for options, message in (
        (["--host", "0.0.0.0"], "needs an API key"),
        ([], "holds no export"),
        (["--keys", str(tmp_path / "none")], "Cannot read the keys"),
        (["--keys", "k", "--namespace", "a"], "Leave one out"),
    ):
        assert main(["serve", str(tmp_path), *options]) == 1
        assert message in capsys.readouterr().err
