"""Runs a function over many items on a pool of threads, with a progress bar if that takes over a second."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

THREADS = 32


def each[T, R](job: Callable[[T], R], items: Sequence[T], *, label: str | None = None, threads: bool = True) -> list[R]:
    """Call `job` on every item, and return the results in order. The first error cancels the calls not yet begun.

    Args:
        job: The function to call.
        items: Its arguments, one for each call.
        label: The text of the progress bar. Without one, no bar is shown.
        threads: Whether to run the calls at the same time. Otherwise they run in turn on the caller's thread.
    """
    if len(items) < 2:
        return list(map(job, items))
    pool = ThreadPoolExecutor(THREADS)
    try:
        results = pool.map(job, items) if threads else map(job, items)
        return _with_bar(results, label, len(items)) if label else list(results)
    finally:
        pool.shutdown(cancel_futures=True)


def _with_bar[R](results: Iterator[R], label: str, total: int) -> list[R]:
    """Collect the results. tqdm is imported only after a second, since that takes longer than most work does."""
    done, start = [], time.monotonic()
    for result in results:
        done.append(result)
        if time.monotonic() - start > 1 and len(done) < total:
            from tqdm.auto import tqdm

            return [*done, *tqdm(results, desc=label, initial=len(done), total=total, leave=False)]
    return done
