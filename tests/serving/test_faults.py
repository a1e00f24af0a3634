"""The server goes on for everybody else, whatever one caller, the store or the export's folder does."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil

from tests.serving.helpers import connected, eventually, metrics, post, raw_request
from tests.support.models import TINY, pipeline, vectors
from tests.support.oracle import assert_same, encode, expected
from tests.support.s3 import Bucket
from tests.support.servers import Proxy, Reply, encoder_server, memory_of
from ti_loader import Registry, attach
from ti_loader.onnx import export
from ti_loader.serving import Client


def test_changing_the_folder_does_not_affect_a_running_server(exported, tmp_path, fault):
    folder = shutil.copytree(exported, tmp_path / "served")
    export(pipeline(seed=1), tmp_path / "other")
    (pipe := attach(pipeline())).use_prompt_syntax("plain")
    changes = [
        lambda: shutil.copytree(tmp_path / "other", folder, dirs_exist_ok=True),
        lambda: (folder / "text_encoder" / "model.onnx_data").write_bytes(b""),
        lambda: export(pipeline(seed=2), folder),
        lambda: shutil.rmtree(folder),
    ]
    with encoder_server(folder, "--registry", tmp_path, "--cache-size", 0, FAULT_FILE=fault) as (url, _):
        fault.write_text("refuse to open")  # No clip_skip may cost another session.
        for skip, change in enumerate(changes):
            change()
            assert_same(
                [Client(url)("a cat", clip_skip=skip)["prompt_embeds"]],
                encode(pipe, "a cat", clip_skip=skip),
                2e-5,
            )


def test_while_the_store_hangs_or_refuses_cached_and_plain_prompts_are_answered(
    exported, moto_endpoint, tmp_path, monkeypatch
):
    release = threading.Event()
    with Proxy(moto_endpoint) as proxy, ThreadPoolExecutor(4) as pool:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        bucket = Bucket(moto_endpoint, proxy)
        Registry(bucket.uri).publish({"cat": vectors(2), "unseen": vectors(1)})
        options = "--registry", bucket.uri, "--refresh-seconds", 0.1, "--max-queue", 8
        with encoder_server(exported, *options, XDG_CACHE_HOME=tmp_path, log=tmp_path / "log") as (url, _):
            assert post(url, "<cat@1>").status == 200
            proxy.fault = lambda _: Reply(403, b"<Error><Code>KMS.DisabledException</Code></Error>")
            refused = post(url, "<unseen>")
            assert refused.status == 502 and bucket.name.encode() not in refused.data
            proxy.fault = lambda _: release.wait(120) and None
            try:
                time.sleep(0.2)
                cold = [connected(url, raw_request("<unseen>")) for _ in range(8)]
                eventually(lambda: metrics(url)["ti_loader_queue_length"] == len(cold))
                replies = list(pool.map(Client(url), ["<cat@1>", "dog"] * 100))
                assert metrics(url)["ti_loader_stale_answers_total"] == 100
            finally:
                release.set()
    assert_same([reply["prompt_embeds"] for reply in replies], (expected(vectors(2)) + expected("dog")) * 100, 2e-5)
    assert "KMS.DisabledException" in (tmp_path / "log").read_text()


def test_an_unknown_name_shows_neither_the_store_nor_another_name(exported, tmp_path):
    (registry := Registry(tmp_path)).publish({"portrait-1": vectors(1), "gone": vectors(1)})
    registry.set_alias("portrait-1", "hidden", 1)
    registry.delete("gone")
    with encoder_server(exported, "--registry", tmp_path) as (url, _):
        for reference in ("<portrait-2>", "<portrait-1@prod>", "<gone>"):
            reply = post(url, reference)
            detail = f"{reference} is not in the registry. Check its name, and its version or alias."
            assert (reply.status, reply.json()["detail"]) == (404, detail)


def is_hung_up(connection):
    with suppress(ConnectionError):
        while connection.recv(1 << 20):
            pass
    return True


def test_half_sent_requests_and_unread_replies_time_out_and_hold_up_nobody(tmp_path):
    export(pipeline(size=TINY | {"hidden_size": 768, "num_hidden_layers": 1}), tmp_path / "export")
    whole, large = raw_request("a cat"), ["a"] * 32  # Its reply has 15 MB.
    with encoder_server(tmp_path / "export", "--registry", tmp_path) as (url, process), ExitStack() as stack:
        before, peak = memory_of(process), 0
        halves = [stack.enter_context(connected(url, whole[:size])) for size in [0, 20, -3] * 100]
        halves.append(stack.enter_context(connected(url, whole + b"\r\n")))
        for _ in range(24):
            stack.enter_context(connected(url, raw_request(large)))
        with ThreadPoolExecutor(1) as pool:
            patient = pool.submit(post, url, large)
            while not patient.done():
                assert post(url, "a cat").status == 200
                peak = max(peak, memory_of(process))
        assert len(patient.result().data) > 15e6
        assert peak - before < 270e6  # All the replies together have 378 MB.
        halves.pop().sendall(b"\r\n")
        assert all(map(is_hung_up, halves))
        eventually(lambda: len(psutil.Process(process.pid).net_connections()) <= 3)  # The listener and `post`'s pool.


def test_endless_headers_are_cut_off(exported, tmp_path):
    with (
        encoder_server(exported, "--registry", tmp_path) as (url, _),
        connected(url, b"GET /health HTTP/1.1\r\nA: ") as own,
    ):
        sent = 0
        with suppress(ConnectionError):
            while sent < 1e8:
                sent += own.send(b"a" * 65536)
        assert sent < 1e8 and post(url, "a cat").status == 200


def test_a_request_that_breaks_the_encoder_fails_alone(exported, tmp_path, fault):
    Registry(tmp_path).publish(vectors(1) + 100, "bad")
    with encoder_server(exported, "--registry", tmp_path, FAULT_FILE=fault, log=tmp_path / "log") as (url, _):
        fault.write_text("wait")
        with ThreadPoolExecutor(6) as pool:
            calls = [pool.submit(post, url, prompt) for prompt in ("a", "b", "c", "<bad>", "d", "e")]
            eventually(lambda: metrics(url)["ti_loader_queue_length"] == 6)
            (tmp_path / "next").write_text("fail on large vectors")
            (tmp_path / "next").replace(fault)
        assert [call.result().status for call in calls] == [200, 200, 200, 500, 200, 200]
        assert post(url, "f").status == 200


def test_the_queue_is_bounded_and_drops_callers_that_have_left(exported, tmp_path, fault):
    with encoder_server(exported, "--registry", tmp_path, "--max-queue", 4, FAULT_FILE=fault) as (url, _):
        fault.write_text("wait")
        with ExitStack() as callers:
            for number in range(1, 5):
                callers.enter_context(connected(url, raw_request(f"cat {number}")))
                eventually(lambda number=number: metrics(url)["ti_loader_queue_length"] == number)
            assert post(url, "dog").status == 503
        eventually(lambda: metrics(url).get("ti_loader_requests_total499") == 3)
        fault.write_text("")
        assert post(url, "dog").status == 200
        assert metrics(url)["ti_loader_encoder_seconds_count"] == 2


def test_unknown_names_end_a_requests_fetching_and_a_denial_is_logged(exported, s3, tmp_path):
    with encoder_server(exported, "--registry", s3.uri, log=tmp_path / "log") as (url, _):
        s3.proxy.requests.clear()
        assert post(url, " ".join(f"<n{number}>" for number in range(200))).status == 404
        assert len(s3.proxy.requests) <= 8
        s3.proxy.fault = lambda _: Reply(403, b"<Error><Code>AccessDenied</Code></Error>")
        assert [post(url, "<cat>").status for _ in range(3)] == [404] * 3
    assert s3.name in (tmp_path / "log").read_text()
