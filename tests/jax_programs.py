"""JAX functions that between them reach StableHLO's ops, on the values where consumers of it differ."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import codes, normal
from jax import lax

LOWEST, HIGHEST = np.iinfo(np.int32).min, np.iinfo(np.int32).max
TABLE, IMAGES = normal(6, 5), np.round(normal(2, 9, 8, 3))
IDS = np.int32([1, 6, -7, 10**8, LOWEST, HIGHEST, 1, 5, 0])
EXTREMES = np.float32([-np.inf, -3e9, -300, -1.5, -0.0, 0, 0.9, 127.5, 255.9, 7e4, 2**31, 5e9, np.inf, np.nan])
WHOLE = np.int32([7, -7, LOWEST, LOWEST, HIGHEST, 0, 1, -1, 5])
AMOUNTS = np.int32([0, 2, -1, 1, 31, 32, 33, -40, 1000])
# Past the size up to which a call copies its arguments.
LARGE = normal(200, 100)


def pool(x, start, combine, window=(1, 3, 3, 1), strides=(1, 2, 2, 1), padding="SAME"):
    return lax.reduce_window(x, start, combine, window, strides, padding)


def in_a_loop(step):
    return lambda x, *rest: lax.fori_loop(0, 3, lambda _, x: step(x, *rest), x)


def window_scatter(x, starts, updates):
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0, 1))
    return lax.scatter_add(x, starts, updates, numbers)


def unchecked(x, ids):
    return x.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)


PROGRAMS = {
    "scatter of rows": (lambda x, i: [x.at[i].add(1.5), x.at[i].max(0.2), x.at[i].mul(3), x.at[i].set(7)], TABLE, IDS),
    "scatter of points": (lambda x, i: x.at[i, i[::-1] % 7].add(jnp.arange(9.0)), TABLE, IDS),
    "scatter of columns": (lambda x, i: x.at[:, i].add(x.sum(1, keepdims=True) * jnp.arange(9)), TABLE, IDS),
    "scatter of part of a row": (lambda x, i, u: x.at[i, 1:3].add(u), TABLE, IDS, normal(9, 2)),
    "scatter of windows": (window_scatter, TABLE, np.int32([[0, 0], [4, 2], [5, 0], [-1, 1], [1, 3]]), normal(5, 2, 3)),
    "scatter in a batch": (jax.vmap(lambda x, i: x.at[i].add(1)), normal(3, 6), IDS.reshape(3, 3)),
    "scatter by narrow ids": (lambda x, i: x.at[i].add(1), normal(300), codes(40, dtype=np.uint8)),
    "scatter of a function": (lambda x, i: x.at[i].apply(jnp.sin), TABLE, np.int32([1, 9, 3])),
    "scatter of other dtypes": (lambda x, i: [(x > 0).at[i].set(True), x.astype("u1").at[i].add(9)], abs(TABLE), IDS),
    "scatter of complex numbers": (lambda x, i: (x * 1j).at[i].add(2), TABLE, IDS),
    "scatter into an argument": (lambda x, i: x.at[i].add(1), LARGE, IDS),
    "scatter in a loop": (in_a_loop(lambda x, i: x.at[i].add(1)), LARGE, IDS),
    "counts": (lambda i: [jnp.bincount(i, length=6), jnp.nonzero(i > 1, size=2), jnp.unique(i, size=4)], IDS),
    "segment sums": (lambda x, i: jax.ops.segment_sum(x, i, 6), normal(9, 4), IDS),
    "gather": (lambda x, i: [x[i], x[:, i], jnp.take(x, i, 0), x[i, i], unchecked(x, i)], TABLE, IDS),
    "gather in a batch": (lambda x, i: jnp.take_along_axis(x, i.reshape(3, 3), 1, mode="clip"), normal(3, 6), IDS),
    "gather of windows": (jax.vmap(lambda x, i: lax.dynamic_slice(x, (i, i), (2, 3)), (None, 0)), TABLE, IDS),
    "gather in a loop": (in_a_loop(lambda x, i: x + unchecked(x, i).sum(0)), TABLE, IDS),
    "gather's gradient": (jax.grad(lambda x, i: (x[i] ** 2).sum()), TABLE, IDS),
    "dynamic slice": (lambda x, i: [lax.dynamic_slice(x, (i[k], i[k + 1]), (2, 3)) for k in range(6)], TABLE, IDS),
    "dynamic update": (
        lambda x, i: [lax.dynamic_update_slice(x, x[:2, :3], (i[k], i[k + 1])) for k in (0, 2, 4)],
        LARGE,
        IDS,
    ),
    "dynamic update in a loop": (in_a_loop(lambda x, i: x.at[i[0]].set(x[0] + x[1])), LARGE, IDS),
    "casts": (lambda x: [x.astype(t) for t in ("i1", "u1", "i2", "u2", "i4", "u4", "?")], EXTREMES),
    "casts of halves": (lambda x: [x.astype(t) for t in ("i1", "u2", "i4")], EXTREMES.clip(-6e4, 6e4).astype("f2")),
    "casts of constants": (lambda x: x + jnp.asarray(EXTREMES).astype("u1"), codes(14, dtype=np.uint8)),
    "cast in a loop": (in_a_loop(lambda x: x.astype("u1").astype("f4") * 2), EXTREMES),
    "casts of integers": (lambda x: [x.astype(t) for t in ("i1", "u1", "u4", "f4", "?", "c8")], WHOLE),
    "casts of complex numbers": (lambda x: [lax.convert_element_type(x, t) for t in ("f4", "u1")], TABLE * 200 + 1j),
    "integer division": (lambda x, y: [lax.div(x, y), lax.rem(x, y), x // y, x % y], WHOLE, AMOUNTS),
    "unsigned division": (lambda x, y: [lax.div(x, y), lax.rem(x, y)], WHOLE.view("u4"), AMOUNTS.view("u4")),
    "shifts": (
        lambda x, y: [lax.shift_left(x, y), lax.shift_right_logical(x, y), lax.shift_right_arithmetic(x, y)],
        WHOLE,
        AMOUNTS,
    ),
    "shifts of constants": (
        lambda x: [
            x + shift(WHOLE, AMOUNTS) for shift in (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
        ],
        WHOLE,
    ),
    "bits": (lambda x: [lax.clz(x), lax.population_count(x), ~x, abs(x), jnp.sign(x), -x], WHOLE),
    "integer powers": (lambda x, y: [x**y, x**3], WHOLE, AMOUNTS % 7),
    "bitcasts": (lambda x: [x.view("i4"), x.view("u1"), x.view("u1")[:, 4:].view("f4")], TABLE),
    "rounding": (
        lambda x: [jnp.round(x), lax.round(x), jnp.floor(x), jnp.ceil(x), jnp.sign(x), jnp.isfinite(x)],
        EXTREMES,
    ),
    "extremes": (lambda x: [jnp.maximum(x, 1), lax.clamp(2.0, x, 1.0), x.max(), x.argmax(), x[:-1].argmin()], EXTREMES),
    "functions": (
        lambda x: [f(x) for f in (jnp.cbrt, jnp.tan, jnp.expm1, jax.nn.sigmoid, lax.erf, lax.erf_inv, jnp.arcsinh)],
        TABLE / 4,
    ),
    "next after": (lambda x: jnp.nextafter(x, 1), TABLE),
    "reduced precision": (lambda x: [lax.reduce_precision(x, 5, 10), lax.reduce_precision(x, 8, 7)], EXTREMES * 1.001),
    "complex functions": (
        lambda x: [f(x) for f in (jnp.exp, jnp.log, jnp.sqrt, jnp.tanh, abs, jnp.sin, lambda x: x / (x + 1))],
        TABLE + 1j * TABLE[::-1],
    ),
    "sorts": (
        lambda x: [jnp.sort(x), jnp.argsort(x), jnp.argsort(x, descending=True), lax.top_k(x[:-1], 3)],
        EXTREMES[::-1],
    ),
    "sort of an argument": (lambda x: [jnp.sort(x, 0), jnp.sort(x, 1)], LARGE),
    "sort of integers": (lambda x: [lax.sort(x), lax.sort(x, 0)], codes(200, 100, dtype=np.int32)),
    "sort of one argument": (lambda x: lax.sort(x) + 1, codes(200, 100, dtype=np.int32)),
    "sort of unsigned": (lambda x: jnp.sort(x), codes(3, 50, dtype=np.uint8)),
    "sort by two keys": (lambda x: lax.sort((x[0], x[1], x[2]), num_keys=2), codes(3, 20) // 64),
    "search": (lambda x, y: jnp.searchsorted(jnp.sort(x), y), normal(20), normal(7)),
    "running totals": (
        lambda x: [f(x, 1) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)],
        TABLE,
    ),
    "running totals of unsigned": (
        lambda x: [lax.cummax(x, 1), lax.cummin(x, 0), lax.cumsum(x, 1, True)],
        codes(5, 9, dtype=np.uint8),
    ),
    "pools of other dtypes": (
        lambda x: [pool(x > 0, False, lax.bitwise_or), pool(x.astype("u1"), np.uint8(0), lax.max)],
        abs(IMAGES),
    ),
    "pool from any start": (lambda x, s: pool(x, s, lax.max), IMAGES, np.float32(0.5)),
    "pool of pairs": (lambda x: jax.jvp(lambda x: pool(x, -jnp.inf, lax.max), (x,), (x * 2,)), IMAGES),
    "max pool's gradient": (jax.grad(lambda x: (pool(x, -jnp.inf, lax.max) ** 2).sum()), IMAGES),
    "min pool's gradient": (
        jax.grad(lambda x: pool(x, jnp.inf, lax.min, (1, 2, 3, 2), (1, 1, 2, 1), "VALID").sum()),
        IMAGES,
    ),
    "mean pool's gradient": (jax.grad(lambda x: (pool(x, 0.0, lax.add) ** 2).sum()), IMAGES),
    "reductions": (
        lambda x: [
            x.argmax(0),
            x.max(1),
            (x > 9).all(0),
            lax.reduce(x, np.uint8(255), lax.bitwise_and, (0,)),
            lax.reduce(x, np.uint8(0), lax.bitwise_xor, (1,)),
        ],
        codes(5, 9, dtype=np.uint8),
    ),
    "pads": (
        lambda x: [lax.pad(x, 2.0, [(-1, 2, 1), (1, -2, 0)]), jnp.pad(x, 2, "reflect"), jnp.pad(x, 7, "wrap")],
        TABLE,
    ),
    "real transforms": (
        lambda x: [jnp.fft.rfft(x), jnp.fft.rfft(x, 64), jnp.fft.rfft(x, 7), jnp.fft.rfft2(x)],
        normal(3, 50),
    ),
    "complex transforms": (
        lambda x: [jnp.fft.fft(x), jnp.fft.ifft2(x), jnp.fft.irfft(x), jnp.fft.irfft2(x, (6, 9))],
        TABLE + 1j * TABLE[::-1],
    ),
    "long transforms": (lambda x: [jnp.fft.rfft(x), jnp.fft.irfft(jnp.fft.rfft(x, 4096))], normal(2, 6000)),
    "switch": (lambda x, i: [lax.switch(i[k], [jnp.sin, jnp.cos, abs], x) for k in range(3)], TABLE, IDS),
    "branch that gives an argument": (
        lambda x, i: lax.cond(i[0] > 0, lambda: x, lambda: x + 1).at[0].set(1),
        LARGE,
        IDS,
    ),
    "scan": (lambda x: lax.scan(lambda h, v: (jnp.tanh(h + v),) * 2, x[0], x), TABLE),
    "scan along a second axis": (lambda x: lax.scan(lambda h, v: (jnp.tanh(h + v),) * 2, x[:, 0], x.T)[1].T, TABLE),
    "update of columns": (
        lambda x, i: [lax.dynamic_update_slice_in_dim(x, -lax.slice_in_dim(x, 0, 2, axis=1), k, 1) for k in i[:3]],
        TABLE,
        IDS,
    ),
    "loop of no steps": (
        lambda x, i: lax.while_loop(lambda s: s[1] < 0, lambda s: (s[0] * 2, s[1] + 1), (x, i[0])),
        LARGE,
        IDS,
    ),
    "layers in a loop": (
        in_a_loop(
            lambda x, w: (
                pool(
                    lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")),
                    -jnp.inf,
                    lax.max,
                    strides=(1,) * 4,
                )
                @ w[0, 0]
            )
        ),
        IMAGES,
        normal(3, 3, 3, 3),
    ),
    "random numbers": (
        lambda key: [jax.random.bits(key, (5,)), jax.random.uniform(key, (3, 4)), jax.random.permutation(key, 9)],
        np.uint32([1, 2]),
    ),
    "random bits": (lambda key: lax.rng_bit_generator(key, (4,))[1], np.uint32([1, 2, 3, 4])),
    "barrier": (lambda x, i: lax.optimization_barrier((x + 1, i)), TABLE, IDS),
    "empty tensors": (
        lambda x, i: [x[:0].sum(0), x[:0].T @ x[:0], x.at[i[:0]].add(1), x[i[:0]], jnp.sort(x[:0], 0)],
        TABLE,
        IDS,
    ),
}


def strided_layers(x):
    for _ in range(4):
        x = lax.conv_general_dilated(x, normal(3, 3, 3, 3), (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return pool(x, -jnp.inf, lax.max)


def attention(x):
    return jax.nn.dot_product_attention(x, x * 2, x + 1, is_causal=True)


# A function, its argument's symbolic shape, and shapes to call one module with.
POLYMORPHIC = {
    "strided layers": (strided_layers, "b, h, w, 3", [(1, 1, 1, 3), (2, 37, 64, 3)]),
    "attention": (attention, "b, n, 2, 4", [(1, 1, 2, 4), (2, 19, 2, 4)]),
    "slices and pads": (
        lambda x: [x[:, :2], x[1::2, -1], x[::-1], jnp.pad(x, ((0, x.shape[1]), (1, 0))), x.reshape(-1, 2).T],
        "a + 2, 2 * b",
        [(3, 2), (6, 10)],
    ),
    "orders": (
        lambda x: [jnp.argsort(x), lax.top_k(x, x.shape[1]), x.argmax(1), jnp.cumsum(x, 1), lax.cumlogsumexp(x, 1)],
        "a, b",
        [(1, 1), (3, 37)],
    ),
    "two carried tensors": (
        lambda x: lax.scan(lambda s, v: ((s[1] + v, s[0] * 2), s[0].sum(0)), (x, x + 1), x),
        "a, b",
        [(1, 1), (4, 9)],
    ),
    "several updates for each entry": (
        jax.vmap(lambda x: x.at[(x * 3).astype("i4")].add(x)),
        "a, b",
        [(1, 1), (3, 11)],
    ),
}
