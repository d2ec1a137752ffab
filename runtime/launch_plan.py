"""What a call of a CUDA module asks of the device, as a plain list of commands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from opkiln.runtime.flatbuffer import Table
from opkiln.runtime.host_code import CannotFollow, HostCode
from opkiln.runtime.shapes import Shapes
from opkiln.signature import DType

# What comes before the FlatBuffer of an executable.
_EXECUTABLE_HEADER = 64
_MOST_READS = 8
_ANSWERS = {b"hal.device.id": "cuda", b"hal.executable.format": "cuda-nvptx-fb"}


@dataclass(eq=False)
class Allocation:
    size: int


class Place(NamedTuple):
    """In a command buffer, a number may stand for memory that is named only when that is submitted."""

    memory: Allocation | int
    offset: int = 0


class Kernel(NamedTuple):
    ptx: bytes
    name: str
    block: tuple[int, ...]
    shared_bytes: int


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    constants: tuple[int, ...]


class Fill(NamedTuple):
    size: int
    pattern: int
    pattern_size: int


class Copy(NamedTuple):
    """To the first place from the second."""

    size: int


class Upload(NamedTuple):
    content: memoryview


class ExpectZero(NamedTuple):
    """The module reads these bytes, and the plan holds only if they are 0. So is the verdict of a valid call."""

    size: int


Command = tuple[Launch | Fill | Copy | Upload | ExpectZero, list[Place]]


class View(NamedTuple):
    place: Place
    size: int
    shape: tuple[int, ...]


class Plan(NamedTuple):
    commands: list[Command]
    inputs: list[Allocation]
    results: list[View]


class Planner:
    """Raises `CannotFollow` for a module that only IREE can run."""

    def __init__(self, code: memoryview) -> None:
        self._host_code, recorder = HostCode(code), _Recorder()
        self._host_code.initialize(recorder)
        # These fill the constants, once for all calls.
        self.setup, self.constants = recorder.commands, recorder.allocations

    def plan(self, shapes: Shapes, dtypes: Sequence[DType]) -> Plan:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        inputs, recorder = list(map(Allocation, sizes)), _Recorder()
        results = self._host_code.call("main", list(map(View, map(Place, inputs), sizes, shapes)), recorder)
        return Plan(recorder.commands, inputs, list(map(recorder.own, results)))


def _at(buffer: Place | None, offset: int, slot: int = 0) -> Place:
    return Place(slot, offset) if buffer is None else Place(buffer.memory, buffer.offset + offset)


def _in_groups(values: tuple[Any, ...], size: int) -> list[tuple[Any, ...]]:
    return [values[start : start + size] for start in range(0, len(values), size)]


@dataclass
class _Recorder:
    """Stands in for IREE's `hal` module. Commands will run in order on one stream, so fences mean nothing."""

    commands: list[Command] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)

    def own(self, result: View) -> View:
        """A result that is a part of an argument or of the constants becomes a copy."""
        if result.place.memory in self.allocations:
            return result
        self.commands.append((Copy(result.size), [place := self._allocate(result.size), result.place]))
        return result._replace(place=place)

    def _ignore(self, *_: Any, **__: Any) -> None:
        return None

    # The session has checked the arguments. IREE does not import constants in place on CUDA either.
    hal_buffer_assert = hal_buffer_view_assert = hal_allocator_import = _ignore
    hal_fence_create = hal_fence_join = hal_device_queue_barrier = hal_device_queue_dealloca = _ignore
    hal_command_buffer_execution_barrier = hal_command_buffer_finalize = hal_device_allocator = _ignore

    def hal_fence_await(self, *_: Any, lengths: list[int]) -> int:
        return 0

    def hal_devices_count(self) -> int:
        return 1

    def hal_devices_get(self, _: int) -> object:
        return self

    def hal_device_query_i64(self, _: Any, category: memoryview, key: memoryview) -> tuple[int, int]:
        if bytes(category) not in _ANSWERS:
            raise CannotFollow(f"a query of {bytes(category)!r}")
        return 1, int(fnmatchcase(_ANSWERS[bytes(category)], str(key, "utf-8")))

    def hal_executable_create(self, _: Any, __: int, ___: Any, content: memoryview, constants: Any) -> Any:
        executable = Table(content, _EXECUTABLE_HEADER)
        texts = [bytes(module.content(0)) for module in executable.tables(1)]
        return {
            each.text(1): Kernel(
                texts[each.numbers(0, "I")[0]], each.text(1), each.numbers(2, "3I"), *each.numbers(3, "I")
            )
            for each in executable.tables(0)
        }

    def hal_executable_lookup_function(self, executable: dict[str, Kernel], name: memoryview) -> Kernel:
        return executable[str(name, "utf-8")]

    def _allocate(self, size: int) -> Place:
        self.allocations.append(allocation := Allocation(size))
        return Place(allocation)

    def hal_allocator_allocate(self, *operands: Any) -> Place:
        return self._allocate(operands[4])

    def hal_device_queue_alloca(self, *operands: Any) -> Place:
        return self._allocate(operands[7])

    def hal_buffer_subspan(self, buffer: Place, offset: int, _: int) -> Place:
        return _at(buffer, offset)

    def hal_buffer_load(self, buffer: Place, offset: int, size: int) -> int:
        if sum(isinstance(work, ExpectZero) for work, _ in self.commands) >= _MOST_READS:
            raise CannotFollow("a loop that reads from the device")
        self.commands.append((ExpectZero(size), [_at(buffer, offset)]))
        return 0

    def hal_buffer_view_buffer(self, view: View) -> Place:
        return view.place

    def hal_buffer_view_dim(self, view: View, axis: int) -> int:
        return view.shape[axis]

    def hal_buffer_view_create(self, buffer: Place, offset: int, size: int, *rest: Any, lengths: list[int]) -> View:
        return View(_at(buffer, offset), size, rest[2:])

    def hal_ex_file_from_memory(self, *operands: Any) -> Any:
        content, offset, size = operands[3:6]
        return content[offset : offset + size]

    # The first four operands of a queue's functions are the device, the queue and two fences.
    def hal_device_queue_read(self, *operands: Any) -> None:
        content, start, buffer, offset, size = operands[4:9]
        self.commands.append((Upload(content[start : start + size]), [_at(buffer, offset)]))

    hal_device_queue_update = hal_device_queue_read

    def hal_device_queue_fill(self, *operands: Any) -> None:
        buffer, offset, size, pattern, pattern_size = operands[4:9]
        self.commands.append((Fill(size, pattern, pattern_size), [_at(buffer, offset)]))

    def hal_device_queue_copy(self, *operands: Any) -> None:
        source, start, target, offset, size = operands[4:9]
        self.commands.append((Copy(size), [_at(target, offset), _at(source, start)]))

    def hal_device_queue_execute(self, *operands: Any) -> None:
        self.commands += operands[4]

    def hal_device_queue_execute_indirect(self, *operands: Any, lengths: list[int]) -> None:
        table = [_at(buffer, offset) for buffer, offset, _ in _in_groups(operands[6:], 3)]
        for command, places in operands[4]:
            named = [_at(table[memory], at) if isinstance(memory, int) else Place(memory, at) for memory, at in places]
            self.commands.append((command, named))

    def hal_command_buffer_create(self, *_: Any) -> list[Command]:
        return []

    def hal_command_buffer_fill_buffer(self, commands: list[Command], *operands: Any) -> None:
        buffer, offset, size, slot, pattern, pattern_size = operands[:6]
        commands.append((Fill(size, pattern, pattern_size), [_at(buffer, offset, slot)]))

    def hal_command_buffer_update_buffer(self, commands: list[Command], *operands: Any) -> None:
        content, start, buffer, offset, size, slot = operands[:6]
        commands.append((Upload(content[start : start + size]), [_at(buffer, offset, slot)]))

    def hal_command_buffer_copy_buffer(self, commands: list[Command], *operands: Any) -> None:
        source_slot, target_slot, source, start, target, offset, size = operands[:7]
        commands.append((Copy(size), [_at(target, offset, target_slot), _at(source, start, source_slot)]))

    def hal_command_buffer_dispatch(self, commands: list[Command], *operands: Any, lengths: list[int]) -> None:
        kernel, grid, rest = operands[1], operands[2:5], operands[6:]
        constants, bindings = rest[: lengths[0]], _in_groups(rest[lengths[0] :], 5)
        places = [_at(buffer, offset, slot) for _, slot, buffer, offset, _ in bindings]
        commands.append((Launch(kernel, grid, constants), places))
