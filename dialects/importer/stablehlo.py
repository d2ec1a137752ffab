"""StableHLO as a model: in a file of its own, or in an XlaCallModule node.

Other processes parse it first, since MLIR's parsers can crash on a damaged file.
"""

import importlib.util
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from opkiln.dialects.importer import graphdef, splicing
from opkiln.dialects.importer.model import DEFAULT_SIGNATURE, Model, Signature
from opkiln.dialects.importer.nodes import Node, Port
from opkiln.dialects.stablehlo import hlo, program
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow import protos
from opkiln.errors import FileError, InvalidTypeError, UnavailableError, UnsupportedError, require
from opkiln.signature import TensorSpec

CALL = "XlaCallModule"
_BYTECODE, _PORTABLE = b"ML\xefR", b"StableHLO_v"
_TEXT = re.compile(
    rb'(\xef\xbb\xbf)?(\s|//[^\n]*+)*+(module\s*[{@]|module\s+attributes|func\.func\s|"builtin\.module"|#\w+ = \w+[(<])'
)
_PASSES = "builtin.module(func.func(chlo-legalize-to-stablehlo))"


def is_module(content: bytes) -> bool:
    return content.startswith(_BYTECODE) or bool(_TEXT.match(content))


class StableHloModel(Model):
    """A placeholder for each argument of the entry function, and one node that calls it."""

    def __init__(self, content: bytes) -> None:
        bytecode, graph = _readable(content), protos.GraphDef(versions={"producer": 1000})
        with program.new_context():
            module = _parse(bytecode)
            main = splicing.entry(module)
            self._counts = Counter(op.name for op in splicing.operations(module.operation) if len(op.results))
            arguments = list(main.regions[0].blocks[0].arguments)
            names = [a.location.name_str if isinstance(a.location, ir.NameLoc) else "" for a in arguments]
            if len(set(names) - {"", "main"}) < len(names) or any(":" in name or "^" in name for name in names):
                names = [f"input{i}" for i in range(len(names))]
            for name, x in zip(names, map(splicing.declared, arguments), strict=True):
                attrs = {"dtype": {"type": graphdef.data_type(x.dtype)}, "shape": {"shape": _dims(x)}}
                graph.node.add(name=name, op="Placeholder", attr=attrs)
            results = [splicing.declared(value) for value in list(main.regions[0].blocks[0])[-1].operands]
        described = {
            "Tout": {"list": {"type": [graphdef.data_type(x.dtype) for x in results]}},
            "_output_shapes": {"list": {"shape": [_dims(x) for x in results]}},
        }
        graph.node.add(name="main", op=CALL, input=names, attr={"module": {"s": bytecode}, **described})
        outputs = {f"output{i}": Port("main", i) for i in range(len(results))}
        signature = Signature({name: Port(name) for name in names}, outputs)
        super().__init__("StableHLO module", graph, {DEFAULT_SIGNATURE: signature})

    def op_counts(self, nodes: Iterable[Node]) -> Counter[str]:
        return self._counts


def _dims(x: TensorSpec) -> dict[str, Any]:
    return {"dim": [{"size": -1 if size is None else size} for size in x.shape]}


def call(node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
    """Add the body of an XlaCallModule's module to the program being traced."""
    require("module" in node.attrs, f"{CALL} needs a module")
    platforms = list(node.attrs["platforms"].list.s) if "platforms" in node.attrs else []
    module = _parse(_readable(node.attrs["module"].s))
    parameters = [splicing.declared(value) for value in splicing.entry(module).regions[0].blocks[0].arguments]
    if len(platforms) > 1:
        names = ", ".join(name.decode(errors="replace") for name in platforms)
        if b"CPU" not in platforms:
            raise UnsupportedError(f"its module is for {names}; export it with 'cpu' among its platforms")
        require(parameters and parameters[0].dtype.kind == "i", f"a module for {names} must first take an index")
        operands = [hlo.constant(platforms.index(b"CPU"), parameters[0].dtype), *operands]
    require(len(parameters) == len(operands), f"the module takes {len(parameters)} inputs, got {len(operands)}")
    for want, x in zip(parameters, operands, strict=True):
        if not splicing.may_be(x, want):
            raise InvalidTypeError(f"the module takes {want}, got {x}")
    return splicing.splice(module, operands)


def _parse(bytecode: bytes) -> Any:
    # JAX annotates ops in dialects that IREE lacks. An op of such a dialect is refused by name later.
    ir.Context.current.allow_unregistered_dialects = True
    try:
        return ir.Module.parse(bytecode)
    except ir.MLIRError:
        # All else that iree-opt writes can be parsed from memory.
        raise UnsupportedError(splicing.RESOURCES) from None


def _readable(content: bytes) -> bytes:
    """Verified bytecode, in the version that our bindings read."""
    if content.startswith(_BYTECODE) and _PORTABLE in content[:32]:
        content = _jaxlib(content, "reading a portable artifact (VHLO)")
    command = [
        find_tool("iree-opt"),
        "-",
        "--emit-bytecode",
        "--allow-unregistered-dialect",
        f"--pass-pipeline={_PASSES}",
    ]
    try:
        return _run([*command, "--mlir-print-op-on-diagnostic=false"], content.removeprefix(b"\xef\xbb\xbf"))
    except FileError:
        # Plain bytecode is tied to the version of MLIR that wrote it.
        if content.startswith(_BYTECODE) and importlib.util.find_spec("jaxlib"):
            return _readable(_jaxlib(content, "reading this bytecode"))
        raise


def _jaxlib(content: bytes, job: str) -> bytes:
    if not importlib.util.find_spec("jaxlib"):
        raise UnavailableError(f"{job} takes jaxlib: pip install 'opkiln[jax]'. The compiled module does not need it")
    return _run([sys.executable, "-P", str(Path(__file__).with_name("jaxlib_text.py"))], content)


def _run(command: Sequence[Any], content: bytes) -> bytes:
    done = subprocess.run(command, input=content, capture_output=True)
    if done.returncode:
        errors = [line for line in done.stderr.decode(errors="replace").splitlines() if "error" in line.lower()]
        cause = errors[0].removeprefix("<stdin>:")[:400] if errors and done.returncode > 0 else "its parser crashed"
        is_plain_bytecode = content.startswith(_BYTECODE) and _PORTABLE not in content[:32]
        advice = "; save it as text, or with mlir_module_serialized" * is_plain_bytecode
        raise FileError(f"the StableHLO is truncated, invalid or from another version: {cause}{advice}")
    return done.stdout
