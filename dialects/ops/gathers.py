"""Ops that pick elements by their indices.

TensorFlow's CPU refuses an index out of range, and its GPU gives zeros. A compiled module cannot refuse, so known
indices are checked, and those that arrive at run time give zeros.
"""

from opkiln.dialects import hlo, indexing
from opkiln.dialects.declare import Anything, KnownInt, op
from opkiln.dialects.hlo import Tensor
from opkiln.dialects.ops.rules import INT32, AnyIndex, Index, axis_of, require_least_rank, require_within
from opkiln.errors import require


def wide_indices(indices: Tensor) -> Tensor:
    """In a dtype that holds any size."""
    return hlo.convert(indices, INT32) if indices.dtype.itemsize < 4 else indices


@op
def GatherV2(params: Anything, indices: AnyIndex, axis: KnownInt, batch_dims: int = 0) -> Tensor:
    """The slices at `indices` along an axis. The first `batch_dims` axes of both run together."""
    require_least_rank(1, params=params)
    axis, shared = axis_of(params, axis), batch_dims + indices.ndim * (batch_dims < 0)
    require(0 <= shared <= min(axis, indices.ndim), f"batch_dims {batch_dims} does not fit axis {axis} and {indices}")
    require(
        params.shape[:shared] == indices.shape[:shared],
        f"params and indices must agree on their first {shared} axes, got {params} and {indices}",
    )
    require_within("indices", indices, [params.shape[axis]])
    indices = wide_indices(indices)
    if indices.array is not None and not indices.ndim and params.shape[axis] is not None:
        return indexing.pick(params, axis, int(indices.array))
    exists = indexing.is_within(indices, params.shape[axis])
    shape = (*indices.shape[:shared], *[1] * (axis - shared), *indices.shape[shared:], *[1] * (params.ndim - axis - 1))
    return indexing.zero_unless(hlo.reshape(exists, shape), indexing.take_along(params, indices, axis, shared))


@op
def Gather(params: Anything, indices: Index, validate_indices: bool = True) -> Tensor:
    """GatherV2 along the first axis."""
    return GatherV2(params, indices, 0)
