"""Rewrite the files that derive from others: the proto descriptor, raw_ops' stubs, the op table and the pool."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_origin

from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.tensorflow.declare import REQUIRED, Op, Operand, Parameter
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.lowering import thread_pool
from opkiln.lowering.targets import CPUS
from opkiln.signature import COMPLEXES, DTYPES, FLOATS, INTEGERS, NUMBERS, DType

ROOT = Path(__file__).resolve().parent.parent


def descriptor() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "schema.binpb")
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'dialects/tensorflow'}"]
        subprocess.run([*protoc, f"--descriptor_set_out={out}", "schema.proto"], check=True)
        return out.read_bytes()


def _default(parameter: Parameter) -> Any:
    default = parameter.default
    return list(default) if isinstance(default, tuple) else str(default) if parameter.annotation == DType else default


def _stub_parameter(parameter: Parameter) -> str:
    annotation = parameter.annotation
    names = {Ints: "Sequence[int]", bool: "bool", int: "int", float: "float", str: "str"}
    hint = (
        str(annotation).removeprefix("typing.") if get_origin(annotation) is Literal else names.get(annotation, "_Any")
    )
    return f"{parameter.name}: {hint}" + ("" if parameter.default is REQUIRED else f" = {_default(parameter)!r}")


def stubs() -> bytes:
    lines = ["# Written by scripts/generate.py.", "from collections.abc import Sequence"]
    # `Any` is also the name of an op.
    lines += ["from typing import Any as _Any", "from typing import Literal, NamedTuple"]
    tuples = {op.returns.__name__: op.returns._fields for op in OPS.values() if hasattr(op.returns, "_fields")}
    for name, fields in sorted(tuples.items()):
        lines += [f"class _{name}(NamedTuple):", *(f"    {field}: _Any" for field in fields)]
    for name, op in sorted(OPS.items()):
        returns = f"_{op.returns.__name__}" if op.returns.__name__ in tuples else "_Any"
        returns = "list[_Any]" if get_origin(op.returns) is list else returns
        parameters = ", ".join(map(_stub_parameter, op.parameters.values()))
        lines += [
            f"def {name}(*, {parameters}, name: str | None = None) -> {returns}:",
            f'    """{op.doc}"""',
        ]
    ruff = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(ROOT / "api/raw_ops.pyi")]
    text = "\n".join(lines).replace("NamedTuple\n", "NamedTuple\n\n", 1)
    return subprocess.run(ruff, input=text.encode(), capture_output=True, check=True).stdout


def _dtypes(op: Op) -> str:
    if not op.operand_names:
        return "known at compile time"
    role = op.parameters[op.operand_names[0]].role
    assert isinstance(role, Operand)
    names = {DTYPES: "any", NUMBERS: "any but bool", FLOATS + INTEGERS: "floats, integers", FLOATS: "floats"}
    names |= {INTEGERS: "integers", FLOATS + COMPLEXES: "floats, complex"}
    return names.get(role.dtypes, ", ".join(map(str, role.dtypes)))


def op_page() -> bytes:
    head = "# Table of ops\n\n`scripts/generate.py` writes this page. See also [Ops](ops.md).\n\n"
    rows = [f"| `{name}` | {_dtypes(op)} | {op.doc} |\n" for name, op in sorted(OPS.items())]
    return "".join([head, "| Op | Input dtypes | What it does |\n|---|---|---|\n", *rows]).encode()


GENERATED = {"dialects/tensorflow/schema.binpb": descriptor, "api/raw_ops.pyi": stubs, "docs/op-table.md": op_page}
# Each for the least of its machine's processors.
for arch in ("x86-64-v2", "aarch64"):
    GENERATED[f"runtime/thread-pool-{CPUS[arch].machine}.vmfb"] = partial(thread_pool.compiled, CPUS[arch])

if __name__ == "__main__":
    checking = "--check" in sys.argv
    for name, make in GENERATED.items():
        if not checking:
            (ROOT / name).write_bytes(make())
        elif (ROOT / name).read_bytes() != make():
            sys.exit(f"{name} is out of date: run python scripts/generate.py")
