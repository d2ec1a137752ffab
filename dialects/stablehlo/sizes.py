"""Sizes: whole numbers, or symbolic expressions in the sizes that a program's inputs leave open.

An expression is a polynomial in atoms. An atom is a variable, or a function of other sizes such as `n1 // 2`.
Arithmetic gives an `int` whenever the result is known, and `==` compares the form of two expressions. An ordering
gives a `bool` where it can be proved, and else a condition: an expression that is 1 where it holds and 0 elsewhere.
"""

import ast
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple, NoReturn, TypeGuard

from opkiln.dialects.stablehlo import size_floats
from opkiln.errors import UnsupportedError

# The variable of every leading open size. It may be 0, and all others are at least 1.
BATCH = "batch"
_LONGEST_TEXT = 20_000
_BEYOND_REACH = 2**61
# Bounding by cases takes time that is exponential in the number of atoms.
_MOST_CASES = 6


class OpenSizeError(UnsupportedError):
    """A number was needed where the size is open."""


@dataclass(frozen=True, order=True)
class Atom:
    text: str
    name: str = field(compare=False)
    operands: tuple["Size", ...] = field(default=(), compare=False)


Monomial = tuple[Atom, ...]
Terms = Mapping[Monomial, int]


def _for_sizes(method: Callable[["Symbolic", "Size"], "Size"]) -> Callable[["Symbolic", "Size"], "Size"]:
    """With any other kind of operand, such as a tensor, the arithmetic is left to that."""
    return lambda self, other: method(self, other) if isinstance(other, int | Symbolic | Integral) else NotImplemented


class Symbolic:
    """A size that is known only at a call."""

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        products = (_product_text(monomial, factor) for monomial, factor in self.terms.items())
        self.text = " + ".join(products).replace("+ -", "- ")
        if len(self.text) > _LONGEST_TEXT:
            raise OpenSizeError(f"a size is too intricate to leave open: {self.text[:100]}...")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        """In braces, so that a call can put the number in its place in a message."""
        return f"{{{self.text}}}"

    def __index__(self) -> NoReturn:
        raise OpenSizeError(f"needs a fixed size in place of {self}")

    def __bool__(self) -> bool:
        return proves(self > 0) or proves(self < 0) or self.__index__()

    @_for_sizes
    def __add__(self, other: "Size") -> "Size":
        total = Counter(self.terms)
        total.update(_terms(other))
        return _polynomial(total)

    @_for_sizes
    def __mul__(self, other: "Size") -> "Size":
        total = Counter[Monomial]()
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                # A condition is its own square.
                total[tuple(sorted([*left, *(x for x in right if x.name != "holds" or x not in left)]))] += a * b
        return _polynomial(total)

    def __neg__(self) -> "Size":
        return self * -1

    @_for_sizes
    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    @_for_sizes
    def __floordiv__(self, other: "Size") -> "Size":
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> "Size":
        return _floor_divide(other, self)

    @_for_sizes
    def __mod__(self, other: "Size") -> "Size":
        return self - self // other * other

    def __rmod__(self, other: int) -> "Size":
        return other - other // self * self

    def __ge__(self, other: "Size") -> "Size":
        return _is_not_negative(self - other)

    def __gt__(self, other: "Size") -> "Size":
        return self >= other + 1

    def __le__(self, other: "Size") -> "Size":
        return _is_not_negative(other - self)

    def __lt__(self, other: "Size") -> "Size":
        return self <= other - 1

    __radd__, __rmul__ = __add__, __mul__


Size = int | Symbolic
Shape = tuple[Size, ...]
Edges = tuple[tuple[Size, Size], ...]


class Range(NamedTuple):
    """Like Python's, but of `size` steps, and for bounds that may be open."""

    start: Size
    size: Size
    step: int = 1

    @classmethod
    def between(cls, start: Size, stop: Size, step: int = 1) -> "Range":
        """For a positive step, and a `stop` that is not below `start`."""
        return cls(start, -((start - stop) // step), step)

    @property
    def stop(self) -> Size:
        """One past the last."""
        return self.start if self.size == 0 else self.start + (self.size - 1) * self.step + 1


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Symbolic) else {(): operator.index(size)}


def _polynomial(terms: Terms) -> Size:
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    return Symbolic(kept) if any(kept) else kept.get((), 0)


def _product_text(monomial: Monomial, factor: int) -> str:
    if not monomial:
        return str(factor)
    return {1: "", -1: "-"}.get(factor, f"{factor}*") + "*".join(atom.text for atom in monomial)


def text(size: Size) -> str:
    return size.text if isinstance(size, Symbolic) else str(int(size))


def variable(name: str) -> Symbolic:
    return Symbolic({(Atom(name, name),): 1})


def _atom(name: str, *operands: Size) -> Size:
    words = f"{name}({', '.join(map(text, operands))})"
    return Symbolic({(Atom(words, name, operands),): 1})


def is_fixed(shape: Sequence[Size]) -> TypeGuard[tuple[int, ...]]:
    return not any(isinstance(size, Symbolic) for size in shape)


def fixed(size: Size) -> int:
    """The number, where an open size cannot serve."""
    return operator.index(size)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = functools.reduce(operator.mul, sizes, 1)
    return result


# Conditions.


def proves(condition: Size) -> bool:
    """Whether it holds whatever the open sizes are."""
    return not isinstance(condition, Symbolic) and bool(condition)


def allows(condition: Size) -> bool:
    """Whether it may hold."""
    return isinstance(condition, Symbolic) or bool(condition)


def every(conditions: Iterable[Size]) -> Size:
    return product(conditions)


def equal(a: Size, b: Size) -> Size:
    return a == b or (a >= b) * (a <= b)


def same(a: Sequence[Size], b: Sequence[Size]) -> Size:
    """The condition that two shapes are equal."""
    return len(a) == len(b) and every(map(equal, a, b))


def choose(condition: Size, a: Size, b: Size) -> Size:
    if not isinstance(condition, Symbolic):
        return a if condition else b
    # Multiplying out would repeat the condition for each term.
    return b + (a - b) * condition if len(_terms(a - b)) <= 1 else _atom("choose", condition, a, b)


def _is_not_negative(size: Size) -> Size:
    # A limit such as the largest int64 is beyond any size, and arithmetic on it would overflow at run time.
    if abs(constant := _terms(size).get((), 0)) >= _BEYOND_REACH:
        return constant > 0
    if _least(size) >= 0 or _least(-size) > 0:
        return _least(size) >= 0
    return _atom("holds", size)


# Functions.


def larger(a: Size, b: Size) -> Size:
    return a if proves(a >= b) else b if proves(b >= a) else _extreme("max", a, b)


def smaller(a: Size, b: Size) -> Size:
    return b if proves(a >= b) else a if proves(b >= a) else _extreme("min", a, b)


def _extreme(name: str, a: Size, b: Size) -> Size:
    """What the two share is taken out, and so is what they subtract. Then `n + max(9 - n, 0)` is `max(9, n)`."""
    left, right = _terms(a), _terms(b)
    shared = _polynomial({m: min(left.get(m, 0), right.get(m, 0)) for m in {*left, *right} if m})
    return shared + _atom(name, *sorted((a - shared, b - shared), key=text))


def _floor_divide(a: Size, b: Size) -> Size:
    """Dividing by 0 gives some number, so that a program can go on to refuse it."""
    if isinstance(b, Symbolic):
        quotient = _exact_quotient(a, b)
        return _atom("div", a, b) if quotient is None else quotient
    if b <= 0:
        return _floor_divide(-a, -b) if b else a
    if not isinstance(a, Symbolic):
        return a // b
    whole = _polynomial({m: (n // b if n > 0 or not m else -(-n // b)) for m, n in a.terms.items()})
    rest = a - whole * b
    return whole + (_divide_reduced(rest, b) if isinstance(rest, Symbolic) else 0)


def _divide_reduced(a: Symbolic, b: int) -> Size:
    """For factors that are smaller than `b`. Like quotients get one form, so that they cancel."""
    factors = [factor for monomial, factor in a.terms.items() if monomial]
    if factors[0] < 0:
        return -((b - 1 - a) // b)
    if (common := math.gcd(b, *factors)) > 1:
        return _polynomial({monomial: factor // common for monomial, factor in a.terms.items()}) // (b // common)
    for monomial, factor in a.terms.items():
        if factor == len(monomial) == 1 and monomial[0].name == "div" and isinstance(monomial[0].operands[1], int):
            inner, divisor = monomial[0].operands
            return (inner + (a - Symbolic({monomial: 1})) * divisor) // (b * divisor)
    low, high = bounds(a)
    return int(low) // b if high - low < b and low // b == high // b else _atom("div", a, b)


def _exact_quotient(a: Size, b: Symbolic) -> Size | None:
    """By long division."""
    (leading, divisor), quotient = next(iter(b.terms.items())), list[Size]()
    while a != 0:
        monomial, factor = next(iter(_terms(a).items()))
        if factor % divisor or Counter(leading) - Counter(monomial) or len(quotient) > 100:
            return None
        quotient.append(_polynomial({tuple((Counter(monomial) - Counter(leading)).elements()): factor // divisor}))
        a -= quotient[-1] * b
    return sum(quotient)


def apply(name: str, *operands: Size) -> Size:
    """The function that an atom of that name stands for."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](*operands)
    return size_floats.FUNCTIONS[name](*operands) if is_fixed(operands) else _atom(name, *operands)


_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "div": _floor_divide,
    "max": larger,
    "min": smaller,
    "holds": _is_not_negative,
    "choose": choose,
}


# Bounds.


def bounds(size: Size) -> tuple[float, float]:
    """What it can never be below or above."""
    return _least(size), -_least(-size)


def most(size: Size) -> int:
    """For a size that has an upper bound."""
    return int(bounds(size)[1])


@functools.lru_cache(1 << 14)
def _least(size: Size) -> float:
    if not isinstance(size, Symbolic):
        return size
    ranges = ([(n, n), *map(_atom_bounds, monomial)] for monomial, n in size.terms.items())
    least = sum(functools.reduce(_times, factors)[0] for factors in ranges)
    # Term by term, that overlooks what the atoms have in common. So the outermost one is also taken apart.
    atoms = [m[0] for m in size.terms if len(m) == 1 and m[0].name in ("div", "max", "min")]
    if not 0 < len(atoms) <= _MOST_CASES:
        return least
    atom = max(atoms, key=lambda atom: len(atom.text))
    factor, (a, b) = size.terms[(atom,)], atom.operands
    rest = size - Symbolic({(atom,): factor})
    if atom.name != "div":
        pick = max if (atom.name == "max") == (factor > 0) else min
        return max(least, pick(_least(rest + a * factor), _least(rest + b * factor)))
    scaled = _least(rest * b + (a - (b - 1) * (factor > 0)) * factor) if isinstance(b, int) else -math.inf
    return max(least, -(-scaled // fixed(b))) if math.isfinite(scaled) else least


def _times(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    products = [x and y and x * y for x in a for y in b]
    return min(products), max(products)


def _atom_bounds(atom: Atom) -> tuple[float, float]:
    if not atom.operands:
        return atom.name != BATCH, math.inf
    if atom.name in ("holds", "fless"):
        return 0, 1
    if atom.name not in _FUNCTIONS:
        return -math.inf, math.inf
    (a, b), (c, d) = map(bounds, atom.operands[-2:])
    if atom.name == "choose":
        return min(a, c), max(b, d)
    if atom.name != "div":
        return (max(a, c), max(b, d)) if atom.name == "max" else (min(a, c), min(b, d))
    if c == d:
        return a // c if math.isfinite(a) else a, b // c if math.isfinite(b) else b
    return (0, b) if min(a, c) >= 0 else (-math.inf, math.inf)


# Evaluating and reading.


def evaluate(size: Size, variables: Mapping[str, Any], call: Callable[..., Any] = apply) -> Any:
    """With these values for the variables, which may be anything that adds and multiplies. `call` does functions."""

    def value(atom: Atom) -> Any:
        if atom.operands:
            return call(atom.name, *(evaluate(x, variables, call) for x in atom.operands))
        return variables[atom.name] if atom.name in variables else variable(atom.name)

    terms = (functools.reduce(operator.mul, map(value, monomial), n) for monomial, n in _terms(size).items())
    return functools.reduce(operator.add, terms)


def variables_of(size: Size) -> set[str]:
    atoms = [atom for monomial in _terms(size) for atom in monomial]
    return set().union(*map(_variables_in, atoms))


def _variables_in(atom: Atom) -> set[str]:
    return set().union(*map(variables_of, atom.operands)) if atom.operands else {atom.name}


_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


@functools.lru_cache(1 << 14)
def parse(words: str) -> Size:
    """The inverse of `text`."""

    def read(node: ast.expr) -> Any:
        match node:
            case ast.BinOp(left, sign, right):
                return _OPERATORS[type(sign)](read(left), read(right))
            case ast.UnaryOp(_, operand):
                return -read(operand)
            case ast.Call(ast.Name(name), operands):
                return _atom(name, *map(read, operands))
            case ast.Name(name):
                return variable(name)
        return ast.literal_eval(node)

    size: Size = read(ast.parse(words, mode="eval").body)
    return size
