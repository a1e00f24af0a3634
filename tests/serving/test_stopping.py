"""However the server ends, it loses no request that it took, and leaves no process."""

import http.client
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest
import urllib3

from tests.serving.helpers import connected, eventually, metrics, post
from tests.support.oracle import assert_same, expected
from tests.support.servers import encoder_server
from ti_loader import TILoaderError
from ti_loader.cli import main
from ti_loader.serving import Client

WORKERS = pytest.mark.parametrize("workers", [1, 2])


def is_refused(url):
    try:
        connected(url).close()
    except ConnectionError:
        return True
    return False


def assert_gone(processes):
    eventually(lambda: not [own for own in processes if own.is_running() and own.status() != psutil.STATUS_ZOMBIE])


@WORKERS
def test_sigterm_refuses_new_connections_and_answers_all_that_it_took(workers, exported, tmp_path, fault):
    options, log = ("--registry", tmp_path, "--workers", workers), tmp_path / "log"
    with encoder_server(exported, *options, FAULT_FILE=fault, log=log) as (url, process), ThreadPoolExecutor(8) as pool:
        family = psutil.Process(process.pid).children(recursive=True)
        kept = http.client.HTTPConnection(urlsplit(url).netloc)
        kept.request("GET", "/health")
        kept.getresponse().read()
        fault.write_text("wait")
        calls = [pool.submit(Client(url), "a cat") for _ in range(8)]
        eventually(lambda: metrics(url)["ti_loader_queue_length"] == 8)
        process.terminate()
        eventually(lambda: is_refused(url))
        kept.request("POST", "/encode", '{"prompt": "it was on its way"}')
        fault.write_text("")
        late = kept.getresponse()
        assert (late.status, late.headers["Connection"], len(late.read()) > 1000) == (200, "close", True)
        assert_same([call.result()["prompt_embeds"] for call in calls], expected("a cat") * 8, 2e-5)
        assert process.wait(60) == 0
        assert_gone(family)
    assert ["Serving on 127.0.0.1" in line for line in log.read_text().splitlines()] == [True]
    with pytest.raises(TILoaderError, match="Cannot reach the server"):
        Client(url)("a cat")


def test_an_encoder_that_fails_for_good_makes_the_server_unhealthy_and_then_exit(exported, tmp_path, fault):
    with encoder_server(exported, "--registry", tmp_path, FAULT_FILE=fault, log=tmp_path / "log") as (url, process):
        fault.write_text("fail")
        assert post(url, "a cat").status == 503
        assert urllib3.request("GET", f"{url}/health", retries=False).status == 503
        assert process.wait(60) == 1
    assert "illegal memory access" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("victim", ["parent", "worker", "encoder", "stopped worker"])
def test_when_one_process_ends_they_all_do(victim, exported, tmp_path, fault):
    options = "--registry", tmp_path, "--workers", 2
    with encoder_server(exported, *options, FAULT_FILE=fault, log=tmp_path / "log") as (url, process):
        family = psutil.Process(process.pid).children(recursive=True)
        eventually(lambda: sum(bool(child.net_connections()) for child in family) == 2)
        assert {own.laddr.ip for child in family for own in child.net_connections()} == {"127.0.0.1"}
        if victim == "encoder":
            fault.write_text("fail")
            assert post(url, "a cat").status == 503
        elif victim == "stopped worker":
            next(child for child in family if child.net_connections()).terminate()
        else:
            (process if victim == "parent" else next(child for child in family if child.net_connections())).kill()
        assert process.wait(60) == (-signal.SIGKILL if victim == "parent" else 1)
        assert_gone(family)
        assert is_refused(url)


@pytest.mark.parametrize(("what", "message"), [("die on opening", "died while"), ("refuse to open", "cannot open")])
def test_a_worker_that_cannot_load_stops_the_server(what, message, exported, tmp_path, fault):
    fault.write_text(what)
    options = "--registry", tmp_path, "--workers", 2
    with encoder_server(exported, *options, FAULT_FILE=fault, log=tmp_path / "log", wait=False) as (_, process):
        assert process.wait(60) == 1
    printed = " ".join((tmp_path / "log").read_text().split())
    assert message in printed and "Traceback" not in printed


def test_a_port_that_is_taken_is_an_error(exported, tmp_path, capsys):
    with encoder_server(exported, "--registry", tmp_path) as (url, _):
        assert main(["serve", str(exported), "--registry", str(tmp_path), "--port", str(urlsplit(url).port)]) == 1
    assert "Cannot listen" in capsys.readouterr().err
