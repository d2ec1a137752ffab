"""Letting Ctrl-C stop a module's loops. Python itself would act on it only once the call has returned.

Python's handler writes each signal's number to a socket at once, where a thread of ours is waiting for it.
"""

import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

STOP_LOOPS = "stop_loops"


class _Watcher:
    def __init__(self) -> None:
        self._reader, self.writer = socket.socketpair()
        self.writer.setblocking(False)
        self.stop: Callable[[], None] | None = None
        # Where the numbers went before, as under asyncio.
        self.theirs = -1
        threading.Thread(target=self._watch, name="opkiln-interrupts", daemon=True).start()

    def _watch(self) -> None:
        while numbers := self._reader.recv(64):
            if signal.SIGINT in numbers and (stop := self.stop):
                stop()
            with suppress(OSError):
                os.write(self.theirs, numbers)


@cache
def _watcher(pid: int) -> _Watcher:
    """Keyed on the process because a forked child has none of its parent's threads."""
    return _Watcher()


def interruptible(invoke: Callable[..., None], stop: Callable[[], None]) -> Callable[..., None]:
    """`stop` makes the call fail at the next step of a loop. Python then raises KeyboardInterrupt."""

    def watched(*arguments: Any) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return invoke(*arguments)
        watcher = _watcher(os.getpid())
        watcher.theirs = signal.set_wakeup_fd(-1)
        try:
            watcher.stop = stop
            signal.set_wakeup_fd(watcher.writer.fileno(), warn_on_full_buffer=False)
            return invoke(*arguments)
        finally:
            watcher.stop = None
            signal.set_wakeup_fd(watcher.theirs)

    return watched
