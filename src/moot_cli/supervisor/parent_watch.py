"""Kills a service that has outlived its supervisor.

A service stops by itself when its supervisor's pipe closes, but not while it is stuck in an
import, or in a handler that blocks its event loop.
"""

import os
import select
import signal
import time
from threading import Thread

MARGIN = 5  # Seconds beyond its grace that a service gets to exit.


def watch_parent(grace: float) -> None:
    if os.environ.get("MOOT_PARENT_PIPE") == "1" and hasattr(select, "poll"):
        Thread(target=_kill_after_parent, args=[grace + MARGIN], daemon=True).start()


def _kill_after_parent(timeout: float) -> None:
    pipe = select.poll()
    pipe.register(0, select.POLLHUP)
    pipe.poll()
    time.sleep(timeout)
    # The group is ours to end only if we lead it.
    os.kill(0 if os.getpgrp() == os.getpid() else os.getpid(), signal.SIGKILL)
