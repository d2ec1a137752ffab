"""Functions of 64-bit words."""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm

from opkiln.dialects.stablehlo.mlir import create
from opkiln.lowering.algorithms.indices import Index, Int, raw, word_type
from opkiln.lowering.kernels.code.memory import Pointer


@dataclass(frozen=True)
class Function:
    name: str

    @classmethod
    def define(cls, name: str, words: int, emit: Callable[..., None]) -> "Function":
        """Beside the function that is being built."""
        module = ir.InsertionPoint.current.block.owner.operation
        while module.name != "builtin.module":
            module = module.parent
        signature = ir.TypeAttr.get(ir.Type.parse(f"!llvm.func<void ({', '.join(['i64'] * words)})>"))
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            op = llvm.LLVMFuncOp(name, signature, linkage=ir.Attribute.parse("#llvm.linkage<internal>"), no_inline=True)
        # IREE takes any other for an entry point.
        op.attributes["sym_visibility"] = ir.StringAttr.get("private")
        with ir.InsertionPoint(op.body.blocks.append(*[word_type()] * words)):
            emit(*map(Int, op.body.blocks[0].arguments))
            llvm.ReturnOp()
        return cls(name)

    @property
    def address(self) -> Int:
        symbol = ir.FlatSymbolRefAttr.get(self.name)
        pointer = create("llvm.mlir.addressof", ir.Type.parse("!llvm.ptr"), global_name=symbol)
        return Int(create("llvm.ptrtoint", word_type(), pointer))

    def __call__(self, *words: Index) -> None:
        llvm.CallOp(None, list(map(raw, words)), [], ir.DenseI32ArrayAttr.get([]), callee=self.name)


def call_closure(closure: Pointer) -> None:
    """Call the function whose address is the closure's first word, and give it the closure.

    IREE refuses an indirect call. LLVM resumes a coroutine with just such a one.
    """
    create("llvm.intr.coro.resume", None, closure.value)
