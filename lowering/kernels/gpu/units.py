"""Descriptions of GPUs: all that the generators know about one."""

from dataclasses import dataclass, replace

from opkiln.dialects.stablehlo.sizes import Size
from opkiln.signature import DType

WARP = 32  # Threads that NVIDIA's GPUs run in step. Only tensor cores rely on it for more than speed.
# Kernels count elements in 32 bits, which GPUs add twice as fast as 64.
MOST_ELEMENTS = 2**31 - 2**20


@dataclass(frozen=True)
class GpuUnit:
    is_cuda: bool
    threads: int  # The most in a workgroup.
    shared: int  # Bytes of shared memory that a workgroup may have.
    processors: int  # The multiprocessors of a large GPU of this kind, which a layer should keep busy.
    has_dp4a: bool = False
    # Tensor cores as sm_80 has them, which came along with copies that bypass the registers.
    has_tensor_cores: bool = False

    def lanes(self, dtype: DType) -> int:
        """The most elements that a thread loads at once."""
        return 16 // dtype.itemsize if self.is_cuda else min(4, 16 // dtype.itemsize)


def common_lanes(most: int, *sizes: Size) -> int:
    """The largest power of two, up to `most`, that is sure to divide all of these."""
    return most if all(size % most == 0 for size in sizes) else common_lanes(most // 2, *sizes)


def power_above(size: Size, most: int) -> int:
    """The least power of two that holds `size`, up to `most`. An open size may be any."""
    return min(most, 1 << max(0, size - 1).bit_length()) if isinstance(size, int) else most


_KIB = 1024
PORTABLE = GpuUnit(False, 128, 16 * _KIB, 48)
DESKTOP = GpuUnit(False, 256, 32 * _KIB, 96)
SM_60 = GpuUnit(True, 256, 48 * _KIB, 56)
SM_61 = replace(SM_60, has_dp4a=True)
SM_80 = GpuUnit(True, 256, 99 * _KIB, 108, has_dp4a=True, has_tensor_cores=True)
SM_90 = replace(SM_80, processors=132)
