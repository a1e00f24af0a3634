"""Keeps a forked child from inheriting a lock that one of its parent's other threads holds."""

import os
import threading
from collections.abc import Callable


def fork_safe_lock() -> threading.RLock:
    """Make a lock that a fork waits for, so that the child never sees a change half made.

    The lock is never freed, so make it once, at the top of a module.
    """
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):  # Windows cannot fork.
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in every forked child. This suits locks that are held too long for a fork to wait."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
