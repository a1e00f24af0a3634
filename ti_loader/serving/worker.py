"""Runs one process of the server, which opens the export and answers HTTP until it is stopped or its encoder fails."""

import asyncio
import gc
import logging
import os
import socket
import time
from collections.abc import Callable

import onnxruntime
import uvicorn

from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.running.conditioner import Conditioner
from ti_loader.onnx.running.devices import usable_device
from ti_loader.serving import protocol
from ti_loader.serving.app import App
from ti_loader.serving.connections import HttpConnection
from ti_loader.serving.keys import ApiKeys
from ti_loader.serving.settings import STOP_SECONDS, ServerSettings

IDLE_SECONDS = 75  # Longer than a load balancer's usual 60, so that it is the one to close a connection.
LAST_CALL_SECONDS = 1  # How long open connections may still bring a request, once the worker is stopping.


def work(
    settings: ServerSettings, export: ExportFolder, device: str, listener: socket.socket, wait: Callable[[], object]
) -> None:
    """Serve on a bound socket. `wait` is called once the worker is ready, before it listens."""
    keys = ApiKeys(settings.keys, os.environ.get(protocol.KEY_VARIABLE))
    place = usable_device(device, export.manifest.dtype, max(1, _cores() // len(settings.devices)))
    if place.kind == "cuda":
        onnxruntime.preload_dlls()  # It finds CUDA's libraries among NVIDIA's wheels.
    app = App(settings, keys, export, Conditioner(export, place, settings.cache_size))
    gc.freeze()  # What is loaded stays, so the collector need not walk it again and again.
    gc.set_threshold(10_000)
    wait()
    _Server(app).run([listener])
    if app.handler.batcher.failure:
        logging.getLogger(__name__).error(
            "The encoder has failed, so the server has stopped. %s", app.handler.batcher.failure
        )
        os._exit(1)  # An ordinary exit would wait for the encoder's thread, which may hang.


def _cores() -> int:
    """How many cores all the workers may use together."""
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(chosen)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Server(uvicorn.Server):
    """Uvicorn's server, with a periodic check of deadlines, and a shutdown that loses no request."""

    def __init__(self, app: App) -> None:
        config = uvicorn.Config(
            app,
            http=HttpConnection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=STOP_SECONDS,
        )
        super().__init__(config)
        self._app = app

    async def main_loop(self) -> None:
        self._watching = asyncio.create_task(self._watch())  # It goes on during the shutdown.
        await super().main_loop()

    async def _watch(self) -> None:
        while True:
            now, app = time.monotonic(), self._app
            for connection in list(self.server_state.connections):
                assert isinstance(connection, HttpConnection)
                connection.watch(now, is_memory_short=app.handler.is_memory_short)
            app.handler.batcher.watch()
            app.metrics.count_stale()
            self.should_exit = self.should_exit or bool(app.handler.batcher.failure)
            await asyncio.sleep(0.25)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Refuse new connections at once. Closing an open one could lose a request that is on its way."""
        if self._app.handler.batcher.failure:
            await asyncio.sleep(LAST_CALL_SECONDS)  # `/health` says so meanwhile.
        self._app.is_stopping = True
        for server in self.servers:
            server.close()
        for listener in sockets or ():
            listener.close()
        last_call = time.monotonic() + LAST_CALL_SECONDS
        while time.monotonic() < last_call and not self.force_exit:
            await asyncio.sleep(0.05)
            if not self.server_state.connections:
                break
        await super().shutdown(sockets)
