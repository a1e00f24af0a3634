"""Talking to a server as its callers do, well or badly."""

import json
import socket
import time
from urllib.parse import urlsplit

import urllib3
from prometheus_client.parser import text_string_to_metric_families


def metrics(url, key=""):
    """Each sample's value, by its name and its labels' values joined."""
    text = urllib3.request("GET", f"{url}/metrics", headers={"X-API-Key": key}).data.decode()
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {sample.name + "".join(sample.labels.values()): sample.value for sample in samples}


def post(url, prompt, key="", **fields):
    headers = {"X-API-Key": key}
    return urllib3.request(
        "POST", f"{url}/encode", json={"prompt": prompt, **fields}, headers=headers, retries=False, timeout=60
    )


def raw_request(prompt):
    body = json.dumps({"prompt": prompt}).encode()
    return b"POST /encode HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


def connected(url, data=b""):
    """A socket that has sent these bytes."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60)
    connection.sendall(data)
    return connection


def eventually(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)
