"""Starts the server's workers, and sees that they all stop together."""

import logging
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from ti_loader.errors import BadValueError, TILoaderError, needs_extra
from ti_loader.onnx.folder import ExportFolder
from ti_loader.serving import protocol
from ti_loader.serving.keys import ApiKeys
from ti_loader.serving.settings import METRICS_VARIABLE, STOP_SECONDS, ServerSettings

with needs_extra("serve"):
    from ti_loader.onnx.running.conditioner import recipe_of
    from ti_loader.onnx.running.devices import usable_device
    from ti_loader.serving import worker

LOOPBACK = ("127.0.0.1", "::1", "localhost")
_KILL_SECONDS = STOP_SECONDS + 4  # After this, a worker that was told to stop is killed.
_log = logging.getLogger(__name__)


def serve(settings: ServerSettings) -> None:
    """Serve until interrupted or terminated. Raises `TILoaderError` if it cannot start, or once a worker has failed."""
    if ApiKeys(settings.keys, os.environ.get(protocol.KEY_VARIABLE)).is_open and settings.host not in LOOPBACK:
        raise BadValueError(
            f"Other machines could reach {settings.host}, so it needs an API key. Set {protocol.KEY_VARIABLE}, or "
            "give --keys."
        )
    export = ExportFolder(settings.folder)  # Every worker gets this one's manifest, and so the same weights.
    recipe_of(export)
    usable_device(settings.devices[0], export.manifest.dtype)
    with _bound(settings.host, settings.port) as listener, suppress(KeyboardInterrupt):
        _set_up_process()
        if "://" not in (place := settings.registry.location) and not os.path.isdir(place):
            _log.warning("There is no registry at %s yet, so every reference is unknown.", place)
        if len(settings.devices) == 1:
            worker.work(settings, export, settings.devices[0], listener, lambda: _announce(listener))
        else:
            _supervise(settings, export, listener)


def _set_up_process() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _bound(host: str, port: int) -> socket.socket:
    """A socket that does not listen yet, so that connections are refused until every worker is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):  # Otherwise megabytes in the kernel hide a slow reader's progress.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 128 << 10)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise BadValueError(f"Cannot listen on {host} port {port} ({error}). Give another --host or --port.") from error
    return listener


def _announce(listener: socket.socket) -> None:
    """Begin to accept connections, and log the address."""
    try:
        listener.listen()
    except OSError as error:  # Another program has taken the port while the export was loading.
        raise BadValueError(f"Cannot listen on port {listener.getsockname()[1]} ({error}). Give another.") from error
    _log.info("Serving on %s port %d.", *listener.getsockname()[:2])


def _supervise(settings: ServerSettings, export: ExportFolder, listener: socket.socket) -> None:
    """Run a process for each worker. They share the socket, and each has its own queue and caches."""
    context, children, pipes = multiprocessing.get_context("spawn"), [], []
    with tempfile.TemporaryDirectory(prefix="ti_loader_metrics_") as folder:
        os.environ[METRICS_VARIABLE] = folder
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Workers inherit this, and are stopped from here instead.
            for device in settings.devices:
                ours, theirs = context.Pipe()
                child = context.Process(target=_child, args=(settings, export, device, listener, theirs))
                child.start()
                theirs.close()
                children.append(child)
                pipes.append(ours)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            _wait_until_ready(pipes)
            _announce(listener)
            listener.close()  # Otherwise connections would queue up here while the workers stop.
            for pipe in pipes:
                pipe.send(None)
            wait([child.sentinel for child in children])
            raise TILoaderError("A worker has ended, so the server has stopped. The log above may have the cause.")
        finally:
            _stop(children)


def _wait_until_ready(pipes: list[Connection[object, object]]) -> None:
    """Wait for each worker to send None, which means ready. Raise if one sends an error or dies."""
    loading = set(pipes)
    while loading:
        wait(loading)
        for pipe in [pipe for pipe in loading if pipe.poll()]:
            try:
                error = pipe.recv()
            except EOFError, ConnectionError:
                error = "A worker died while it was loading. The log above may have the cause."
            if error:
                raise TILoaderError(error)
            loading.remove(pipe)


def _stop(children: Sequence[BaseProcess]) -> None:
    """Ask the workers to stop, and kill those that have not done so in time."""
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    for child in children:
        child.terminate()
    deadline = time.monotonic() + _KILL_SECONDS
    for child in children:
        child.join(max(0, deadline - time.monotonic()))
        child.kill()
        child.join()


def _child(
    settings: ServerSettings,
    export: ExportFolder,
    device: str,
    listener: socket.socket,
    pipe: Connection[object, object],
) -> None:
    """Run one worker in a process of its own. It tells the parent through the pipe that it is ready, or its error."""

    def wait_for_the_others() -> None:
        pipe.send(None)
        pipe.recv()

    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        _set_up_process()
        threading.Thread(target=_follow_parent, daemon=True).start()
        try:
            worker.work(settings, export, device, listener, wait_for_the_others)
        except TILoaderError as error:
            pipe.send(str(error))
            sys.exit(1)


def _follow_parent() -> None:
    """Stop this worker once its parent is gone, however that ended."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    shutil.rmtree(os.environ[METRICS_VARIABLE], ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_KILL_SECONDS)
    os._exit(1)
