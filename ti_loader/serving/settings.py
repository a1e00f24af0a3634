"""Holds the options of `ti-loader serve`, which every worker receives."""

from dataclasses import dataclass
from pathlib import Path

from ti_loader.registry import Registry

STOP_SECONDS = 65  # How long a worker that is stopping goes on with the requests that it has.
METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # The folder through which several workers share their metrics.


@dataclass(frozen=True)
class ServerSettings:
    """The command's options. `workers` is the number of processes for each GPU, or for the CPU if `gpus` is 0."""

    folder: Path
    registry: Registry
    host: str
    port: int
    keys: Path | None
    gpus: int
    workers: int
    max_batch: int
    max_queue: int
    cache_size: int
    syntax: str | None

    @property
    def devices(self) -> list[str]:
        """The device of each worker."""
        return ([f"cuda:{number}" for number in range(self.gpus)] or ["cpu"]) * self.workers
