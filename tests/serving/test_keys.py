"""API keys, and how the server keeps tenants apart."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import urllib3

from tests.serving.helpers import eventually, metrics, post
from tests.support.models import vectors
from tests.support.oracle import assert_same, expected
from tests.support.servers import encoder_server
from ti_loader import Registry
from ti_loader.cli import main
from ti_loader.serving import Client


def digest(key):
    return hashlib.sha256(key.encode()).hexdigest()


def write_keys(path, encoding="utf-8", **namespaces):
    path.write_text(json.dumps({digest(key): name for key, name in namespaces.items()}, indent=1), encoding)
    return path


@pytest.fixture
def options(tmp_path):
    registry = Registry(tmp_path / "registry")
    registry.publish({"shared": vectors(1), "logo": vectors(2, seed=1)})
    registry.namespace("acme").publish({"logo": vectors(3, seed=2), "secret-plan": vectors(1, seed=3)})
    registry.namespace("zeta").publish({"logo": vectors(3, seed=4)})
    return "--registry", registry.location, "--keys", write_keys(tmp_path / "keys", a="acme", z="zeta", r=None)


def test_a_key_reaches_its_own_namespace_and_the_root(exported, options):
    logos = {"a": vectors(3, seed=2), "z": vectors(3, seed=4), "r": vectors(2, seed=1), "boss": vectors(2, seed=1)}
    keys = list(logos) * 40
    with encoder_server(exported, *options, TI_LOADER_API_KEY="boss") as (url, _), ThreadPoolExecutor(16) as pool:
        found = pool.map(lambda key: Client(url, api_key=key)("<logo> <shared>")["prompt_embeds"], keys)
        wanted = {key: expected(rows, vectors(1))[0] for key, rows in logos.items()}
        assert_same(list(found), [wanted[key] for key in keys], 2e-5)
        assert post(url, "<secret-plan>", "a").status == 200
        for key in ("z", "r", "boss"):
            theirs, unknown = (post(url, f"<{name}>", key) for name in ("secret-plan", "secret-plot"))
            assert (theirs.status, theirs.data.replace(b"plan", b"plot")) == (404, unknown.data)
        assert [post(url, "a", key).status for key in ("", "x", digest("a"))] == [401] * 3


def test_a_bearer_token_is_a_key_on_every_route(exported, options):
    with encoder_server(exported, *options) as (url, _):
        for token, status in (("Bearer a", 200), ("bearer  a", 200), ("Bearer x", 401), ("Basic a", 401)):
            headers = {"Authorization": token}
            assert urllib3.request("GET", f"{url}/metrics", headers=headers).status == status
            reply = urllib3.request("POST", f"{url}/encode", json={"prompt": "<secret-plan>"}, headers=headers)
            assert reply.status == status


def test_the_file_is_read_again_when_it_changes(exported, options, tmp_path):
    with encoder_server(exported, *options, log=tmp_path / "log") as (url, _):

        def statuses():
            return [post(url, "<secret-plan>", key).status for key in ("a", "new")]

        assert statuses() == [200, 401]
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            write_keys(options[-1], encoding, new="acme")
            assert statuses() == [401, 200]
            write_keys(tmp_path / "next", encoding, a="zeta").replace(options[-1])
            assert statuses() == [404, 401]
        options[-1].write_text('{"' + digest("new") + '": "ac')
        assert statuses() == [404, 401]
        options[-1].write_text("{}")
        assert statuses() == [401, 401]
    assert (tmp_path / "log").read_text().count("stay in force") == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[]", "no JSON object"),
        ('{"open sesame": "acme"}', "does not begin with a digest"),
        (f'{{"{digest("a")}": "Acme"}}', "not a valid namespace"),
        (f'{{"{digest("a")}": ""}}', "not a valid namespace"),
        (f'{{"{digest("a")}": "acme", "{digest("a").upper()}": null}}', "a second namespace"),
    ],
)
def test_a_wrong_file_is_refused_at_the_start(text, message, exported, tmp_path, capsys):
    (tmp_path / "keys").write_text(text)
    assert main(["serve", str(exported), "--keys", str(tmp_path / "keys")]) == 1
    printed = " ".join(capsys.readouterr().err.split())
    assert message in printed and "sesame" not in printed


def test_one_tenant_cannot_fill_the_queue_for_the_others(exported, options, fault):
    limits = "--max-queue", 12, "--max-batch", 2
    with encoder_server(exported, *options, *limits, FAULT_FILE=fault) as (url, _), ThreadPoolExecutor(20) as pool:
        fault.write_text("wait")
        first = pool.submit(post, url, "first", "a")
        eventually(lambda: metrics(url, "r")["ti_loader_queue_length"] == 1)
        flood = [pool.submit(post, url, f"cat {number}", "a") for number in range(15)]
        eventually(lambda: sum(call.done() for call in flood) == 10)
        other = pool.submit(post, url, "dog", "z")
        eventually(lambda: metrics(url, "r")["ti_loader_queue_length"] == 7)
        fault.write_text("")
        assert sorted(call.result().status for call in (first, *flood)) == [200] * 6 + [503] * 10
        assert other.result().status == 200


def test_tenants_take_turns_at_the_encoder(exported, options, fault):
    """Five wait, for batches of two. In the order of arrival, the other tenant's would be alone in the last."""
    with (
        encoder_server(exported, *options, "--max-batch", 2, FAULT_FILE=fault) as (url, _),
        ThreadPoolExecutor(6) as pool,
    ):
        fault.write_text("wait")
        calls = []
        for key in "aaaaaz":
            calls.append(pool.submit(post, url, f"cat {len(calls)}", key))
            eventually(lambda: metrics(url, "r")["ti_loader_queue_length"] == len(calls))
        fault.write_text("")
        assert [call.result().headers["X-Batch-Size"] for call in calls] == ["1", "2", "2", "2", "1", "2"]


def test_one_tenants_long_requests_hold_up_nobody_else(exported, options):
    with encoder_server(exported, *options) as (url, _), ThreadPoolExecutor(12) as pool:
        flood = [pool.submit(post, url, "(a)" * 20_000, "a", syntax="comfy") for _ in range(12)]
        eventually(lambda: metrics(url, "r")["ti_loader_queue_length"] >= 8)
        assert [post(url, prompt, "z").status for prompt in ("a cat", "a cat, " * 200)] == [200, 200]
        assert not all(call.done() for call in flood)
        assert {call.result().status for call in flood} == {400}


def test_the_cache_does_not_tell_one_tenant_what_another_has_asked(exported, options):
    with encoder_server(exported, *options) as (url, _):
        misses = []
        for key in "aaz":
            post(url, "a secret", key)
            misses.append(metrics(url, key)["ti_loader_cache_misses_totalresults"])
        assert misses == [2, 2, 3]


def test_a_key_is_revoked_although_the_first_read_of_the_new_file_failed(exported, options, tmp_path):
    with encoder_server(exported, *options, log=tmp_path / "log") as (url, process):
        client, server = Client(url, api_key="a"), psutil.Process(process.pid)
        client("a cat")
        limits = server.rlimit(psutil.RLIMIT_NOFILE)
        server.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
        write_keys(options[-1], z="zeta")
        client("a cat")
        server.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert post(url, "a cat", "a").status == 401
