"""S3 servers on loopback, and a proxy that counts requests and injects faults."""

import http.client
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

import psutil

MINIO = shutil.which("minio", path=f"{Path(__file__).parents[2] / '.minio' / 'bin'}{os.pathsep}{os.environ['PATH']}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(url, process, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and process.poll() is None:
        with suppress(OSError), urlopen(url, timeout=5):
            return
        time.sleep(0.02)
    raise RuntimeError(f"{url} did not come up")


@contextmanager
def moto_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    finally:
        server.stop()


@contextmanager
def minio_server():
    address = f"127.0.0.1:{free_port()}"
    settings = {"MINIO_ROOT_USER": "testing", "MINIO_ROOT_PASSWORD": "testingtesting"}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    with tempfile.TemporaryDirectory() as data:
        command = [MINIO, "server", "--quiet", "--address", address, "--certs-dir", f"{data}/certs", f"{data}/store"]
        process = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL)
        try:
            wait_for(f"http://{address}/minio/health/cluster", process)
            yield f"http://{address}"
        finally:
            process.kill()
            process.wait()


@dataclass
class Reply:
    """`cut` sends half the body, and `pause` comes before each `piece` of it. A status of 0 sends no reply at all."""

    status: int
    body: bytes = b""
    headers: tuple = ()
    cut: bool = False
    pause: float = 0
    piece: int = 1 << 40


def s3_error(status, code, message=None):
    return Reply(status, f"<Error><Code>{code}</Code><Message>{message or code}</Message></Error>".encode())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        reply = self.server.answer(self)
        self.close_connection = reply.cut or not reply.status
        if reply.status:
            self.send_response_only(reply.status)
            for name, value in ({"content-length": len(reply.body)} | dict(reply.headers)).items():
                self.send_header(name, value)
            self.end_headers()
            body = b"" if self.command == "HEAD" else reply.body[: len(reply.body) // 2] if reply.cut else reply.body
            for start in range(0, len(body), reply.piece):
                time.sleep(reply.pause)
                self.wfile.write(body[start : start + reply.piece])

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = serve


class Server(ThreadingHTTPServer):
    """Answers each request with `answer(request)`, and lists them in `requests`."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Proxy(Server):
    """Passes requests on, unless `fault(request)` gives a reply of its own."""

    def __init__(self, target):
        super().__init__()
        self.target, self.fault = urlsplit(target).netloc, lambda request: None

    def answer(self, request):
        return self.fault(request) or self.forward(request)

    def forward(self, request):
        connection = http.client.HTTPConnection(self.target)
        headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
        connection.request(request.command, request.path, request.body or None, headers)
        reply = connection.getresponse()
        kept = [(name.lower(), value) for name, value in reply.getheaders()]
        kept = tuple(header for header in kept if header[0] not in ("connection", "transfer-encoding"))
        result = Reply(reply.status, reply.read(), kept)
        connection.close()
        return result


@contextmanager
def encoder_server(export, *options, log=None, wait=True, **variables):
    """`ti-loader serve` on loopback, where it cannot import PyTorch. Yields its address and its process."""
    port = free_port()
    command = [sys.executable, "-m", "ti_loader", "serve", export, "--port", port, *options]
    paths = os.pathsep.join(filter(None, [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]))
    settings = os.environ | {"PYTHONPATH": paths} | {name: str(value) for name, value in variables.items()}
    with open(log, "wb") if log else nullcontext() as errors:
        process = subprocess.Popen(list(map(str, command)), env=settings, stderr=errors, start_new_session=True)
    try:
        if wait:
            wait_for(f"http://127.0.0.1:{port}/health", process)
        yield f"http://127.0.0.1:{port}", process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def memory_of(process):
    """The resident bytes of a process and its children."""
    head = psutil.Process(process.pid)
    return sum(member.memory_info().rss for member in (head, *head.children(recursive=True)))
