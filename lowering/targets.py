"""What can be compiled for, each with its own flags and rewrites."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from opkiln.errors import InvalidValueError, UnsupportedError, suggestion
from opkiln.lowering import shaders
from opkiln.lowering.gpu_needs import declare_vulkan_needs
from opkiln.lowering.kernels.cpu import units
from opkiln.lowering.kernels.cpu.units import VectorUnit
from opkiln.lowering.kernels.gpu import units as gpus
from opkiln.lowering.kernels.gpu.units import GpuUnit
from opkiln.lowering.rewrites.driver import Rewrite
from opkiln.lowering.rewrites.gpu_algebra import GPU_ALGEBRA, GPU_FORMS
from opkiln.lowering.rewrites.gpu_faults import (
    CUDA_FAULTS,
    VULKAN_FAULTS,
    fence_operands,
    fence_results,
    fence_sliced_table,
    start_pools_apart,
)
from opkiln.lowering.rewrites.iree_faults import (
    CPU_FAULTS,
    FENCES,
    WIDENING_FAULTS,
    long_sums_in_float64,
)
from opkiln.lowering.rewrites.open_shapes import OPEN_SHAPES, OPEN_SUMS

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
    unit: VectorUnit | GpuUnit
    # Sets of rewrites that each run until they settle, after the workarounds.
    last: tuple[tuple[Rewrite, ...], ...] = (FENCES,)
    # What a device must have to run a module that is ready for IREE.
    device_features: Callable[[Any], tuple[str, ...]] = field(default=lambda module: (), compare=False)

    # Changes IREE's own module, as bytecode, once it has generated the executables.
    patch: Callable[[bytes], bytes] | None = None

    # Of one kernel. IREE binds at most 32 buffers, and 16 on CUDA, results included.
    most_inputs: int = 24

    # The only processors for which it is the default, where it would be slower on others.
    tuned_for: str | None = None

    @property
    def is_host(self) -> bool:
        """Whether it computes in the caller's memory. On a GPU, results stay in the device's."""
        return self.name == "cpu"

    @property
    def stages(self) -> tuple[tuple[Rewrite, ...], ...]:
        return (self.workarounds, *self.last)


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
    return Target("cpu", arch, machine, tuple(features.split()), flags, (*OPEN_SUMS, *OPEN_SHAPES, *CPU_FAULTS), unit)


_V2 = "sse4.2 popcnt"
_V3 = f"{_V2} avx2 fma f16c"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"
_ZEN = f"{_V4} avx512vnni avx512bf16"
# For each machine, from the slowest to the fastest.
CPUS = {
    target.arch: target
    for target in (
        _cpu("x86-64-v2", "x86_64", "x86-64-v2", _V2, units.SSE),
        _cpu("x86-64-v3", "x86_64", "x86-64-v3", _V3, units.AVX2),
        _cpu("x86-64-v4", "x86_64", "x86-64-v4", _V4, units.AVX512),
        _cpu("x86-64-v4-vnni", "x86_64", "x86-64-v4", f"{_V4} avx512vnni", units.AVX512_VNNI),
        replace(_cpu("znver4", "x86_64", "x86-64-v4", _ZEN, units.ZEN4), tuned_for="zen4"),
        replace(_cpu("znver5", "x86_64", "x86-64-v4", _ZEN, units.ZEN5), tuned_for="zen5"),
        _cpu("aarch64", "aarch64", "generic", "neon", units.NEON),
        _cpu("aarch64-dotprod", "aarch64", "generic", "neon dotprod", units.NEON_DOT),
    )
}


def _gpu_flag(api: str, code: str, arch: str, features: str, limits: str) -> str:
    """IREE's own descriptions of GPUs promise more than the devices that a module may meet, so we give ours."""
    numbers = "compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8"
    gpu = f'#iree_gpu.target<arch = "{arch}", features = "{features}", wgp = <{numbers}, {limits}>>'
    executable = f"#hal.executable.target<{code}, {{iree_codegen.target_info = {gpu}}}>"
    return f'--iree-hal-target-device=gpu=#hal.device.target<"{api}", [{executable}]>'


def _gpu_workarounds(
    sums: tuple[Rewrite, ...], faults: tuple[Rewrite, ...], without: tuple[Rewrite, ...]
) -> tuple[Rewrite, ...]:
    return (
        *GPU_FORMS,
        *sums,
        *OPEN_SHAPES,
        *GPU_ALGEBRA,
        *faults,
        *(fault for fault in CPU_FAULTS if fault not in without),
    )


# A constant inside a kernel can hang a Vulkan driver, and may fail to compile for CUDA.
_NO_INLINE_CONSTANTS = "--iree-flow-inline-constants-max-byte-length=0"


def _vulkan(arch: str, unit: GpuUnit) -> Target:
    # No subgroup op, so that the code does not depend on the device.
    limits = (
        f"subgroup = none, subgroup_size_choices = [64], max_workgroup_sizes = [{unit.threads}, 128, 64], "
        f"max_thread_count_per_workgroup = {unit.threads}, max_workgroup_memory_bytes = {unit.shared}, "
        "max_workgroup_counts = [65535, 65535, 65535]"
    )
    needs = ("large workgroups",) * (unit != gpus.PORTABLE)
    return Target(
        name="vulkan",
        arch=arch,
        machine="spirv",
        features=(),
        flags=(
            _gpu_flag("vulkan", '"vulkan-spirv", "vulkan-spirv-fb"', arch, "spirv:v1.6,cap:Shader", limits),
            _NO_INLINE_CONSTANTS,
            # The most that a device may ask of a buffer's offset.
            "--iree-stream-resource-min-offset-alignment=256",
            # Values with several users would pile up as operands of one dispatch, past Vulkan's limit of 32.
            "--iree-dispatch-creation-fuse-multi-use=false",
            # Two elementwise ops in a dispatch would share values between threads, with no barrier. This merges them.
            "--iree-hal-preprocess-executables-with="
            "builtin.module(hal.executable.variant(builtin.module(func.func(iree-codegen-rematerialize-parallel-ops))))",
        ),
        # Many devices lack float64. `reduce_as_tree` keeps sums accurate without it.
        workarounds=_gpu_workarounds((), VULKAN_FAULTS, without=WIDENING_FAULTS),
        unit=unit,
        last=((start_pools_apart, fence_operands, fence_results), FENCES),
        device_features=lambda module: (*declare_vulkan_needs(module), *needs),
        patch=shaders.patch,
    )


# The first keeps to the least limits that Vulkan 1.3 allows, so that any device runs its code.
VULKANS = {"portable": _vulkan("portable", gpus.PORTABLE), "desktop": _vulkan("desktop", gpus.DESKTOP)}
VULKAN = VULKANS["portable"]
# For IREE's own code. Only those that sum in float32 are named.
_TENSOR_CORES = "mma = [<NV_MMA_SYNC_F32_16x8x16_F16>, <NV_MMA_SYNC_F32_16x8x16_BF16>], "
# From each architecture on: the level of PTX, and what kernels are tiled for.
_CUDA_LEVELS = {
    60: ("sm_60", gpus.SM_60),
    61: ("sm_61", gpus.SM_61),
    80: ("sm_80", gpus.SM_80),
    90: ("sm_80", gpus.SM_90),
}


def _cuda(arch: str) -> Target:
    """A module holds PTX, which the driver compiles for a GPU of that level or any later one."""
    number = arch.removeprefix("sm_").removesuffix("a")
    if not arch.startswith("sm_") or not number.isdecimal() or int(number) < 60:
        raise InvalidValueError(f"for cuda, arch must be sm_60 or later, such as sm_80 or sm_90, got {arch!r}")
    level, unit = _CUDA_LEVELS[max(first for first in _CUDA_LEVELS if first <= int(number))]
    limits = (
        f"subgroup = shuffle|arithmetic, {_TENSOR_CORES * unit.has_tensor_cores}subgroup_size_choices = [32], "
        "max_workgroup_sizes = [1024, 1024, 64], max_thread_count_per_workgroup = 1024, "
        f"max_workgroup_memory_bytes = {unit.shared}, max_workgroup_counts = [2147483647, 65535, 65535]"
    )
    return Target(
        name="cuda",
        arch=arch,
        machine="ptx",
        features=(),
        flags=(_gpu_flag("cuda", '"cuda", "cuda-nvptx-fb"', level, "+ptx76", limits), _NO_INLINE_CONSTANTS),
        workarounds=_gpu_workarounds(OPEN_SUMS, CUDA_FAULTS, without=(long_sums_in_float64,)),
        unit=unit,
        last=((start_pools_apart, fence_operands, fence_sliced_table), FENCES),
        device_features=lambda module: (level,),
        most_inputs=12,
    )


def runnable(machine: str, features: Collection[str]) -> list[Target]:
    """The CPU targets that such a processor can run, the fastest last."""
    return [cpu for cpu in CPUS.values() if cpu.machine == machine and all(f in features for f in cpu.features)]


def find(name: str, arch: str | None, machine: str, features: Collection[str]) -> Target:
    """Without `arch`, the best target for a processor of that machine and those features."""
    if name not in TARGETS:
        raise InvalidValueError(f"target must be one of {', '.join(TARGETS)}, got {name!r}")
    if name == "cuda":
        return _cuda("sm_60" if arch in (None, "host") else str(arch))
    if name == "vulkan":
        if arch not in (None, "host", *VULKANS):
            raise InvalidValueError(f"for vulkan, arch must be one of {', '.join(VULKANS)}, got {arch!r}")
        return VULKANS.get(str(arch), VULKAN)
    if arch in (None, "host"):
        if not (options := runnable(machine, features)):
            raise UnsupportedError(f"cannot compile for this {machine} processor; pick an arch from {', '.join(CPUS)}")
        return [cpu for cpu in options if cpu.tuned_for in (None, *features)][-1]
    if arch not in CPUS:
        raise InvalidValueError(f"arch must be one of {', '.join(CPUS)}, got {arch!r}{suggestion(str(arch), CPUS)}")
    return CPUS[arch]
