"""Making a module fail, under any runner, at a call that breaks one of its checks (`dialects/stablehlo/checks.py`).

The device sums the checks up in a verdict: the number of the first that fails, or 0, and then that one's values.
Until the rewrites are done, the verdict is one more result of `main`, so they need to know nothing of checks.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, func, scf, tensor

from opkiln.dialects.stablehlo import hlo, indexing, mlir, regions
from opkiln.dialects.stablehlo.checks import CHECK
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.sizes import product, smaller
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering import entry_points
from opkiln.lowering.rewrites import driver
from opkiln.signature import FLOATS, DType, dtypes

_INT32, _INT64, _FLOAT32 = dtypes("int32 int64 float32")
_NOWHERE = np.iinfo(_INT32).max
_WORDS = ("failed_rule", "failed_value0", "failed_value1")


class Rule(NamedTuple):
    text: str
    dtypes: tuple[str, ...]  # Of the values that the verdict holds the bits of.


class _Failure(NamedTuple):
    happens: Tensor
    words: list[Tensor]  # The first of a verdict.


def return_verdict(module: Module) -> list[Rule]:
    """Replace the checks by a last result of `main`, if there are any."""
    found = list(filter(_is_check, driver.ops(driver.body(module), nested=True)))
    if not found:
        return []
    # Many GPUs lack int64.
    word = _INT64 if any(_word_of(x) == _INT64 for op in found for x in driver.operands(op)[1:]) else _INT32
    rules, verdict = list[Rule](), hlo.full((len(_WORDS),), 0, word)
    failures, end = _failures(driver.body(module), word, rules), _end(driver.body(module))
    with ir.InsertionPoint(end):
        for happens, (number, *culprits) in reversed(failures):
            own = indexing.broadcast_to(number, verdict.shape)
            for place, culprit in enumerate(culprits, 1):
                own = hlo.select(hlo.compare(indexing.count(len(_WORDS)), "EQ", place), culprit, own)
            verdict = hlo.select(happens, own, verdict)
        _return(module, [*end.operands, verdict.value])
    return rules


def _is_check(op: Operation) -> bool:
    return driver.kind(op) == "composite" and op.attributes["name"].value == CHECK


def _end(block: Any) -> Any:
    return list(block.operations)[-1].operation


def _failures(block: Any, word: DType, rules: list[Rule]) -> list[_Failure]:
    """Take the checks out of a block and its loops, and add their rules to `rules`."""
    failures, end = [], _end(block)
    for op in [op.operation for op in block.operations]:
        if _is_check(op):
            holds, *values = driver.operands(op)
            kinds = tuple((_FLOAT32 if x.dtype in FLOATS else _INT64).name for x in values)
            rules.append(Rule(op.attributes["composite_attributes"]["rule"].value, kinds))
            with ir.InsertionPoint(end):
                fails, culprits = _first_failure(holds, [hlo.convert(_bits(x), word) for x in values])
            failures.append(_Failure(fails, [hlo.constant(len(rules), word), *culprits]))
            op.erase()
        elif driver.kind(op) == "while" and (inside := _failures(op.regions[1].blocks[0], word, rules)):
            failures.append(_stopping_at(op, inside, word))
    return failures


def _stopping_at(loop: Operation, failures: Sequence[_Failure], word: DType) -> _Failure:
    """Make a loop carry a verdict, and end after the step that fails."""
    words = blank = [hlo.constant(0, word)] * len(_WORDS)
    condition, body = (region.blocks[0] for region in loop.regions)
    number, *_ = [
        block.add_argument(mlir.tensor_type((), word), loop.location) for block in (condition, body) for _ in blank
    ]
    with ir.InsertionPoint(_end(condition)):
        goes_on = hlo.binary("and", driver.operands(_end(condition))[0], hlo.compare(Tensor.of(number), "EQ", 0))
        _end(condition).operands[0] = goes_on.value
    with ir.InsertionPoint(end := _end(body)):
        for happens, own in reversed(failures):
            words = [hlo.select(happens, x, y) for x, y in zip([*own, *blank], words, strict=False)]
        ir.Operation.create(end.name, [], [*end.operands, *(x.value for x in words)])
    end.erase()
    with ir.InsertionPoint(loop), loop.location:
        longer = regions.operation("while", driver.operands(loop) + blank, regions.results(loop) + blank, {}, 2)
        for block, region in zip((condition, body), longer.regions, strict=True):
            block.append_to(region)
        for old, new in zip(loop.results, longer.results, strict=False):
            old.replace_all_uses_with(new)
        words = regions.results(longer)[-len(blank) :]
        failure = _Failure(hlo.compare(words[0], "NE", 0), words)
    loop.erase()
    return failure


def _word_of(x: Tensor) -> DType:
    return _INT32 if x.dtype in FLOATS or np.can_cast(x.dtype, _INT32) else _INT64


def _bits(x: Tensor) -> Tensor:
    return hlo.bitcast(hlo.convert(x, _FLOAT32), _INT32) if x.dtype in FLOATS else x


def _first_failure(holds: Tensor, values: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Whether there is one, and the values at that place."""
    if set(holds.shape) <= {1}:
        return hlo.unary("not", hlo.reshape(holds, ())), [hlo.reshape(x, ()) for x in values]
    axes, place = tuple(range(holds.ndim)), hlo.constant(0, _INT32)
    if values:
        steps = [indexing.extent(smaller(product(holds.shape[axis + 1 :]), _NOWHERE)) for axis in axes]
        terms = (indexing.places(holds.shape, axis) * step for axis, step in enumerate(steps))
        place = hlo.minimum(functools.reduce(Tensor.__add__, terms), _NOWHERE - 1)
    first = hlo.reduce(hlo.select(holds, _NOWHERE, place), "minimum", axes)
    culprits = [hlo.total(hlo.select(hlo.compare(place, "EQ", first), x, 0), axes) for x in values]
    return hlo.compare(first, "NE", _NOWHERE), culprits


def _return(module: Module, results: Sequence[Any]) -> None:
    main, end = driver.function(module), list(driver.body(module).operations)[-1]
    with ir.InsertionPoint(end):
        func.ReturnOp(results)
    end.operation.erase()
    main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(main.type.inputs, [y.type for y in results]))


def fail_on_verdict(module: Module, rules: Sequence[Rule]) -> None:
    """Take the verdict out of the results again, and act on it."""
    if not rules:
        return
    end, long = list(driver.body(module).operations)[-1], ir.IntegerType.get_signless(64)
    *results, verdict = end.operands
    names = _WORDS[: 1 + max(len(rule.dtypes) for rule in rules)]
    for name in names:
        entry_points.define_variable(module, name)
    with ir.InsertionPoint(module.body):
        _define_take_verdict(rules, names, long)
    with ir.InsertionPoint(end):
        words = [tensor.extract(verdict, [arith.constant(ir.IndexType.get(), place)]) for place in range(len(names))]
        words = [word if word.type == long else arith.extsi(long, word) for word in words]
        # IREE moves a store to the end of its block, past any failure, so these have a block of their own.
        failing = scf.IfOp(arith.cmpi(arith.CmpIPredicate.ne, words[0], arith.constant(long, 0)))
        with ir.InsertionPoint(failing.then_block):
            for name, word in zip(names, words, strict=True):
                entry_points.store(name, word)
            scf.YieldOp([])
        for number, rule in enumerate(rules, 1):
            is_kept = arith.cmpi(arith.CmpIPredicate.ne, words[0], arith.constant(long, number))
            entry_points.fail_unless(is_kept, entry_points.INVALID_ARGUMENT, rule.text)
    _return(module, results)


def _define_take_verdict(rules: Sequence[Rule], names: Sequence[str], long: Any) -> None:
    """A failure's text is fixed, so our runtime asks this function for the values."""
    take = func.FuncOp("take_verdict", ([], [long] * len(names)))
    take.attributes["iree.reflection"] = ir.DictAttr.get({"rules": ir.StringAttr.get(json.dumps(rules))})
    with ir.InsertionPoint(take.add_entry_block()):
        words = [entry_points.load(name, long) for name in names]
        # Only the rule needs a reset. But IREE overlooks stores in a branch, and would merge the others as equal.
        for place, name in enumerate(names):
            entry_points.store(name, arith.constant(long, place))
        func.ReturnOp(words)
