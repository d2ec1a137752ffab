"""The cells of recurrent networks, in float64."""

from typing import Any, NamedTuple

import numpy as np

from opkiln.conformance.reference.values import Array, raw_op, tensor, tensors, widen


class LSTMSteps(NamedTuple):
    i: Array
    cs: Array
    f: Array
    o: Array
    ci: Array
    co: Array
    h: Array


class GRUStep(NamedTuple):
    r: Array
    u: Array
    c: Array
    h: Array


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


@raw_op
def BlockLSTM(
    seq_len_max: Any, x: Any, forget_bias: float = 1, cell_clip: float = 3, use_peephole: bool = False, **given: Any
) -> LSTMSteps:
    names = ("cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b")
    cs, h, w, wci, wcf, wco, b = (widen(tensor(given[name])) for name in names)
    results = np.zeros((7, len(x), *cs.shape))
    for step in range(seq_len_max):
        i, ci, f, o = np.split(np.hstack([widen(tensor(x)[step]), h]) @ w + b, 4, axis=1)
        if use_peephole:
            i, f = i + cs * wci, f + cs * wcf
        i, f, ci = _sigmoid(i), _sigmoid(f + forget_bias), np.tanh(ci)
        cs = f * cs + i * ci
        cs = np.clip(cs, -cell_clip, cell_clip) if cell_clip > 0 else cs
        o = _sigmoid(o + cs * wco if use_peephole else o)
        h = o * np.tanh(cs)
        results[:, step] = i, cs, f, o, ci, np.tanh(cs), h
    return LSTMSteps(*results.astype(tensor(x).dtype))


@raw_op
def BlockLSTMV2(w: Any, b: Any, cell_clip: float = 0, **others: Any) -> LSTMSteps:
    order = np.arange(len(b)).reshape(4, len(b) // 4)[[0, 2, 1, 3]].ravel()
    return BlockLSTM(w=tensor(w)[:, order], b=tensor(b)[order], forget_bias=0, cell_clip=cell_clip, **others)


@raw_op
def LSTMBlockCell(x: Any, **others: Any) -> LSTMSteps:
    return LSTMSteps(*(steps[0] for steps in BlockLSTM(seq_len_max=1, x=tensor(x)[None], **others)))


@raw_op
def GRUBlockCell(x: Any, h_prev: Any, w_ru: Any, w_c: Any, b_ru: Any, b_c: Any) -> GRUStep:
    x, h, w_ru, w_c, b_ru, b_c = map(widen, tensors(x, h_prev, w_ru, w_c, b_ru, b_c))
    r, u = np.split(_sigmoid(np.hstack([x, h]) @ w_ru + b_ru), 2, axis=1)
    c = np.tanh(np.hstack([x, r * h]) @ w_c + b_c)
    return GRUStep(*(y.astype(np.float32) for y in (r, u, c, u * h + (1 - u) * c)))
