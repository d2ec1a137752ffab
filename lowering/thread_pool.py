"""Threads that share a kernel's items with the thread that calls it.

IREE's own workers take about 60 microseconds to be handed a call and to hand it back, while the caller sleeps. Here
the caller starts at once, and workers that are awake join within a microsecond. Each member has a share of the items,
the same from call to call, and then takes what is left of the others'. So nobody waits for a worker that is late.

`scripts/generate.py` compiles this for `runtime/`. All that a kernel knows of it is `Job`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import func, llvm

from opkiln.dialects.stablehlo import mlir, program
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering import iree
from opkiln.lowering.kernels import calls, code
from opkiln.lowering.kernels.code import INT64, Condition, Function, Index, Int, Pointer, Word, branch, less, loop
from opkiln.lowering.kernels.cpu.dispatch import CpuDispatcher
from opkiln.lowering.kernels.cpu.executable import Job
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.units import VectorUnit
from opkiln.lowering.targets import Target

_LIBC = ("calloc", "clock_gettime", "pthread_create", "sched_yield", "sem_init", "sem_post", "sem_wait")
_CLOCK_MONOTONIC = 1
# How long a thread looks for work before it sleeps: enough to span the Python between two calls.
_AWAKE_NANOSECONDS = 300_000
# A job that is worth no more threads than this takes about as long as a worker does to wake.
_SHORT_JOB = 32
# Words that different threads write lie this far apart, since cores fetch lines in pairs.
_APART = 2 * code.LINE


def _call(address: Index, *words: Index) -> Int:
    """A placeholder for a call by address, which `_make_calls` puts in once IREE's checks are past."""
    operands = [Pointer.at(address).value, *map(code.raw, words)]
    return Int(
        code.call_op("llvm.call_intrinsic", code.word_type(), operands, intrin=ir.StringAttr.get("llvm.opkiln.call"))
    )


def _make_calls(bytecode: bytes) -> bytes:
    with program.new_context(), ir.Location.unknown():
        module = ir.Module.parse(bytecode)
        for op in ir.get_ops_of_type(module, llvm.CallIntrinsicOp):
            with ir.InsertionPoint(op):
                op.results[0].replace_all_uses_with(code.call_op("llvm.call", code.word_type(), list(op.operands)))
            op.erase()
        return program.bytecode(module)


class _Record:
    """Named words at an address."""

    groups: tuple[tuple[str, ...], ...]

    def __init__(self, address: Index) -> None:
        self.address = address

    def __getattr__(self, name: str) -> Word:
        place = next((i, group.index(name)) for i, group in enumerate(self.groups) if name in group)
        return Word(self.address + (place[0] * _APART + place[1] * 8))


class _Member(_Record):
    """Its share is the `left` items before `end`. A worker's scratch follows this record."""

    groups = (("left", "end"), ("is_asleep", "pool", "rank", "thread"), ("seconds", "nanoseconds"), ("semaphore",))
    size = len(groups) * _APART


class _Pool(_Record):
    """Its members follow this record, `pitch` apart. The first is whichever thread has taken the pool."""

    groups = (
        ("fork", "size", "pitch", *_LIBC),
        ("is_taken", "last_end"),
        ("body", "arguments", "members", "grain"),
        ("undone",),
    )

    def member(self, rank: Index) -> _Member:
        return _Member(self.address + len(self.groups) * _APART + rank * self.pitch.load())

    def work(self, rank: Index, scratch: Index) -> None:
        """A late worker may see parts of two jobs. Once it holds items, their job cannot end, and so stays as it is."""
        members = self.members.load()
        for turn in loop(0, members):
            code.repeat(partial(self._take, self.member((rank + turn) % members), scratch))

    def _take(self, owner: _Member, scratch: Index) -> Condition:
        """Half of what is left: few pieces, of which the last are short."""
        left = owner.left.load()
        grain = self.grain.load()
        count = code.choose(less(left, 2 * grain), left, left // 2 // grain * grain)

        def run() -> None:
            start = owner.end.load() - left
            _call(self.body.load(), self.arguments.load(), scratch, start, start + count)
            branch(less(count, self.undone.subtract(count)), lambda: None, partial(self.wake, self.member(0)))

        branch(less(0, left), lambda: branch(owner.left.replace(left, left - count), run))
        return less(0, left)

    def wake(self, member: _Member) -> None:
        def post() -> None:
            _call(self.sem_post.load(), member.semaphore.address)

        branch(less(0, member.is_asleep.load()), lambda: branch(member.is_asleep.replace(1, 0), post))

    def wait(self, member: _Member, must: Callable[[], Condition], yields: bool) -> None:
        """Watch for a while, and then sleep until woken. The wait may not be over even then."""
        deadline = self.now(member) + _AWAKE_NANOSECONDS

        def watch() -> Condition:
            if yields:
                _call(self.sched_yield.load())
            return less(self.now(member), deadline) & must()

        def block() -> None:
            _call(self.sem_wait.load(), member.semaphore.address)

        def sleep() -> None:
            member.is_asleep.store(1)
            # Either `must` now sees the news, or the thread that brings it sees that this one sleeps.
            code.fence()
            branch(must(), block)
            member.is_asleep.store(0)

        code.repeat(watch)
        branch(must(), sleep)

    def now(self, member: _Member) -> Index:
        _call(self.clock_gettime.load(), _CLOCK_MONOTONIC, member.seconds.address)
        return member.seconds.load() * 1_000_000_000 + member.nanoseconds.load()


def _fork(address: Index) -> None:
    job = Job(*((Pointer.at(address) + i).load_index() for i in range(len(Job._fields))))
    pool, (body, arguments, scratch, items, threads, grain) = _Pool(job.pool), job[2:]
    members = code.smaller(pool.size.load(), threads)

    def alone() -> None:
        _call(body, arguments, scratch, 0, items)

    def is_undone() -> Condition:
        return less(0, pool.undone.load())

    def wait() -> Condition:
        # To yield here would give a whole time slice to any other process on this core.
        pool.wait(pool.member(0), is_undone, yields=False)
        return is_undone()

    def together() -> None:
        for word, value in ((pool.body, body), (pool.arguments, arguments), (pool.members, members)):
            word.store(value)
        pool.grain.store(grain)
        pool.undone.store(items)
        for rank in loop(0, members):
            member, end = pool.member(rank), (rank + 1) * items // members
            member.end.store(end)
            member.left.store(end - rank * items // members)
        code.fence()
        # A short job would be over before a worker woke. It wakes them only for the jobs that seem about to follow.
        is_busy = less(pool.now(pool.member(0)), pool.last_end.load() + _AWAKE_NANOSECONDS)
        for rank in loop(1, code.choose(code.some([is_busy, less(_SHORT_JOB, threads)]), members, 1)):
            pool.wake(pool.member(rank))
        pool.work(0, scratch)
        branch(is_undone(), partial(code.repeat, wait))
        pool.last_end.store(pool.now(pool.member(0)))
        pool.is_taken.store(0)

    branch(less(1, members), lambda: branch(pool.is_taken.replace(0, 1), together, alone), alone)


def _serve(address: Index) -> None:
    """A worker's whole life."""
    member = _Member(address)
    pool = _Pool(member.pool.load())

    def turn() -> Condition:
        pool.wait(member, lambda: less(member.left.load(), 1), yields=True)
        branch(less(0, member.left.load()), partial(pool.work, member.rank.load(), address + _Member.size))
        return less(0, pool.size.load())

    code.repeat(turn)


@dataclass(frozen=True)
class _Start(CpuKernel):
    """Operand: the pool's size, a worker's bytes of scratch, and the address of each of `_LIBC`.

    Gives the pool's address, or 0 without the memory. Workers inherit how IREE's dispatches treat subnormal numbers.
    One that cannot be started is only ever late.
    """

    name = "pool"
    fuses = False

    @property
    def cycles(self) -> float:
        return 1

    @property
    def items(self) -> Size:
        return 1

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        size, scratch, *addresses = [(operands[0] + i).load_index() for i in range(2 + len(_LIBC))]
        libc, pitch = dict(zip(_LIBC, addresses, strict=True)), scratch + _Member.size
        memory = _call(libc["calloc"], size + 1, pitch)
        pool = _Pool(code.ceil_div(memory, _APART) * _APART)

        def begin() -> None:
            fork = Function.define("fork", 1, _fork).address
            for name, value in {"fork": fork, "size": size, "pitch": pitch, **libc}.items():
                getattr(pool, name).store(value)
            serving = Function.define("serve", 1, _serve).address
            for rank in loop(0, size):
                member = pool.member(rank)
                member.pool.store(pool.address)
                member.rank.store(rank)
                _call(libc["sem_init"], member.semaphore.address, 0, 0)
            for rank in loop(1, size):
                member = pool.member(rank)
                _call(libc["pthread_create"], member.thread.address, 0, serving, member.address)

        branch(less(0, memory), begin)
        output.memory.store_index(pool.address)


def compiled(target: Target) -> bytes:
    """A module whose `main` starts a thread pool. Its reflection names the C library's functions that it takes."""
    assert target.unit
    with program.new_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            main = func.FuncOp("main", ([mlir.tensor_type((2 + len(_LIBC),), INT64)], [mlir.tensor_type((1,), INT64)]))
        main.attributes["iree.reflection"] = ir.DictAttr.get({"libc": ir.StringAttr.get(" ".join(_LIBC))})
        with ir.InsertionPoint(main.add_entry_block()):
            func.ReturnOp([calls.call(_Start(), [Tensor.of(main.arguments[0])], (1,), INT64).value])
        assert isinstance(target.unit, VectorUnit)
        CpuDispatcher(module, target.unit).run()
        return iree.compile_bytecode(program.bytecode(module), target.flags, _make_calls)
