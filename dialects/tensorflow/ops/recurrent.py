"""The fused cells of recurrent networks."""

from typing import Annotated, NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Shape, same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float32, KnownInt, Operand, op
from opkiln.dialects.tensorflow.ops.rules import FLOAT32, require_parts
from opkiln.dialects.tensorflow.ops.windows import require_rank
from opkiln.signature import dtypes, format_shape

State = Annotated[Tensor, Operand(dtypes("float32 float16"))]


class LSTMSteps(NamedTuple):
    i: Tensor
    cs: Tensor
    f: Tensor
    o: Tensor
    ci: Tensor
    co: Tensor
    h: Tensor


class GRUStep(NamedTuple):
    r: Tensor
    u: Tensor
    c: Tensor
    h: Tensor


def _require_shapes(**expected: tuple[Tensor, Shape]) -> None:
    for name, (x, shape) in expected.items():
        require(same(x.shape, shape), f"{name} must have shape {format_shape(shape)}, got {x}")


def _gates(x: Tensor, h: Tensor, weights: Tensor, bias: Tensor, count: int) -> list[Tensor]:
    joined, cells = hlo.matmul(hlo.concatenate([x, h], 1), weights, FLOAT32) + bias, h.size(1)
    return [hlo.slice(joined, {1: range(i * cells, (i + 1) * cells)}) for i in range(count)]


def _sigmoid(x: Tensor) -> Tensor:
    return hlo.unary("logistic", x)


def _lstm(x: Tensor, steps: int, given: list[Tensor], order: str, forget: float, clip: float, peeps: bool) -> LSTMSteps:
    """The first `steps` of the sequence, unrolled, and zeros for the rest. `order` is that of the gates' weights."""
    cs, h, w, wci, wcf, wco, b = (hlo.convert(y, FLOAT32) for y in given)
    require_rank(3, x=x)
    require_rank(2, cs_prev=cs)
    require(0 <= steps <= x.size(0), f"seq_len_max must be from 0 to the length of {x}, got {steps}")
    require_parts("seq_len_max", steps)
    state, cells = (x.shape[1], cs.size(1)), cs.size(1)
    _require_shapes(cs_prev=(cs, state), h_prev=(h, state), w=(w, (x.size(2) + cells, 4 * cells)), b=(b, (4 * cells,)))
    _require_shapes(wci=(wci, (cells,)), wcf=(wcf, (cells,)), wco=(wco, (cells,)))
    history = []
    for step in range(steps):
        gate = dict(zip(order, _gates(hlo.convert(indexing.pick(x, 0, step), FLOAT32), h, w, b, 4), strict=True))
        i = _sigmoid(gate["i"] + cs * wci if peeps else gate["i"])
        f = _sigmoid((gate["f"] + cs * wcf if peeps else gate["f"]) + np.float32(forget))
        ci = hlo.unary("tanh", gate["c"])
        cs = hlo.clip(ci * i + cs * f, -clip, clip) if clip > 0 else ci * i + cs * f
        o, co = _sigmoid(gate["o"] + cs * wco if peeps else gate["o"]), hlo.unary("tanh", cs)
        h = co * o
        history.append(LSTMSteps(i, cs, f, o, ci, co, h))
    rest = hlo.full((x.size(0) - steps, *state), 0, FLOAT32)
    columns = ([indexing.expand(step[k], 0) for step in history] for k in range(len(LSTMSteps._fields)))
    return LSTMSteps(*(hlo.convert(hlo.concatenate([*column, rest], 0), x.dtype) for column in columns))


@op
def BlockLSTM(
    seq_len_max: KnownInt,
    x: State,
    cs_prev: State,
    h_prev: State,
    w: State,
    wci: State,
    wcf: State,
    wco: State,
    b: State,
    forget_bias: float = 1,
    cell_clip: float = 3,
    use_peephole: bool = False,
) -> LSTMSteps:
    """An LSTM over a sequence whose time comes first."""
    return _lstm(x, seq_len_max, [cs_prev, h_prev, w, wci, wcf, wco, b], "icfo", forget_bias, cell_clip, use_peephole)


@op
def BlockLSTMV2(
    seq_len_max: KnownInt,
    x: State,
    cs_prev: State,
    h_prev: State,
    w: State,
    wci: State,
    wcf: State,
    wco: State,
    b: State,
    cell_clip: float = 0,
    use_peephole: bool = False,
) -> LSTMSteps:
    """BlockLSTM, with the gates in Keras's order."""
    return _lstm(x, seq_len_max, [cs_prev, h_prev, w, wci, wcf, wco, b], "ifco", 0, cell_clip, use_peephole)


@op
def LSTMBlockCell(
    x: State,
    cs_prev: State,
    h_prev: State,
    w: State,
    wci: State,
    wcf: State,
    wco: State,
    b: State,
    forget_bias: float = 1,
    cell_clip: float = 3,
    use_peephole: bool = False,
) -> LSTMSteps:
    """One step of BlockLSTM."""
    require_rank(2, x=x)
    steps = BlockLSTM(
        1, indexing.expand(x, 0), cs_prev, h_prev, w, wci, wcf, wco, b, forget_bias, cell_clip, use_peephole
    )
    return LSTMSteps(*(indexing.pick(y, 0, 0) for y in steps))


@op
def GRUBlockCell(x: Float32, h_prev: Float32, w_ru: Float32, w_c: Float32, b_ru: Float32, b_c: Float32) -> GRUStep:
    """One step of a gated recurrent unit."""
    require_rank(2, x=x, h_prev=h_prev)
    cells, depth = h_prev.size(1), x.size(1) + h_prev.size(1)
    _require_shapes(h_prev=(h_prev, (x.shape[0], cells)), w_ru=(w_ru, (depth, 2 * cells)), w_c=(w_c, (depth, cells)))
    _require_shapes(b_ru=(b_ru, (2 * cells,)), b_c=(b_c, (cells,)))
    r, u = map(_sigmoid, _gates(x, h_prev, w_ru, b_ru, 2))
    c = hlo.unary("tanh", _gates(x, h_prev * r, w_c, b_c, 1)[0])
    return GRUStep(r, u, c, u * (h_prev - c) + c)
