import dataclasses
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import boto3
import botocore.session
import pytest
from botocore.config import Config

from tests.formats.samples import A, B, huge_lora
from tests.support.files import a1111, safe_bytes, torch_bytes
from tests.support.oracle import assert_reads, assert_same, refused
from tests.support.servers import Reply, s3_error
from ti_loader import Registry, TILoaderError, read_embeddings
from ti_loader.serving.protocol import status_of
from ti_loader.storage.s3 import anonymous_session

FILE = safe_bytes({"<a>": A})


@pytest.mark.parametrize("key", ["a#b?c.pt", "x+y %20 z.pt", "é/猫 耳.pt"])
def test_any_legal_key_is_one_get(key, s3, pipe):
    (trigger,) = pipe.load_textual_inversion_embeddings(s3.put(key, torch_bytes(a1111(A)))).loaded
    assert trigger == key.rpartition("/")[2].removesuffix(".pt") and len(s3.proxy.requests) == 1
    assert_reads(pipe, trigger, A)


def test_an_overwritten_object_is_never_stale(s3, pipe):
    for rows in (A, B, A):
        pipe.load_textual_inversion_embeddings(s3.put("a.pt", safe_bytes({"<a>": rows})), allow_replacement=True)
        assert_reads(pipe, "<a>", rows)


def test_a_body_cut_short_is_fetched_again(s3):
    uri, proxy = s3.put("a.pt", FILE), s3.proxy
    proxy.fault = lambda request: dataclasses.replace(proxy.forward(request), cut=len(proxy.requests) < 3)
    assert_same(read_embeddings(uri)[0].vectors[0], A)
    proxy.fault = lambda request: dataclasses.replace(proxy.forward(request), cut=True)
    with pytest.raises(TILoaderError, match="cut short 4 times"):
        read_embeddings(uri)


def test_fetches_overlap_on_one_client_of_the_callers_session(s3, pipe, monkeypatch):
    uris = {f"<e{i}>": s3.put(f"{i}.pt", FILE) for i in range(8)}
    barrier, session, made = threading.Barrier(8, timeout=30), boto3.Session("mine", "secret"), []
    client = session.client
    monkeypatch.setattr(session, "client", lambda *args, **kwargs: made.append(1) or client(*args, **kwargs))

    def together(request):
        barrier.wait()
        return None if "Credential=mine/" in request.headers["Authorization"] else s3_error(403, "AccessDenied")

    s3.proxy.fault = together
    for _ in range(2):
        assert pipe.load_textual_inversion_embeddings(uris, True, session).loaded == list(uris)
    assert made == [1]


def test_each_failure_has_its_own_message(s3, pipe, monkeypatch):
    def fails(uri, message):
        with refused(pipe, message, TILoaderError):
            pipe.load_textual_inversion_embeddings(uri)

    uri = s3.put("a.pt", FILE)
    fails("s3://no-such-bucket/a.pt", "bucket of s3://no-such-bucket/a.pt does not exist")
    fails(f"{s3.uri}/b.pt", "key s3://.*/b.pt does not exist")
    fails(s3.put("empty.pt", b""), "is empty")
    for reply, message in [
        (s3_error(403, "AccessDenied"), "missing or not permitted.*s3:GetObject"),
        (s3_error(403, "InvalidAccessKeyId"), "rejected the credentials"),
        (s3_error(503, "SlowDown"), "overloaded"),
        (Reply(0), "Cannot reach S3"),
    ]:
        s3.proxy.fault = lambda _, reply=reply: reply
        fails(uri, message)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    fails(uri, "No AWS credentials")


def test_a_public_bucket_needs_no_credentials(s3, monkeypatch):
    s3.client.put_object(Bucket=s3.name, Key="a.pt", Body=FILE, ACL="public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert read_embeddings(f"{s3.uri}/a.pt", boto3_session=anonymous_session())[0].trigger == "<a>"


def test_a_prefix_of_over_1000_keys(s3):
    keys = [*(f"set/{i:04}.txt" for i in range(1001)), "set/z.pt", "set/0/a.pt", "set/sub/", "set-2/other.pt"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: s3.put(key, safe_bytes({"emb_params": A})), keys))
    for prefix in ("set", "set/"):
        assert [embedding.trigger for embedding in read_embeddings(f"{s3.uri}/{prefix}")] == ["z", "a"]


def test_of_large_objects_only_what_is_needed_is_fetched(s3):
    head, tail = huge_lora(gap := 65 << 20)
    s3.put("lora.safetensors", head + bytes(gap) + tail)
    s3.put("model.ckpt", torch_bytes(A) + bytes(gap))
    sizes = []
    s3.proxy.fault = lambda request: sizes.append(len((reply := s3.proxy.forward(request)).body)) or reply
    with pytest.warns(UserWarning, match="model.ckpt is too large"):
        assert_same(read_embeddings(s3.uri)[0].vectors[0], A[:1])
    assert sum(sizes) < 5 << 20 and not any("ckpt" in path for _, path in s3.proxy.requests)


@pytest.mark.parametrize(
    ("code", "said", "message", "status"),
    [
        ("AccessDenied", "User is not authorized to perform: kms:Decrypt", "AccessDenied.*need kms:Decrypt", 502),
        ("RequestTimeTooSkewed", None, "RequestTimeTooSkewed.*clock", 502),
        ("InvalidObjectState", None, "InvalidObjectState.*Glacier", 502),
        ("AllAccessDisabled", None, "AllAccessDisabled", 502),
        ("AccessDenied", "Access Denied", "missing or not permitted", 404),
    ],
)
def test_a_403_gives_s3s_own_code(code, said, message, status, s3):
    s3.proxy.fault = lambda _: s3_error(403, code, said)
    with pytest.raises(TILoaderError, match=message) as caught:
        Registry(s3.uri).get("a")
    assert status_of(caught.value) == status


@pytest.mark.parametrize("way", ["environment", "profile", "session"])
def test_the_users_attempts_and_checksums_are_honoured(way, s3, monkeypatch, tmp_path):
    session = None
    if way == "environment":
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    elif way == "profile":
        (tmp_path / "config").write_text("[default]\nmax_attempts=1\nrequest_checksum_calculation=when_supported")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    else:
        config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_supported")
        (core := botocore.session.get_session()).set_default_client_config(config)
        session = boto3.Session(botocore_session=core)
    registry, checksums = Registry(s3.uri, boto3_session=session), set()
    s3.proxy.fault = lambda r: checksums.update(
        {"x-amz-checksum-crc32", "content-md5"} & set(map(str.lower, r.headers))
    )
    registry.publish(A, "a")
    assert checksums == {"x-amz-checksum-crc32"}
    s3.proxy.fault = lambda _: s3_error(503, "SlowDown")
    for action in (lambda: registry.get("b"), lambda: registry.publish(B, "a")):
        s3.proxy.requests.clear()
        with pytest.raises(ConnectionError, match="SlowDown"):
            action()
        assert len(s3.proxy.requests) == 1


def test_a_store_that_takes_one_write_a_second_is_waited_for(s3):
    written = {}

    def limit(request):
        if request.command == "PUT":
            if time.monotonic() < written.get(request.path, 0) + 1:
                return s3_error(429, "TooManyRequests")
            written[request.path] = time.monotonic()

    s3.proxy.fault, registry = limit, Registry(s3.uri)
    assert [registry.publish(rows, "a") for rows in (A, B, A)] == [1, 2, 3]
    s3.proxy.fault = lambda _: s3_error(429, "TooManyRequests")
    with pytest.raises(ConnectionError, match="TooManyRequests"):
        Registry(s3.uri, timeout_seconds=3).publish(B, "a")


HTML = (("content-type", "text/html"),)
GATEWAYS = {
    "404 text": Reply(404, b"404 page not found"),
    "404 page": Reply(404, b"<html>Not found</html>", HTML),
    "200 page": Reply(200, b"<html>Log in</html>", HTML),
    "200 page with a tag": Reply(200, b"<!DOCTYPE html>\n<html>Log in<br></html>", (*HTML, ("etag", '"1"'))),
    "no access point": s3_error(404, "NoSuchAccessPoint"),
}


@pytest.mark.parametrize("answer", GATEWAYS)
def test_only_s3s_own_answer_means_that_a_key_is_missing_or_gone(answer, s3):
    Registry(s3.uri).publish(A, "a")
    (acme := Registry(s3.uri).namespace("acme")).publish(B, "a")
    for part, action in [
        ("GET /.*/acme/names/", lambda: Registry(s3.uri).namespace("acme").get("a")),
        ("GET /.*/acme/blobs/", lambda: Registry(s3.uri).namespace("acme").get("a")),
        ("list-type", acme.names),
        ("PUT", lambda: acme.publish(A, "b")),
        ("versions", lambda: acme.purge("a")),
        ("DELETE", lambda: acme.purge("a")),
    ]:
        s3.proxy.fault = lambda r, part=part: GATEWAYS[answer] if re.search(part, f"{r.command} {r.path}") else None
        with pytest.raises(TILoaderError, match=r"did not come from S3|NoSuchAccessPoint|overloaded or failing"):
            action()


def test_a_page_in_place_of_a_source_is_refused(s3):
    s3.proxy.fault = lambda _: GATEWAYS["200 page"]
    with pytest.raises(ConnectionError, match="did not come from S3"):
        read_embeddings(f"{s3.uri}/a.pt")
