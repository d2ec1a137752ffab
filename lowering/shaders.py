"""Patching the SPIR-V that IREE generates. tests/lowering/test_gpu_faults.py shows each fault."""

from collections.abc import Iterator
from typing import Any

from iree.compiler import ir

from opkiln.dialects.stablehlo import mlir, program
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.lowering.rewrites import driver

_ARITHMETIC = {"spirv.FAdd", "spirv.FSub", "spirv.FMul", "spirv.FDiv", "spirv.FNegate"}
# Along one axis, the most that Vulkan promises.
_MOST_WORKGROUPS = 65535


def patch(bytecode: bytes) -> bytes:
    """Takes and gives IREE's module after its phase `executable-targets`."""
    with program.new_context(), ir.Location.unknown():
        module = ir.Module.parse(bytecode)
        for variant in _inside(module.operation, "hal.executable", "hal.executable.variant"):
            (shader,) = _inside(variant, "builtin.module", "spirv.module")
            (function,) = _inside(shader, "spirv.func")
            _keep_arithmetic(shader, function)
            _drop_non_writable(shader)
            (counts,) = _inside(variant, "hal.executable.export", "hal.return")
            _fold_workgroups(counts, function)
        return program.bytecode(module)


def _inside(op: Operation, name: str, *deeper: str) -> Iterator[Any]:
    for child in list(op.regions[0].blocks[0].operations):
        if child.operation.name == name:
            yield from _inside(child.operation, *deeper) if deeper else [child.operation]


def _keep_arithmetic(shader: Any, function: Any) -> None:
    """Left alone, a driver treats floats as exact and finite: (x + 1) - 1 becomes x, and x - x and 0 * x become 0."""
    widths = set()

    def mark(op: Operation) -> Any:
        if op.name in _ARITHMETIC:
            op.attributes["no_contraction"] = ir.UnitAttr.get()
        for value in op.results:
            element = value.type.element_type if isinstance(value.type, ir.VectorType) else value.type
            if isinstance(element, ir.FloatType):
                widths.add(element.width)
        return ir.WalkResult.ADVANCE

    function.walk(mark)
    with ir.InsertionPoint(shader.regions[0].blocks[0]):
        for width in sorted(widths):
            attributes = {
                "fn": ir.FlatSymbolRefAttr.get(function.attributes["sym_name"].value),
                "execution_mode": ir.Attribute.parse("#spirv.execution_mode<SignedZeroInfNanPreserve>"),
                "values": _words(width),
            }
            ir.Operation.create("spirv.ExecutionMode", attributes=attributes)
    # This attribute has no Python accessors. It holds a version, a list of capabilities and a list of extensions.
    _, capabilities, extensions = str(shader.attributes["vce_triple"]).split("[")
    # IREE writes code for the version that we ask for, but labels it 1.0, in which it is invalid.
    needs = f"#spirv.vce<v1.6, [SignedZeroInfNanPreserve, {capabilities}[{extensions}"
    shader.attributes["vce_triple"] = ir.Attribute.parse(needs)


def _drop_non_writable(shader: Any) -> None:
    """On NVIDIA's driver sums missed their own stores, as if one read-only buffer made all of its type so."""
    for variable in _inside(shader, "spirv.GlobalVariable"):
        if "non_writable" in variable.attributes:
            del variable.attributes["non_writable"]


def _words(value: int) -> Any:
    return ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IntegerType.get_signless(32), value)])


def _fold_workgroups(counts: Any, function: Any) -> None:
    """IREE lines up all workgroups along x, however many. Put them in rows; its shader skips any that are too many."""
    x, y, _ = (value.owner for value in counts.operands)
    if not all(getattr(op, "name", "") == "arith.constant" for op in (x, y)):
        return
    total, index = x.attributes["value"].value, ir.IndexType.get()
    if total <= _MOST_WORKGROUPS or y.attributes["value"].value != 1:
        return
    rows = -(-total // _MOST_WORKGROUPS)
    width = -(-total // rows)
    with ir.InsertionPoint(counts):
        for axis, count in enumerate((width, rows)):
            counts.operands[axis] = mlir.create("arith.constant", index, value=ir.IntegerAttr.get(index, count))
    for address in _inside(function, "spirv.mlir.addressof"):
        if "WorkgroupId" in address.attributes["variable"].value:
            for read in [read for load in driver.users(address.result) for read in driver.users(load.result)]:
                with ir.InsertionPoint(read):
                    read.result.replace_all_uses_with(_place_in_line(read.operands[0], width))


def _place_in_line(position: Any, width: int) -> Any:
    word = position.type.element_type
    column, row = (mlir.create("spirv.CompositeExtract", word, position, indices=_words(axis)) for axis in range(2))
    step = mlir.create("spirv.Constant", word, value=_words(width)[0])
    return mlir.create("spirv.IAdd", word, column, mlir.create("spirv.IMul", word, row, step))
