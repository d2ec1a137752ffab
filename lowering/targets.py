"""What can be compiled for. Vulkan and CUDA would each be a Target with its own flags and rewrites."""

from collections.abc import Collection
from dataclasses import dataclass

from opkiln.dialects.declare import suggestion
from opkiln.errors import InvalidValueError, UnsupportedError
from opkiln.lowering.kernels import units
from opkiln.lowering.kernels.units import VectorUnit
from opkiln.lowering.rewrites.driver import Rewrite
from opkiln.lowering.rewrites.iree_faults import CPU_FAULTS

TARGETS = ("cpu", "vulkan", "cuda")


@dataclass(frozen=True)
class Target:
    name: str
    arch: str
    machine: str
    # All that the code may use, so that a check of these is a full check.
    features: tuple[str, ...]
    flags: tuple[str, ...]
    # Ways around IREE's faults, for the ops that its own code generator gets.
    workarounds: tuple[Rewrite, ...]
    unit: VectorUnit | None


def _cpu(arch: str, machine: str, llvm_cpu: str, features: str, unit: VectorUnit) -> Target:
    # Prefetching for a write needs no check: the few processors with AVX2 that lack it take it as a no-op.
    used = features.split() + ["prfchw"] * ("avx2" in features)
    flags = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={machine}-unknown-linux-gnu",
        f"--iree-llvmcpu-target-cpu={llvm_cpu}",
        f"--iree-llvmcpu-target-cpu-features={','.join(f'+{name}' for name in used)}",
        "--iree-llvmcpu-debug-symbols=false",
    )
    return Target("cpu", arch, machine, tuple(features.split()), flags, tuple(CPU_FAULTS), unit)


_V2 = "sse4.2 popcnt"
_V3 = f"{_V2} avx2 fma f16c"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"
# For each machine, from the slowest to the fastest.
CPUS = {
    target.arch: target
    for target in (
        _cpu("x86-64-v2", "x86_64", "x86-64-v2", _V2, units.SSE),
        _cpu("x86-64-v3", "x86_64", "x86-64-v3", _V3, units.AVX2),
        _cpu("x86-64-v4", "x86_64", "x86-64-v4", _V4, units.AVX512),
        _cpu("x86-64-v4-vnni", "x86_64", "x86-64-v4", f"{_V4} avx512vnni", units.AVX512_VNNI),
        _cpu("aarch64", "aarch64", "generic", "neon", units.NEON),
        _cpu("aarch64-dotprod", "aarch64", "generic", "neon dotprod", units.NEON_DOT),
    )
}


def runnable(machine: str, features: Collection[str]) -> list[Target]:
    """The CPU targets that such a processor can run, the fastest last."""
    return [cpu for cpu in CPUS.values() if cpu.machine == machine and all(f in features for f in cpu.features)]


def find(name: str, arch: str | None, machine: str, features: Collection[str]) -> Target:
    """Without `arch`, the best target for a processor of that machine and those features."""
    if name not in TARGETS:
        raise InvalidValueError(f"target must be one of {', '.join(TARGETS)}, got {name!r}")
    if name != "cpu":
        raise UnsupportedError(f"this release has no {name} back end; use target 'cpu'")
    if arch in (None, "host"):
        if not (options := runnable(machine, features)):
            raise UnsupportedError(f"cannot compile for this {machine} processor; pick an arch from {', '.join(CPUS)}")
        return options[-1]
    if arch not in CPUS:
        raise InvalidValueError(f"arch must be one of {', '.join(CPUS)}, got {arch!r}{suggestion(str(arch), CPUS)}")
    return CPUS[arch]
