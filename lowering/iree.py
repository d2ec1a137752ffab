"""The call to IREE's compiler, in a process of its own so that a crash there is only an error here."""

import subprocess
from collections.abc import Sequence
from importlib.metadata import version

from iree.compiler.tools.binaries import find_tool

from opkiln.errors import BackendError
from opkiln.lowering import cache

FLAGS = (
    "--iree-input-type=stablehlo",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-input-demote-i64-to-i32=false",
    # The builders have folded what can be, and IREE would compile a second module to do the same.
    "--iree-opt-const-eval=false",
    # A diagnostic would otherwise print the weights.
    "--mlir-print-op-on-diagnostic=false",
    "--iree-vm-bytecode-module-output-format=flatbuffer-binary",
    "--iree-vm-emit-polyglot-zip=false",
)


def versions() -> dict[str, str]:
    return {"opkiln": version("opkiln"), "iree": version("iree-base-compiler")}


def compile_bytecode(bytecode: bytes, target_flags: Sequence[str]) -> bytes:
    flags = [*FLAGS, *target_flags]
    key = cache.key_of([bytecode, *(text.encode() for text in (*flags, *versions().values()))])
    return cache.fetch(key, lambda: run_compiler(bytecode, flags))


def run_compiler(source: bytes, flags: Sequence[str]) -> bytes:
    done = subprocess.run([find_tool("iree-compile"), "-", *flags], input=source, capture_output=True, check=False)
    if done.returncode:
        lines = [line[:200] for line in done.stderr.decode(errors="replace").splitlines()[:6]]
        raise BackendError("\n".join([f"IREE could not compile the program (exit status {done.returncode}):", *lines]))
    return done.stdout
