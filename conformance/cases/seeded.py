"""Cases that an op's case generator makes from a seed."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, get_origin

import numpy as np

from opkiln.conformance.cases import textures
from opkiln.conformance.cases.case import Case
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import DType, as_dtype

# Operands that are as much data as the first is.
_DATA = ("summand", "out_backprop")
_COVERING_DRAWS = 96


class _Even(Draw):
    """Has no favourite dtype."""

    def dtype(self, options: Sequence[DType]) -> DType:
        return self.one_of(*options)


def seeded_rng(seed: int, label: str, index: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(label.encode()), index])


def weights(op: str, draw: Draw) -> list[str]:
    """The operands to make constants: none, or all but the data."""
    return [name for name in OPS[op].operand_names[1:] if name not in _DATA] if draw.chance(0.5) else []


def drawn(op: str, generate: CaseGenerator, count: int, seed: int) -> Iterator[Case]:
    for index in range(count):
        draw = Draw(seeded_rng(seed, op, index), large=index % 2 == 1)
        arguments, constants = generate(draw), weights(op, draw)
        if textures.suits(op, arguments) and draw.chance(0.5):
            arguments = textures.textured(op, arguments, draw.one_of(*textures.SCENES), draw)
        yield Case.from_reference(op, f"seed{seed}-{index}", arguments, constants)


def covering(op: str, generate: CaseGenerator, others: Iterable[Case], seed: int) -> Iterator[Case]:
    """Small cases, each with a choice that no case before it makes."""
    seen = {choice for case in others if case.expected is not None for choice in choices(op, case.arguments)}
    for index in range(_COVERING_DRAWS):
        draw = _Even(seeded_rng(seed, f"{op} covering", index), large=False)
        arguments = generate(draw)
        if not (made := choices(op, arguments)) <= seen:
            seen |= made
            yield Case.from_reference(op, f"cover{seed}-{index}", arguments, weights(op, draw))


def choices(op: str, arguments: Arguments) -> set[tuple[str, str]]:
    """What a call picks where there are few options: the operands' dtypes, flags, modes and dtype attributes."""
    made = {(key.partition("[")[0], np.asarray(x).dtype.name) for key, x in OPS[op].flatten(arguments).items()}
    for name, parameter in OPS[op].parameters.items():
        value = arguments.get(name, parameter.default)
        if parameter.annotation == DType:
            made.add((name, as_dtype(value).name))
        elif parameter.annotation is bool or get_origin(parameter.annotation) is Literal:
            made.add((name, str(value)))
    return made
