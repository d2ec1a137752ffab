"""An open Vulkan or CUDA device."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol, TypeVar

import iree.runtime as rt

from opkiln.errors import UnavailableError
from opkiln.runtime import cuda, devices
from opkiln.runtime.transfers import Staging, submit

_T = TypeVar("_T")
# For each API, the process that started its driver.
started_in: dict[str, int] = {}


class Openable(Protocol):
    api: str
    index: int


class Connection:
    """An open device. It closes when the last module and the last array on it are gone."""

    def __init__(self, gpu: Openable, open_device: Callable[[], Any]) -> None:
        self.gpu, self.is_cuda, self.has_failed, self._pid = gpu, gpu.api == "cuda", False, os.getpid()
        # Freed buffers with their addresses, by size. IREE's own cache would free each of them twice on CUDA.
        self.spares: defaultdict[int, list[tuple[Any, int]]] = defaultdict(list)
        theirs = cuda.current_context() if self.is_cuda else None
        try:
            self.device = open_device()
            self._context = cuda.current_context() if self.is_cuda else None
        finally:
            cuda.set_context(theirs)

    def enter(self) -> int | None:
        """Make the device ready for the calling thread. Gives the context to set afterwards.

        CUDA works on a thread's current context, which is also the current device of PyTorch and other libraries.
        """
        if self._pid != os.getpid():
            refuse_after_fork(self.gpu.api)
        if not self._context or (theirs := cuda.current_context()) == self._context:
            return None
        cuda.set_context(self._context)
        return theirs

    @contextmanager
    def entered(self) -> Iterator[None]:
        theirs = self.enter()
        try:
            yield
        finally:
            cuda.set_context(theirs)

    def release(self, owner: object, attribute: str) -> None:
        """For a finalizer, which may run on any thread: drop what an attribute holds of this device's."""
        if sys.is_finalizing() or self._pid != os.getpid():
            devices.keep_forever((self, getattr(owner, attribute)))
            return
        with self.entered():
            setattr(owner, attribute, None)
            self.trim()

    def trim(self) -> None:
        """Give back the memory that is kept for reuse."""
        self.spares.clear()

    def making_room(self, function: Callable[..., _T], *arguments: Any) -> _T:
        try:
            return function(*arguments)
        except (RuntimeError, MemoryError) as error:
            if "CUDA_ERROR_OUT_OF_MEMORY" not in str(error):
                raise
        self.trim()
        return function(*arguments)

    def wait_for_all_streams(self) -> None:
        if not sys.is_finalizing() and self._pid == os.getpid():
            with self.entered():
                cuda.driver().cuCtxSynchronize()

    def check_queue(self) -> None:
        """After one launch that CUDA refuses, IREE's queue fails all later work. The device is then opened anew.

        That cannot help after a fault within a kernel, which ends CUDA for the whole process.
        """
        if self.is_cuda and not cuda.driver().cuCtxSynchronize():
            try:
                submit(self.device, rt.HalCommandBuffer(self.device))
            except (RuntimeError, ValueError):
                self.has_failed = True
                self.trim()

    @cached_property
    def staging(self) -> Staging:
        return Staging(self.device)

    def has_vulkan_feature(self, name: str) -> bool:
        """The bindings have no such query, but the module of IREE's that compiled code calls does."""
        module = rt.create_hal_module(devices.instance(), self.device)
        context = rt.VmContext(devices.instance(), [module])
        index, device, arguments, answer = (rt.VmVariantList(3) for _ in range(4))
        index.push_int(0)
        context.invoke(module.lookup_function("devices.get"), index, device)
        arguments.push_ref(device.get_as_ref(0))
        for text in (b"vulkan.feature", name.encode()):
            buffer = rt.VmBuffer(len(text))
            memoryview(buffer)[:] = text
            arguments.push_ref(buffer)
        context.invoke(module.lookup_function("device.query.i64"), arguments, answer)
        return bool(answer.get_variant(1))


def refuse_after_fork(api: str) -> None:
    if started_in.get(api, os.getpid()) != os.getpid():
        raise UnavailableError(
            f"this process was forked after its parent had started {api}, whose drivers do not survive a fork. "
            "Start workers with the 'spawn' or 'forkserver' method, or fork before the first use of the device"
        )
