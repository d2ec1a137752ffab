"""Symbolic sizes beside plain arithmetic, on seeded random expressions."""

import operator
import random

import numpy as np
import pytest

import opkiln
from opkiln import raw_ops
from opkiln.dialects.stablehlo import size_folding, sizes
from opkiln.dialects.stablehlo.sizes import OpenSizeError

SEEDS = range(4)
POINTS = [{"batch": b, "n1": h, "n2": w} for b, h, w in [(0, 1, 1), (1, 1, 2), (2, 7, 3), (3, 4, 4), (0, 12, 31)]]
POINTS += [{"batch": 5, "n1": 2, "n2": 1}, {"batch": 17, "n1": 1000, "n2": 9}]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge]
# Each function on sizes, with what it means on integers.
FUNCTIONS = [(each, each) for each in [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod] * 2]
FUNCTIONS += [(each, each) for each in COMPARISONS] + [(sizes.larger, max), (sizes.smaller, min)] * 2
FUNCTIONS += [
    (sizes.equal, operator.eq),
    (lambda a, b: -a + b, lambda a, b: b - a),
    (lambda a, b: sizes.choose(a > b, a + 1, 2 * b), lambda a, b: a + 1 if a > b else 2 * b),
]


def leaf(rng):
    """A size, and its value at each point."""
    if rng.random() < 0.4:
        number = rng.randint(-6, 9)
        return number, [number] * len(POINTS)
    name = rng.choice(list(POINTS[0]))
    return sizes.variable(name), [point[name] for point in POINTS]


def expressions(seed, count=250):
    """Later ones are made of earlier ones, so that they have parts in common for simplification to find."""
    rng, made = random.Random(seed), []
    while len(made) < count:
        (a, xs), (b, ys) = (rng.choice(made[-12:]) if made and rng.random() < 0.6 else leaf(rng) for _ in "ab")
        symbolic, plain = rng.choice(FUNCTIONS)
        if len(sizes.text(a) + sizes.text(b)) < 90 and not (plain in (operator.floordiv, operator.mod) and 0 in ys):
            made.append((symbolic(a, b), [int(plain(x, y)) for x, y in zip(xs, ys, strict=True)]))
    return made


def values(size):
    return [sizes.evaluate(size, point) for point in POINTS]


@pytest.mark.parametrize("seed", SEEDS)
def test_an_expression_has_the_value_of_plain_arithmetic(seed):
    for size, expected in expressions(seed):
        assert values(size) == expected, size


@pytest.mark.parametrize("seed", SEEDS)
def test_bounds_hold(seed):
    for size, expected in expressions(seed):
        low, high = sizes.bounds(size)
        assert low <= min(expected), size
        assert max(expected) <= high, size


@pytest.mark.parametrize("seed", SEEDS)
def test_text_is_read_back(seed):
    for size, _ in expressions(seed):
        assert sizes.parse(sizes.text(size)) == size


@pytest.mark.parametrize("seed", SEEDS)
def test_variables_may_be_given_one_at_a_time(seed):
    for size, expected in expressions(seed, 100):
        for point, value in zip(POINTS, expected, strict=True):
            rest = sizes.evaluate(size, {"n1": point["n1"]})
            assert sizes.variables_of(rest) <= sizes.variables_of(size) - {"n1"}
            assert sizes.evaluate(rest, point) == value, size


def test_like_sizes_get_one_form():
    n, m = sizes.variable("n1"), sizes.variable("n2")
    assert (n + m) * (n - m) - n * n + m * m == 0
    assert n // 2 // 3 == n // 6
    assert (4 * n + 2) // 4 == n
    assert -(-n // 2) == (n + 1) // 2
    assert (n * m + m) // (n + 1) == m
    assert sizes.larger(n, m) == sizes.larger(m, n)
    assert sizes.smaller(n, n + 1) == n


def test_only_what_always_holds_is_proved():
    n, batch = sizes.variable("n1"), sizes.variable(sizes.BATCH)
    assert all(map(sizes.proves, [n >= 1, batch >= 0, n // 2 < n, n % 3 <= 2, sizes.larger(n, batch) >= batch]))
    assert not any(map(sizes.proves, [n >= 2, batch >= 1, n // 2 >= 1]))
    assert sizes.allows(n >= 2)
    assert not sizes.allows(n < 1)
    for needs_a_number in (sizes.fixed, bool):
        with pytest.raises(OpenSizeError):
            needs_a_number(batch)


def truncated_quotient(a, b):
    return (a - np.fmod(a, b)) // b if a.dtype.kind == "i" else a / b


ORDERINGS = {"LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal, "EQ": np.equal}
ORDERINGS |= {"NE": np.not_equal}
ON_NUMBERS = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": truncated_quotient}
ON_NUMBERS |= {"negate": np.negative, "maximum": np.maximum, "minimum": np.minimum}
STABLEHLO = {
    "b": {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor, "not": np.logical_not},
    "i": ON_NUMBERS | {"abs": np.abs, "sign": np.sign, "remainder": np.fmod},
    "f": ON_NUMBERS | {"floor": np.floor, "ceil": np.ceil, "round_nearest_even": np.rint},
}


def folded(name, result, *operands):
    """What an op folds to on open sizes, once those have the operands' values."""
    function = size_folding.function(name, operands[-1].dtype, result)
    # A difference of two sizes has no bounds, and so can stand for any number.
    size = function(*(sizes.variable(f"n{i}") - sizes.variable("zero") for i in range(len(operands))))
    rows = zip(*map(size_folding.to_sizes, operands), strict=True)
    points = ({"zero": 2**63} | {f"n{i}": 2**63 + x for i, x in enumerate(row)} for row in rows)
    return size_folding.from_sizes(np.array([sizes.evaluate(size, point) for point in points], object), result)


def numbers(dtype, seed):
    """With ties, halves, and values that float32 must round."""
    rng = np.random.default_rng(seed)
    if dtype.kind == "b":
        return rng.random(120) < 0.5
    return (rng.integers(-4, 5, 120) * rng.choice([1, 1, 0.5, 2.7, 1001.1], 120)).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [(dtype, name) for dtype in size_folding.DTYPES for name in STABLEHLO[dtype.kind] | ORDERINGS],
    ids=str,
)
def test_an_op_folds_to_what_numpy_gives(dtype, name):
    function, a, b = (STABLEHLO[dtype.kind] | ORDERINGS)[name], numbers(dtype, 0), numbers(dtype, 1)
    if name in ("divide", "remainder"):
        b[b == 0] = 3
    operands = (a, b)[: getattr(function, "nin", 2)]
    expected = function(*operands)
    np.testing.assert_array_equal(folded(name, expected.dtype, *operands), expected, strict=True)


@pytest.mark.parametrize("dtype", size_folding.DTYPES, ids=str)
def test_conversions_and_choices_fold_to_what_numpy_gives(dtype):
    a, b, condition = numbers(dtype, 0), numbers(dtype, 1), numbers(np.dtype(bool), 2)
    np.testing.assert_array_equal(folded("select", dtype, condition, a, b), np.where(condition, a, b), strict=True)
    for new in size_folding.DTYPES[dtype.kind == "f" :]:
        np.testing.assert_array_equal(folded("convert", new, a), a.astype(new), strict=True)


def arithmetic(ops, x):
    """On sizes, with numerators and divisors of either sign."""
    shape = ops.Shape(input=x)
    a, b = shape * np.int32([3, -2, 1]) + np.int32([-7, 5, -4]), shape * np.int32([2, 2, -2]) + np.int32(-5)
    binary = (ops.FloorDiv, ops.FloorMod, ops.Maximum, ops.Minimum)
    results = [op(x=a, y=b) for op in binary]
    for y in (np.int32([3, -4, 2]), shape * np.int32([1, -1, 1]) + np.int32([2, -2, 1])):
        results += [op(x=a, y=y) for op in (*binary, ops.TruncateDiv, ops.TruncateMod)]
    results += [ops.Abs(x=a), ops.Sign(x=a), ops.SelectV2(condition=ops.Less(x=a, y=b), t=a, e=b)]
    for dtype in (np.float32, np.float64):
        p, q = ops.Cast(x=a, DstT=dtype), ops.Cast(x=b, DstT=dtype)
        for y in (p * dtype(0.1), p * dtype(0.5), ops.RealDiv(x=p, y=q) * q, ops.Maximum(x=p, y=q) - dtype(0.3)):
            rounded = (y, ops.Floor(x=y), ops.Ceil(x=y), ops.Rint(x=y))
            results += [ops.Cast(x=each, DstT=np.int32) for each in rounded]
    return results


def test_a_module_computes_sizes_as_numpy_does():
    def traced(x):
        results = arithmetic(raw_ops, x)
        # Otherwise a device would compute them, and not the module's host code.
        assert all(result.symbolic is not None for result in results)
        return results

    module = opkiln.compile(traced, opkiln.TensorSpec((None, None, None), "int8"))
    for shape in [(0, 1, 1), *np.random.default_rng(0).integers(1, 50, (40, 3)), (1, 3, 4), (1, 100_003, 2)]:
        x = np.zeros(shape, np.int8)
        np.testing.assert_array_equal(module(x), arithmetic(opkiln.reference, x), err_msg=str(shape))


def test_a_size_too_intricate_for_an_expression_is_computed_as_data():
    def remainder(ops, x):
        shape = ops.Shape(input=x)
        return ops.TruncateMod(x=shape * 3 - 7, y=shape * 2 - 5)

    module = opkiln.compile(lambda x: remainder(raw_ops, x), opkiln.TensorSpec((None, None), "int8"))
    for x in (np.zeros((size, size + 1), np.int8) for size in range(7)):
        np.testing.assert_array_equal(module(x), remainder(opkiln.reference, x))
