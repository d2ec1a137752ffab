"""Drawn cases for the ops that move blocks of pixels."""

import math

from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.images import arrange, layout
from opkiln.signature import DTYPES


def _batches(draw: Draw, to_batch: bool, is_square: bool) -> Arguments:
    rank = 2 if is_square else draw.mostly(2, 1, 3)
    block = [draw.between(2, 3)] * 2 if is_square else draw.several(rank, 1, 3)
    counts, rest = [draw.extent(3) for _ in block], [draw.channels(), 2][: 1 if is_square else draw.mostly(1, 0, 2)]
    whole = [count * size for count, size in zip(counts, block, strict=True)]
    edges = [[draw.mostly(0, 0, size // 2) for _ in "ab"] for size in whole]
    inner = [size - sum(edge) for size, edge in zip(whole, edges, strict=True)]
    shape = [draw.batch(), *inner] if to_batch else [draw.batch() * math.prod(block), *counts]
    attributes: Arguments = {"block_size": block[0]} if is_square else {"block_shape": block}
    return attributes | {
        "input": draw.data(shape + rest, draw.dtype(DTYPES)),
        "paddings" if to_batch else "crops": edges,
    }


def _depth(draw: Draw, to_depth: bool) -> Arguments:
    data_format, block = layout(draw), draw.between(2, 4)
    across, deep = (block, 1) if to_depth else (1, block**2)
    shape = arrange(data_format, draw.batch(), [across * draw.extent(3) for _ in "hw"], deep * draw.channels())
    return {"input": draw.data(shape, draw.dtype(DTYPES)), "block_size": block, "data_format": data_format}


GENERATORS: dict[str, CaseGenerator] = {
    "BatchToSpace": lambda draw: _batches(draw, to_batch=False, is_square=True),
    "BatchToSpaceND": lambda draw: _batches(draw, to_batch=False, is_square=False),
    "DepthToSpace": lambda draw: _depth(draw, to_depth=False),
    "SpaceToBatch": lambda draw: _batches(draw, to_batch=True, is_square=True),
    "SpaceToBatchND": lambda draw: _batches(draw, to_batch=True, is_square=False),
    "SpaceToDepth": lambda draw: _depth(draw, to_depth=True),
}
EXACT = set(GENERATORS)
