"""Clocks and tables for every benchmark."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor


def median(work, *, repeat=9, warm=1):
    """Seconds that one call of `work` takes."""
    return race({"": work}, repeat=repeat, warm=warm)[""]


def race(runners, *, repeat=9, warm=1):
    """Median seconds for each named function. They take turns, so that noise falls on all alike."""
    times = {name: [] for name in runners}
    for _ in range(warm + repeat):
        for name, work in runners.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken[warm:]) for name, taken in times.items()}


def heats(runners, *, rounds, repeat, warm):
    """As `race`, in turns of several calls: a library's idle threads spin for a while, and slow the next one."""
    medians = [{name: median(work, repeat=repeat, warm=warm) for name, work in runners.items()} for _ in range(rounds)]
    return {name: statistics.median(found[name] for found in medians) for name in runners}


def show(seconds):
    for limit, unit in ((1, "s"), (1e-3, "ms"), (0, "µs")):
        if seconds >= limit:
            return f"{float(f'{seconds / (limit or 1e-6):.3g}'):g} {unit}"
    return f"-{show(-seconds)}"


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def once(work):
    return median(work, repeat=1, warm=0)


def versus(work, ours, peer=None):
    """A row under `header("Work", "ti_loader", "Peer", "Times faster")`."""
    row(work, show(ours), *((show(peer), f"{peer / ours:,.{0 if peer > 10 * ours else 2}f}") if peer else ("", "")))


def apart(work, *arguments):
    """Call a function in a new process, whose memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()
