"""Runs a function over many items on a pool of threads, with a progress bar if that takes over a second."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

THREADS = 32
T = TypeVar("T")
R = TypeVar("R")


def each(job: Callable[[T], R], items: Sequence[T], *, label: str | None = None, threads: bool = True) -> list[R]:
    """Call `job` on every item, and return the results in order. The first error cancels the calls not yet begun.

    Args:
        job: The function to call.
        items: Its arguments, one for each call.
        label: The text of the progress bar. Without one, no bar is shown.
        threads: Whether to run the calls at the same time. Otherwise they run in turn on the caller's thread.
    """
    if len(items) < 2:
        return list(map(job, items))
    from tqdm.auto import tqdm

    pool = ThreadPoolExecutor(THREADS)
    try:
        results = pool.map(job, items) if threads else map(job, items)
        return list(tqdm(results, desc=label, total=len(items), delay=1, leave=False) if label else results)
    finally:
        pool.shutdown(cancel_futures=True)
