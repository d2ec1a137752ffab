"""Cases that are compiled with open sizes, and then called at several sizes, some of which break the op's rules."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

import opkiln
from opkiln import raw_ops
from opkiln.conformance.cases.case import Case, is_rejected, lower_cases
from opkiln.conformance.cases.draw import CaseGenerator, Draw
from opkiln.conformance.cases.seeded import seeded_rng, weights
from opkiln.dialects.stablehlo.sizes import OpenSizeError
from opkiln.dialects.tensorflow.declare import Known
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import Array, as_array

# A module has one batch, so every case that uses it has these in its successive calls.
BATCHES = (3, 5, 1, 0)
# The inputs that are known at compile time, and that graphs compute from `Shape`.
_SHAPE_OPERANDS = {
    *("begin", "crops", "depth", "dims", "end", "input_sizes", "limit", "multiples", "num", "num_segments"),
    *("orig_input_shape", "paddings", "s0", "s1", "shape", "size", "size_indices", "size_splits", "start"),
}
_TRIES, _MOST_INVALID_CALLS = 8, 4


class Place(NamedTuple):
    """An axis of an operand, or an element of a shape operand."""

    name: str
    position: int


Sizes = dict[Place, int]


@dataclass(frozen=True, eq=False)
class OpenCase(Case):
    # The sizes that a call chooses. Each one in a shape operand is the length of a further input.
    places: tuple[Place, ...] = ()
    # Elements of shape operands that are a multiple of an open axis instead: that axis, and the factor.
    multiples: Mapping[Place, tuple[Place, int]] = field(default_factory=dict)
    # Without the batch, an operand arrives under one more axis, so that its own first axis is open like any other.
    has_batch: bool = False
    later_calls: tuple[Case, ...] = ()

    @property
    def calls(self) -> list[Case]:
        return [replace(self, later_calls=()), *self.later_calls]

    @property
    def data(self) -> dict[str, Array]:
        operands, sizes = super().data, _sizes(self)
        lengths = {str(p): np.zeros((1, sizes[p]), np.int32) for p in self.places if p.name not in operands}
        return {name: x[None] if self._is_nested(name) else x for name, x in operands.items()} | lengths

    @property
    def specs(self) -> list[opkiln.TensorSpec]:
        axes = set(map(self._input_axis, self.places))
        return [
            opkiln.TensorSpec([None if (name, axis) in axes else n for axis, n in enumerate(x.shape)], x.dtype)
            for name, x in self.data.items()
        ]

    @property
    def call(self) -> str:
        return f"{super().call} with open {', '.join(f'{name}:{i}' for name, i in (*self.places, *self.multiples))}"

    def fed(self, tensors: Iterable[Any]) -> dict[str, Any]:
        inputs = dict(zip(self.data, tensors, strict=False))
        operands = {
            name: raw_ops.Squeeze(input=inputs[name], axis=[0]) if self._is_nested(name) else inputs[name]
            for name in super().data
        }
        sources = {place: (place, 1) for place in self.places if place.name not in operands} | dict(self.multiples)
        computed = {}
        for name in dict.fromkeys(place.name for place in sources):
            known = as_array(self.arguments[name])
            elements = list(known.flat)
            for place, (source, factor) in sources.items():
                if place.name == name:
                    key, axis = self._input_axis(source)
                    shape = raw_ops.Shape(input=inputs[key], out_type=known.dtype)
                    elements[place.position] = raw_ops.GatherV2(params=shape, indices=axis, axis=0) * factor
            computed[name] = raw_ops.Reshape(tensor=raw_ops.Pack(values=elements), shape=known.shape)
        return self.arguments | OPS[self.op].unflatten(operands) | computed

    def _is_nested(self, name: str) -> bool:
        return not self.has_batch and (name, 0) in self.places

    def _input_axis(self, place: Place) -> tuple[str, int]:
        if place.name in _shape_operands(self):
            return str(place), 1
        return place.name, place.position + self._is_nested(place.name)


def _shape_operands(case: Case) -> dict[str, Array]:
    known = [name for name, p in OPS[case.op].parameters.items() if isinstance(p.role, Known) and not p.is_list]
    arrays = {name: as_array(case.arguments[name]) for name in known if name in _SHAPE_OPERANDS}
    return {name: x for name, x in arrays.items() if x.dtype in (np.int32, np.int64)}


def _sizes(case: Case) -> Sizes:
    """All that could be open."""
    operands = {name: x.shape for name, x in case.operands.items() if name.partition("[")[0] not in case.constants}
    lists = operands | {name: x.ravel().tolist() for name, x in _shape_operands(case).items()}
    return {Place(name, i): size for name, sizes in lists.items() for i, size in enumerate(sizes)}


class _Roomy(Draw):
    """Seldom gives a size of 1, which stays fixed in case the op broadcasts it."""

    def batch(self) -> int:
        return self.between(2, 3)

    def extent(self, rank: int = 2) -> int:
        return max(2, super().extent(rank))


def drawn(op: str, generate: CaseGenerator, count: int, seed: int) -> Iterator[OpenCase]:
    """In turn: small with all that the op takes open, layer-sized with some of that, and small with some."""
    for index in range(count):
        draw = _draw(op, seed, index)
        if case := _roomy_case(op, f"open{seed}-{index}", generate, draw):
            if index % 3:
                case = replace(case, constants=frozenset(weights(op, draw)))
            places = [place for place in _candidates(case) if index % 3 == 0 or draw.chance(0.7)]
            if places := _openable(case, places):
                yield _with_later_calls(_opened(case, places, draw), draw)


def refusals(op: str, generate: CaseGenerator, count: int) -> Iterator[tuple[Case, list[Place]]]:
    """Small cases, each with the sizes that the op needs as numbers."""
    for index in range(count):
        if case := _roomy_case(op, "", generate, _draw(op, 0, 3 * index)):
            places = _candidates(case)
            yield case, sorted(set(places) - set(_openable(case, places)))


def _draw(op: str, seed: int, index: int) -> Draw:
    return _Roomy(seeded_rng(seed, f"{op} open", index), large=index % 3 == 1)


def _roomy_case(op: str, name: str, generate: CaseGenerator, draw: Draw) -> Case | None:
    """Of a few, the one with the most to open and no empty tensor."""
    calls = [Case(op, name, generate(draw), None) for _ in range(_TRIES // 2)]
    ranked = sorted(calls, key=lambda call: -len(_candidates(call)))
    cases = (Case.from_reference(op, name, call.arguments) for call in ranked)
    return next((case for case in cases if not _has_empty_tensor(case)), None)


def _has_empty_tensor(case: Case) -> bool:
    # Batch normalization has empty vectors in the place of the statistics that it does not use.
    return any(x.size == 0 and not (case.op.startswith("FusedBatchNorm") and x.ndim == 1) for x in case.arrays)


def _candidates(case: Case) -> list[Place]:
    # A huge element of a shape operand stands for "to the end".
    return [place for place, size in _sizes(case).items() if 1 < size < 1 << 16]


def _openable(case: Case, places: Sequence[Place]) -> list[Place]:
    """Those of the places that the op takes open, with the earlier ones preferred."""

    def needs_number(chosen: Sequence[Place]) -> bool:
        try:
            lower_cases([OpenCase(**vars(case), places=tuple(chosen))])
        except Exception as error:  # Any other way in which it stops is for the runner to report.
            return isinstance(error, OpenSizeError)
        return False

    if not needs_number(places):
        return list(places)
    kept: list[Place] = []
    for place in places:
        kept += [] if needs_number([*kept, place]) else [place]
    return kept


def _opened(case: Case, places: Sequence[Place], draw: Draw) -> OpenCase:
    sizes, operands, multiples = _sizes(case), case.operands, {}
    for place in places:
        divisors = [axis for axis in places if axis.name in operands and sizes[place] % sizes[axis] == 0]
        if place.name not in operands and divisors and draw.chance(0.8):
            axis = max(divisors, key=sizes.__getitem__)
            multiples[place] = axis, sizes[place] // sizes[axis]
    return OpenCase(**vars(case), places=tuple(p for p in places if p not in multiples), multiples=multiples)


def _with_later_calls(case: OpenCase, draw: Draw) -> OpenCase:
    """Adds a call with larger sizes, one with smaller ones, one with an empty batch, and invalid ones."""
    sizes = _sizes(case)
    leading = [place for place in case.places if place.position == 0 and place.name in case.operands]
    batched, calls = replace(case, has_batch=True), list[OpenCase]()
    if len({sizes[place] for place in leading}) == 1:
        calls = [call for batch in BATCHES if (call := _valid_call(batched, dict.fromkeys(leading, batch)))]
    if len(calls) != len(BATCHES):
        calls, leading = [case] * 3, []
    free = [place for place in case.places if place not in leading]

    # Equal sizes are likely to belong together, but may be alike by chance.
    groups = [[place for place in free if sizes[place] == size] for size in sorted({sizes[p] for p in free})]
    for group in groups:
        size = sizes[group[0]]
        if larger := _valid_call(calls[1], dict.fromkeys(group, draw.one_of(2 * size, size + draw.between(1, 9)))):
            # A group that can grow meets no other size, so shrinking it to 1 asks for no broadcasting.
            smaller = (_valid_call(calls[2], dict.fromkeys(group, less)) for less in (1, size - 1))
            calls[1:3] = larger, next(filter(None, smaller), calls[2])
        elif len(group) > 1:
            groups += [[place] for place in group]
    if not leading and calls[1] is case:
        # As with a gradient, the sizes may be able to change only all at once.
        at_once = ({p: sizes[p] * 2 for p in free}, {p: sizes[p] + 1 for p in free})
        calls = [case, *filter(None, (_valid_call(case, change) for change in at_once))]

    changes = [{place: size} for place in free for size in (1, sizes[place] + 1)]
    spoiled = [_resized(calls[0], changes[i]) for i in draw.rng.permutation(len(changes))[:_TRIES]]
    invalid = [call for call in spoiled if is_rejected(call.op, call.arguments)][:_MOST_INVALID_CALLS]
    return replace(calls[0], later_calls=(*calls[1:], *invalid))


def _resized(case: OpenCase, sizes: Sizes) -> OpenCase:
    """With its data cropped or repeated, and as yet no expected results."""
    sizes = sizes | {place: sizes[axis] * factor for place, (axis, factor) in case.multiples.items() if axis in sizes}
    operands, shapes = case.operands, {name: x.copy() for name, x in _shape_operands(case).items()}
    for (name, position), size in sizes.items():
        if name in operands:
            operands[name] = operands[name].take(np.arange(size), position, mode="wrap")
        else:
            shapes[name].flat[position] = size
    return replace(case, arguments=case.arguments | OPS[case.op].unflatten(operands) | shapes, expected=None)


def _valid_call(case: OpenCase, sizes: Sizes) -> OpenCase | None:
    """None unless the op takes these sizes when they are fixed, and only an empty batch makes a result empty."""
    call = _resized(case, sizes)
    try:
        call = replace(call, expected=Case.from_reference(call.op, call.name, call.arguments).expected)
    except Exception:  # A reference may stop in any way on sizes that make no sense.
        return None
    # With constants, the op also checks values, such as indices that a smaller size has left out of range.
    if is_rejected(call.op, call.arguments, OPS[call.op].operand_names):
        return None
    return call if 0 in sizes.values() or not _has_empty_tensor(call) else None
