"""Calls that may crash or hang, made in worker processes. A replay uses these too, so they need no other package."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from enum import StrEnum
from multiprocessing.connection import Connection
from typing import Any, Protocol, Self, TypeVar

from opkiln.errors import UnavailableError, UnsupportedError

_T = TypeVar("_T")
_Item = TypeVar("_Item")
# GPU drivers do not survive a fork.
_PROCESSES = multiprocessing.get_context("spawn")
_TASKS_AHEAD = 3  # For each worker.
TIME_LIMIT = 120


class Fault(StrEnum):
    MISMATCH = "wrong result"
    ACCEPTED = "invalid input accepted"
    REFUSAL = "refusal"
    NO_DEVICE = "no device"
    ERROR = "error"
    CRASH = "crash"
    HANG = "hang"


class Trouble(Exception):
    """Why a call gave no result."""

    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(fault, message)
        self.fault, self.message = fault, message


class Attempt(Protocol):
    """Makes a call, and raises nothing but Trouble."""

    def __call__(self, function: Callable[..., _T], /, *arguments: Any) -> _T: ...


def in_process(function: Callable[..., _T], /, *arguments: Any) -> _T:
    try:
        return function(*arguments)
    except UnavailableError as error:
        raise Trouble(Fault.NO_DEVICE, str(error)) from None
    except UnsupportedError as error:
        raise Trouble(Fault.REFUSAL, str(error)) from None
    except Exception as error:
        raise Trouble(Fault.ERROR, f"{type(error).__name__}: {error}") from None


class _Worker:
    def __init__(self) -> None:
        self._pipe, theirs = _PROCESSES.Pipe()
        self._process = _PROCESSES.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def call(self, function: Callable[..., _T], arguments: tuple[Any, ...], seconds: float) -> _T | Trouble:
        try:
            self._pipe.send((function, arguments))
            self._pipe.recv()  # The clock starts once the worker has imported what it needs.
            if self._pipe.poll(seconds):
                answer: _T | Trouble = self._pipe.recv()
                return answer
        except (EOFError, OSError):
            status = self.stop()
            ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Trouble(Fault.CRASH, f"the process that checked it died: {ending}")
        self.stop()
        return Trouble(Fault.HANG, f"no answer within {seconds:g} s")

    def stop(self) -> int:
        """End the worker and any compiler that it has started, and give its exit status."""
        if self._process.pid:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # It may not have made its group yet.
        self._process.join()
        return self._process.exitcode or 0


def _serve(pipe: Connection) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = pipe.recv()
            pipe.send(None)
            try:
                pipe.send(in_process(function, *arguments))
            except Trouble as trouble:
                pipe.send(trouble)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


class Pool:
    """Up to `size` workers, which start when first needed. One that is lost is replaced."""

    def __init__(self, size: int, seconds: float = TIME_LIMIT) -> None:
        self._size, self._seconds = size, seconds
        self._turns, self._lock = threading.Semaphore(size), threading.Lock()
        self._threads = ThreadPoolExecutor(2 * size)
        self._idle: list[_Worker] = []
        self._living: set[_Worker] = set()
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
            while self._living:
                self._living.pop().stop()
        self._threads.shutdown(cancel_futures=True)

    def attempt(self, function: Callable[..., _T], /, *arguments: Any) -> _T:
        with self._turns:
            with self._lock:
                if self._is_closed:
                    raise RuntimeError("the pool is closed")
                worker = self._idle.pop() if self._idle else _Worker()
                self._living.add(worker)
            answer = worker.call(function, arguments, self._seconds)
            with self._lock:
                if isinstance(answer, Trouble) and answer.fault in (Fault.CRASH, Fault.HANG):
                    self._living.discard(worker)
                else:
                    self._idle.append(worker)
        if isinstance(answer, Trouble):
            raise answer
        return answer

    def map(self, task: Callable[[_Item], _T], items: Iterable[_Item]) -> Iterator[_T]:
        """Run tasks that make attempts side by side. Only a few items are taken ahead, since they can be large."""
        pending: deque[Future[_T]] = deque()
        for item in items:
            pending.append(self._threads.submit(task, item))
            while pending and (pending[0].done() or len(pending) > _TASKS_AHEAD * self._size):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
