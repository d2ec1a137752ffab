"""One loaded copy of a GPU module's code, for one caller at a time."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import iree.runtime as rt
import numpy as np

from opkiln.errors import BackendError, InvalidValueError, UnsupportedError
from opkiln.runtime import cuda
from opkiln.runtime.connection import Connection
from opkiln.runtime.device_array import Block, DeviceArray
from opkiln.runtime.gpus import LONG_LOOPS, Gpu
from opkiln.runtime.host_code import CannotFollow
from opkiln.runtime.launch_plan import Planner
from opkiln.runtime.launcher import Call, Launcher
from opkiln.runtime.module_file import Manifest
from opkiln.runtime.session import loaded, variants
from opkiln.runtime.shapes import Shapes, integers, open_sizes
from opkiln.runtime.transfers import submit
from opkiln.signature import Array, TensorSpec

# A launcher has to load the kernels and the weights again, which shapes that come only once need not pay for.
CALLS_BEFORE_LAUNCHER = 1
_MOST_SHAPES = 16


@dataclass
class _Case:
    """What is known about the calls whose arguments have some shapes."""

    empty_results: Shapes | None  # For a batch of 0, which a GPU cannot launch.
    calls: int = 0
    direct: Call | None = None


@dataclass
class _Loaded:
    """All that a session holds on its device."""

    iree: "_Iree | None"
    launcher: Launcher | None = None
    cases: dict[Shapes, _Case] = field(default_factory=dict)


class GpuSession:
    """Runs `main`, which leaves its results in the device's memory: through IREE, or on CUDA with a launcher."""

    def __init__(self, code: Array, manifest: Manifest, gpu: Gpu) -> None:
        self._code, self._manifest, self._gpu, self._connection = code, manifest, gpu, gpu.connect()
        self._largest_batch = gpu.require(manifest.device_features)
        with self._connection.entered():
            self._loaded = _Loaded(_Iree(code, manifest, self._connection, gpu))

    def __del__(self) -> None:
        if hasattr(self, "_loaded"):
            self._connection.release(self, "_loaded")

    @property
    def launches_directly(self) -> bool:
        return any(case.direct for case in self._loaded.cases.values())

    def run(self, arrays: Sequence[Array | DeviceArray], shapes: Shapes) -> list[Array]:
        return list(map(np.asarray, self.run_on_device(arrays, shapes)))

    def run_on_device(self, arrays: Sequence[Array | DeviceArray], shapes: Shapes) -> list[DeviceArray]:
        gpu, theirs = self._gpu, self._connection.enter()
        try:
            case = self._loaded.cases.get(shapes) or self._check(shapes)
            if case.empty_results:
                return list(map(self._empty_result, case.empty_results, self._manifest.outputs))
            if case.calls == CALLS_BEFORE_LAUNCHER and self._connection.is_cuda:
                # IREE can go on with the module, even where there is no room for a second copy of its weights.
                with suppress(CannotFollow, BackendError, RuntimeError):
                    case.direct = self._direct_call(shapes)
            case.calls += 1
            inputs = [
                x if type(x) is DeviceArray and x.block.connection.gpu is gpu else self._upload(x) for x in arrays
            ]
            if case.direct:
                try:
                    return case.direct(inputs)
                except CannotFollow:
                    pass
            results = self._through_iree(inputs)
            # A plan that did not hold for a valid call would keep wasting time.
            case.direct = None
            return results
        finally:
            cuda.set_context(theirs)

    def _upload(self, array: Array | DeviceArray) -> DeviceArray:
        return DeviceArray.upload(self._connection, np.asarray(array))

    def _iree(self) -> "_Iree":
        if self._connection.has_failed:
            self._connection, self._loaded.iree = self._gpu.connect(), None
        if self._loaded.iree is None:
            self._loaded.iree = _Iree(self._code, self._manifest, self._connection, self._gpu)
        return self._loaded.iree

    def _check(self, shapes: Shapes) -> _Case:
        batch, variables = open_sizes(self._manifest.inputs, shapes)
        result_shapes, cases = self._iree().result_shapes(variables), self._loaded.cases
        if (batch or 0) > self._largest_batch or self._iree().loops_too_long(variables):
            raise self._gpu.refusal()
        for spec, shape in zip(self._manifest.inputs + self._manifest.outputs, shapes + result_shapes, strict=True):
            self._gpu.require_range(spec.name, math.prod(shape) * spec.dtype.itemsize)
        if len(cases) >= _MOST_SHAPES:
            del cases[next(iter(cases))]
        return cases.setdefault(shapes, _Case(result_shapes if batch == 0 else None))

    def _direct_call(self, shapes: Shapes) -> Call:
        planner = self._loaded.launcher.planner if self._loaded.launcher else Planner(self._code.data)
        plan = planner.plan(shapes, [spec.dtype for spec in self._manifest.inputs])
        launcher = self._loaded.launcher = self._loaded.launcher or Launcher(self._connection, planner)
        call = Call(launcher, plan, [spec.dtype for spec in self._manifest.outputs])
        if not any(None in spec.shape for spec in self._manifest.inputs):
            # No other shapes can come, so IREE's copy of the weights may go.
            self._loaded.iree = None
        return call

    def _through_iree(self, inputs: Sequence[DeviceArray]) -> list[DeviceArray]:
        iree, here = self._iree(), self._connection
        if any(x.block.lender is not None for x in inputs):
            # IREE has a stream of its own.
            cuda.wait()
        try:
            views = here.making_room(iree.main, [x.view() for x in inputs])
        except InvalidValueError:
            raise
        except (RuntimeError, ValueError):
            here.check_queue()
            raise
        if here.is_cuda:
            # IREE tells no address for memory from its pool, and a result may also be a part of an argument.
            blocks, commands = [Block.allocate(here, v.byte_length) for v in views], rt.HalCommandBuffer(here.device)
            for view, block in zip(views, blocks, strict=True):
                if view.byte_length:
                    commands.copy(view.get_buffer(), block.buffer, 0, 0, view.byte_length)
            submit(here.device, commands)
        else:
            blocks = [Block(here, view.get_buffer()) for view in views]
        results = zip(blocks, views, self._manifest.outputs, strict=True)
        return [DeviceArray(block, tuple(view.shape), spec.dtype) for block, view, spec in results]

    def _empty_result(self, shape: tuple[int, ...], spec: TensorSpec) -> DeviceArray:
        if 0 not in shape:
            raise UnsupportedError(f"on a GPU, {spec.name!r} cannot be computed from a batch of 0; use target 'cpu'")
        return self._upload(np.empty(shape, spec.dtype))


class _Iree:
    """The module as IREE's runtime has loaded it."""

    def __init__(self, code: Array, manifest: Manifest, connection: Connection, gpu: Gpu) -> None:
        functions, self.result_shapes = loaded(code, manifest, connection.device)
        self._main: Callable[..., None] = functions["main"]
        self._needs_long_loops = None if LONG_LOOPS in gpu.features else functions.get("needs_long_loops")

    def main(self, views: Sequence[Any]) -> list[Any]:
        self._main(variants(views), results := rt.VmVariantList(1))
        return [results.get_as_object(i, rt.HalBufferView) for i in range(len(results))]

    def loops_too_long(self, variables: Sequence[int]) -> bool:
        if self._needs_long_loops is None:
            return False
        self._needs_long_loops(integers(variables), answer := rt.VmVariantList(1))
        return bool(answer.get_variant(0))
